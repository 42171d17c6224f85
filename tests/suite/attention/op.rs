//! `ops::attention`.

use burn::prelude::*;
use burn::tensor::DType;
use burn_tile::{Error, Reason, ops};

use super::{CAUSAL, Options, decomposed, noise, random_mask};
use crate::process::{Cache, FORCED, TUNED, as_child, installed, isolated};
use crate::reference::Host;
use crate::support::{calls_on_tiles, peak_bytes};
use crate::twin::{self, assert_close, evaluate, flat};

#[derive(Clone, Copy, Debug)]
struct Case {
    /// The queries', the keys' and the values'.
    shapes: [[usize; 4]; 3],
    mask: Option<[usize; 4]>,
    bias: Option<[usize; 4]>,
    options: Options,
}

const GROUPED: Case =
    Case { shapes: [[2, 4, 19, 8], [2, 2, 45, 8], [2, 2, 45, 12]], mask: None, bias: None, options: CAUSAL };
const EVERYTHING: Case = Case {
    mask: Some([2, 1, 19, 45]),
    bias: Some([1, 4, 1, 45]),
    options: Options { scale: Some(0.9), softcap: Some(1.5), is_causal: true },
    ..GROUPED
};

impl Case {
    /// The output and every gradient, from `ops::attention` or from Burn's decomposition.
    fn results(&self, is_ours: bool, (stored, dtype): (DType, DType), device: &Device) -> Vec<Host<1>> {
        let shapes: Vec<[usize; 4]> = self.shapes.into_iter().chain(self.bias).collect();
        let leaves: Vec<Host<1>> =
            (1..).zip(&shapes).map(|(seed, it)| twin::noise(it.iter().product(), stored, seed)).collect();
        let function = |leaves: &[Tensor<1>]| {
            let mut tensors = leaves.iter().zip(&shapes).map(|(leaf, shape)| leaf.clone().reshape(*shape));
            let [query, key, value] = [(); 3].map(|()| tensors.next().unwrap());
            let (mask, bias) = (self.mask.map(|shape| random_mask(shape, device)), tensors.next());
            flat(match is_ours {
                true => ops::attention(query, key, value, mask, bias, self.options),
                false => decomposed([query, key, value], mask, bias, self.options),
            })
        };
        evaluate(&function, &leaves, dtype, &device.clone().autodiff())
    }

    #[track_caller]
    fn assert_right(&self, dtype: DType, device: &Device) {
        let expected = self.results(false, (dtype, DType::F64), &Device::flex());
        assert_close(&format!("{self:?}"), &self.results(true, (dtype, dtype), device), &expected, dtype);
    }
}

#[test]
fn values_and_gradients_are_those_of_burns_decomposition() {
    installed(FORCED, || {
        let one_for_all = [[3, 3, 9, 5], [1, 1, 7, 5], [1, 1, 7, 3]];
        let largest = [[1, 1, 3, 256], [1, 1, 5, 256], [1, 1, 5, 200]];
        let cases = [
            EVERYTHING,
            Case {
                shapes: one_for_all,
                bias: Some([3, 3, 9, 7]),
                options: Options { scale: Some(-1.0), ..CAUSAL },
                ..GROUPED
            },
            Case { shapes: largest, options: Options::default(), ..GROUPED },
        ];
        for case in cases {
            case.assert_right(DType::F32, &Device::default());
            case.assert_right(DType::F32, &Device::flex());
        }
        assert_eq!(["attention", "attention-query-gradient", "attention-key-gradients"].map(calls_on_tiles), [3; 3]);

        Case { shapes: [[1, 1, 2, 257]; 3], ..GROUPED }.assert_right(DType::F32, &Device::default());
        assert!(burn_tile::report().rows().iter().any(|row| row.reason == Some(Reason::HeadSize)));
    });
}

/// Under `install`, the decomposition's own sums are in f32, so it is no easier to match than stock Burn's.
#[test]
fn errors_stay_within_twice_those_of_burns_decomposition() {
    let body = || {
        let case = Case { shapes: [[1, 2, 40, 16], [1, 1, 70, 16], [1, 1, 70, 16]], ..GROUPED };
        for dtype in twin::dtypes() {
            let exact = case.results(false, (dtype, DType::F64), &Device::flex());
            let [ours, theirs] = [true, false].map(|is_ours| case.results(is_ours, (dtype, dtype), &Device::default()));
            for (nth, exact) in exact.iter().enumerate() {
                let (ours, theirs) = (exact.distance(&ours[nth]), exact.distance(&theirs[nth]));
                assert!(ours <= 2.0 * theirs, "{dtype:?}: tensor {nth} is off by {ours}, and Burn's by {theirs}");
            }
        }
        assert!(calls_on_tiles("attention-key-gradients") > 0);
    };
    installed(FORCED, body);
}

#[test]
fn the_call_that_is_tuned_is_right() {
    installed(TUNED, || {
        let (device, shapes) = (Device::default(), [[1, 2, 3, 4], [1, 1, 50, 4], [1, 1, 50, 4]]);
        let operands = |device| [0, 1, 2].map(|nth| noise(shapes[nth], nth as u64, device));
        let [query, key, value] = operands(&device);
        let expected = Host::read(decomposed(operands(&Device::flex()), None, None, CAUSAL));
        expected.assert_near(ops::attention(query, key, value, None, None, CAUSAL), 1e-3);
        assert_eq!(
            burn_tile::report().rows().iter().filter(|row| row.source == Some(burn_tile::Source::Tuned)).count(),
            1
        );
    });
}

#[test]
fn memory_grows_with_the_length_and_not_with_its_square() {
    installed(FORCED, || {
        let device = Device::default().autodiff();
        let [usual, tenfold] = [200, 2000].map(|length| {
            let leaves = [1, 2, 3].map(|seed| noise([1, 2, length, 4], seed, &device).require_grad());
            let [query, key, value] = leaves.clone();
            peak_bytes(|| ops::attention(query, key, value, None, None, CAUSAL).sum().backward()).1
        });
        assert!(usual > 0 && tenfold < 2000 * 2000 * 4 / 4, "{usual} and {tenfold} bytes");
        assert_eq!(calls_on_tiles("attention-key-gradients"), 2);
    });
}

#[test]
fn repeatable_gives_the_same_bits_backward_too() {
    as_child(|_| {
        let case = Case {
            shapes: [[2, 4, 70, 4], [2, 1, 300, 4], [2, 1, 300, 4]],
            mask: None,
            bias: Some([1, 1, 1, 300]),
            ..GROUPED
        };
        case.assert_right(DType::F32, &Device::default());
        let [first, second] =
            [(); 2].map(|()| format!("{:?}", case.results(true, (DType::F32, DType::F32), &Device::default())));
        assert!(first == second && !burn_tile::report().to_string().contains("atomic"));
        assert_eq!(calls_on_tiles("attention-query-gradient"), 3);
        first
    });
    let run = |tune| Cache::new().run("", &[("BURN_TILE_DETERMINISM", "repeatable"), ("BURN_TILE_TUNE", tune)]).answer;
    assert!(run("off") == run("full"));
}

#[test]
fn batch_invariant_gives_a_query_the_same_bits_in_any_batch_and_before_any_further_keys() {
    installed(&[("BURN_TILE_DETERMINISM", "batch-invariant")], || {
        let all = [1, 2, 3].map(|seed| Host::noise([40, 2, 90, 8], DType::F32, seed).upload());
        let of_sequence_7 = |batch: std::ops::Range<usize>, length: usize| {
            let leaves = all.clone().map(|it| it.slice(s![batch.clone(), .., ..length]).autodiff().require_grad());
            let [query, key, value] = leaves.clone();
            let own = |it: Tensor<4>| it.slice(s![7 - batch.start..8 - batch.start, .., ..37]);
            let output = own(ops::attention(query, key, value, None, None, CAUSAL));
            let gradients = output.clone().square().backward();
            leaves
                .map(|it| own(it.grad(&gradients).unwrap()))
                .into_iter()
                .chain([output])
                .map(|it| Host::read(it).values)
                .collect::<Vec<_>>()
        };
        let alone = of_sequence_7(7..8, 37);
        assert!(alone == of_sequence_7(0..40, 37) && alone == of_sequence_7(5..9, 90), "{}", burn_tile::report());
        assert_eq!(calls_on_tiles("attention-key-gradients"), 3);
    });
}

#[test]
fn what_does_not_go_together_is_named() {
    isolated(FORCED, || {
        let device = Device::default();
        let error = |shapes: [[usize; 4]; 3], mask: Option<[usize; 4]>, options| -> Error {
            let [query, key, value] = shapes.map(|shape| Tensor::zeros(shape, &device));
            ops::try_attention(query, key, value, mask.map(|it| random_mask(it, &device)), None, options).unwrap_err()
        };
        let (query, key) = ([2, 6, 3, 8], [2, 2, 5, 8]);
        let messages: [(Error, &[&str]); 7] = [
            (
                error([query, [2, 4, 5, 8], [2, 4, 5, 8]], None, CAUSAL),
                &["do not divide", "[2, 6, 3, 8]", "[2, 4, 5, 8]"],
            ),
            (error([query, [2, 2, 5, 7], key], None, CAUSAL), &["head sizes differ", "[2, 2, 5, 7]"]),
            (error([query, key, [2, 2, 4, 8]], None, CAUSAL), &["lengths differ", "[2, 2, 4, 8]"]),
            (error([query, [3, 2, 5, 8], key], None, CAUSAL), &["batches differ", "[3, 2, 5, 8]"]),
            (
                error([query, key, key], Some([1, 2, 3, 5]), CAUSAL),
                &["does not broadcast", "[1, 2, 3, 5]", "[2, 6, 3, 5]"],
            ),
            (error([query, key, key], None, Options { softcap: Some(0.0), ..CAUSAL }), &["softcap is 0"]),
            (error([query, key, key], None, Options { scale: Some(f64::NAN), ..CAUSAL }), &["scale is NaN"]),
        ];
        for (error, words) in messages {
            assert!(words.iter().all(|word| error.to_string().contains(word)), "{error}");
        }
    });
}
