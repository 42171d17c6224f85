//! The ways in which models write an attention by hand. Each is one launch, and gives what Burn's CPU backend gives.

use burn::prelude::*;
use burn::tensor::DType;
use burn::tensor::activation::{sigmoid, softmax};

use super::{assert_as_on_host, noise, random_mask, repeated};
use crate::process::{FORCED, installed};
use crate::reference::Host;
use crate::support::{calls_on_tiles, launches};

const NEVER: f32 = f32::NEG_INFINITY;

/// Two sequences of four heads, with 5 queries, 11 keys, and 8 and 4 features.
#[derive(Clone)]
struct Inputs {
    q: Tensor<4>,
    k: Tensor<4>,
    v: Tensor<4>,
    bias: Tensor<4>,
    additive: Tensor<4>,
    by_head: Tensor<4>,
    hidden: Tensor<4, Bool>,
    padding: Tensor<4, Bool>,
}

impl Inputs {
    fn on(device: &Device) -> Self {
        let padding = (0..22).map(|at| at % 11 > 6 + at / 11).collect::<Vec<_>>();
        Self {
            q: noise([2, 4, 5, 8], 1, device),
            k: noise([2, 4, 11, 8], 2, device),
            v: noise([2, 4, 11, 4], 3, device),
            bias: noise([1, 4, 5, 11], 4, device),
            additive: noise([2, 1, 5, 11], 5, device),
            by_head: noise([1, 4, 1, 1], 6, device),
            hidden: random_mask([1, 1, 5, 11], device),
            padding: Tensor::from_data(TensorData::new(padding, [2, 1, 1, 11]), device),
        }
    }

    fn scores(&self) -> Tensor<4> {
        self.q.clone().matmul(self.k.clone().transpose())
    }

    fn attend(self, adjust: fn(Tensor<4>, Self) -> Tensor<4>) -> Tensor<4> {
        softmax(adjust(self.scores(), self.clone()), 3).matmul(self.v)
    }
}

#[track_caller]
fn assert_one_launch<const D: usize>(
    name: &str,
    prepare: fn(Inputs) -> Inputs,
    spelling: impl Fn(Inputs) -> Tensor<D>,
) {
    let before = calls_on_tiles("attention");
    assert_as_on_host(|device| spelling(prepare(Inputs::on(device))));
    let inputs = prepare(Inputs::on(&Device::default()));
    let (_output, kernels) = launches(|| spelling(inputs.clone()));
    assert!(matches!(kernels[..], [only] if only.contains("attention")), "{name}: {kernels:?}");
    assert_eq!(calls_on_tiles("attention"), before + 2, "{name}");
}

#[test]
fn any_element_wise_function_of_the_scores_is_compiled_in() {
    type Adjust = fn(Tensor<4>, Inputs) -> Tensor<4>;
    let spellings: [(&str, Adjust); 12] = [
        ("T5", |s, it| s + it.bias + it.additive),
        ("a mask that is subtracted", |s, it| s - it.additive),
        ("Falcon", |s, it| (s + it.bias) * 0.3),
        ("Swin v2", |s, it| s * it.by_head.clamp_max(0.5).exp()),
        ("mask_where", |s, it| {
            s.mask_where(it.padding.expand([2, 4, 5, 11]), it.bias.full_like(NEVER).expand([2, 4, 5, 11]))
        }),
        ("a scale after the mask", |s, it| s.mask_fill(it.padding, -3.0) * 0.5),
        ("a bias after the mask", |s, it| s.mask_fill(it.padding, NEVER) + it.bias),
        ("clamp", |s, _| s.clamp(-0.5, 1.0)),
        ("BERT", |s, it| s / 8f32.sqrt() + (1.0 - it.padding.bool_not().float()) * -1e4),
        ("joined masks", |s, it| s.mask_fill(it.hidden.bool_or(it.padding), -1e9)),
        ("the scores twice", |s, _| s.clone() * sigmoid(s.clone()) + s.sin()),
        ("a slice of a longer bias", |s, it| s + it.bias.narrow(2, 3, 1)),
    ];
    installed(FORCED, || {
        spellings.into_iter().for_each(|(name, adjust)| assert_one_launch(name, |it| it, |it| it.attend(adjust)));
    });
}

/// As `torch.onnx.export` writes `scaled_dot_product_attention`.
fn exported(it: Inputs, nan_weight: f32) -> Tensor<4> {
    let root = it.by_head;
    let scores = (it.q * root.clone()).matmul(it.k.transpose() * root) + it.additive;
    let weights = softmax(scores, 3);
    weights.clone().mask_fill(weights.is_nan(), nan_weight).matmul(it.v)
}

#[test]
fn an_exporters_factors_and_its_guard_against_nan_are_compiled_in() {
    /// One row sees no key, one has an infinite score, one a NaN, and one the greatest float.
    fn spoiled(it: Inputs) -> Inputs {
        let mut cells = vec![0.5; 2 * 5 * 11];
        cells[..11].fill(NEVER);
        (cells[14], cells[30], cells[37]) = (f32::INFINITY, f32::NAN, f32::MAX);
        let additive = Tensor::from_data(TensorData::new(cells, [2, 1, 5, 11]), &it.q.device());
        Inputs { by_head: Tensor::from_data([[[[0.6]]]], &it.q.device()), additive, ..it }
    }
    installed(FORCED, || {
        assert_one_launch("exported", spoiled, |it| exported(it, 0.0));
        assert_one_launch(
            "scalars",
            |it| it,
            |it| softmax((it.q * -0.5).matmul((it.k * 0.7).transpose()), 3).matmul(it.v),
        );

        assert_as_on_host(|device| exported(spoiled(Inputs::on(device)), 0.25));
        assert_as_on_host(|device| exported(Inputs::on(device), 0.0));
        assert_as_on_host(|device| {
            let it = spoiled(Inputs::on(device));
            let v = it.v.clone().slice_fill([0..1, 0..1, 3..4, 0..1], f32::NAN);
            exported(Inputs { v, ..it }, 0.0)
        });
        assert_as_on_host(|device| {
            let it = Inputs::on(device);
            let query = it.q * 0.5;
            softmax(query.clone().matmul(it.k.transpose()), 3).matmul(it.v) + query.narrow(3, 0, 4)
        });
    });
}

#[test]
fn neither_views_nor_the_rank_matter() {
    let two_key_heads = |it: Inputs| Inputs {
        k: noise([2, 2, 11, 8], 2, &it.q.device()),
        v: noise([2, 2, 11, 4], 3, &it.q.device()),
        ..it
    };
    installed(FORCED, || {
        assert_one_launch(
            "BART",
            |it| it,
            |it| {
                let [q, k, v] = [it.q, it.k, it.v].map(|it| it.flatten::<3>(0, 1));
                let masked = q.matmul(k.transpose()).reshape([2, 4, 5, 11]) + it.additive;
                softmax(masked.reshape([8, 5, 11]), 2).matmul(v)
            },
        );
        assert_one_launch(
            "einsum",
            |it| it,
            |it| {
                let scores = Tensor::<4>::einsum("bhqd,bhkd->bhqk", [it.q.into(), it.k.into()]) * 0.5 + it.bias;
                Tensor::<4>::einsum("bhqk,bhkd->bqhd", [softmax(scores, 3).into(), it.v.into()])
            },
        );
        assert_one_launch(
            "keys first",
            |it| it,
            |it| it.v.transpose().matmul(softmax(it.k.matmul(it.q.transpose()) + it.bias.transpose(), 2)),
        );
        assert_one_launch(
            "rank 2",
            |it| it,
            |it| {
                let [q, k, v] = [it.q, it.k, it.v].map(|it| it.flatten::<2>(0, 2));
                softmax(q.matmul(k.transpose()) * 0.5, 1).matmul(v)
            },
        );
        assert_one_launch("groups at rank 5", two_key_heads, |it| {
            let [k, v] = [it.k, it.v].map(|it| it.unsqueeze_dim::<5>(2));
            let scores = it.q.reshape([2, 2, 2, 5, 8]).matmul(k.transpose()) + it.bias.reshape([1, 2, 2, 5, 11]);
            softmax(scores.mask_fill(it.padding.unsqueeze_dim(1), NEVER), 4).matmul(v)
        });
        assert_one_launch("groups as rows", two_key_heads, |it| {
            let scores = it.q.reshape([2, 2, 10, 8]).matmul(it.k.transpose()).reshape([2, 4, 5, 11]) + it.bias;
            softmax(scores, 3).reshape([2, 2, 10, 11]).matmul(it.v)
        });
        assert_one_launch("repeated heads", two_key_heads, |it| {
            Inputs { k: repeated(it.k.clone(), 2), v: repeated(it.v.clone(), 2), ..it }.attend(|s, it| s - it.bias)
        });
    });
}

#[test]
fn a_sink_takes_weight_and_has_no_value() {
    let sinks: [fn(Inputs) -> Inputs; 2] = [
        |it| it,
        |it| Inputs { by_head: Tensor::from_data([[[[NEVER]], [[-1e9]], [[90.0]], [[0.5]]]], &it.q.device()), ..it },
    ];
    installed(FORCED, || {
        for prepare in sinks {
            assert_one_launch("GPT-OSS", prepare, |it| {
                let joined = Tensor::cat(vec![it.scores() * 0.5 + it.additive, it.by_head.expand([2, 4, 5, 1])], 3);
                softmax(joined.clone() - joined.max_dim(3), 3).narrow(3, 0, 11).matmul(it.v)
            });
        }
        assert_one_launch(
            "first",
            |it| it,
            |it| {
                let joined = Tensor::cat(vec![it.by_head.clone().expand([2, 4, 5, 1]), it.scores()], 3);
                softmax(joined, 3).narrow(3, 1, 11).matmul(it.v)
            },
        );
    });
}

#[test]
fn half_precision_scores_take_a_bias_in_f32() {
    installed(FORCED, || {
        let attend = |device: &Device, dtype: DType| {
            let it = Inputs::on(device);
            let [q, k, v, additive] = [it.q, it.k, it.v, it.additive].map(|it| it.cast(dtype));
            let scores = (q.matmul(k.transpose()) + additive).cast(DType::F32) + it.bias;
            softmax(scores, 3).cast(dtype).matmul(v)
        };
        Host::read(attend(&Device::flex(), DType::F32)).assert_near(attend(&Device::default(), DType::F16), 3e-3);
        assert_eq!(["attention", "matmul"].map(calls_on_tiles), [1, 0]);
    });
}

/// A key that is skipped is never read, so the NaN in its value shows whether it was.
#[test]
fn padded_keys_are_skipped_only_where_the_whole_formula_hides_them() {
    type Adjust = fn(Tensor<4>, Tensor<4, Bool>) -> Tensor<4>;
    let formulas: [(Adjust, bool); 5] = [
        (|s, padding| s.mask_fill(padding, NEVER) * 0.5, true),
        (|s, padding| s.zeros_like().add_scalar(-1e9).mask_where(padding.bool_not().expand(s.dims()), s), true),
        (|s, padding| s.mask_fill(padding, -1e9) * -1e-9, false),
        (|s, padding| s.mask_fill(padding, NEVER).clamp(-2.0, 2.0), false),
        (|s, padding| s.clone().mask_fill(padding, 0.0) + s, false),
    ];
    installed(FORCED, || {
        for (nth, (adjust, skips)) in formulas.into_iter().enumerate() {
            let attend = |device: &Device, padded_value: f32| {
                let padding =
                    Tensor::from_data(TensorData::new((0..600).map(|at| at >= 40).collect(), [1, 1, 1, 600]), device);
                let [q, k, v] = [(3, 1), (600, 2), (600, 3)].map(|(rows, seed)| noise([1, 2, rows, 8], seed, device));
                let v = v.slice_fill(s![.., .., 599..], padded_value);
                softmax(adjust(q.matmul(k.transpose()), padding), 3).matmul(v)
            };
            assert_as_on_host(|device| attend(device, 1.0));
            let output = Host::read(attend(&Device::default(), f32::NAN));
            // A finite score hides a key only beside a larger one, which a cube with a part of the keys may never see.
            let skips =
                skips && (nth != 1 || crate::support::plans_of("attention").iter().all(|it| it.ends_with("whole")));
            assert!(output.values.iter().all(|it| it.is_finite() == skips), "formula {nth}: {:?}", output.values);
        }
        assert_eq!(calls_on_tiles("attention"), 10);
    });
}

#[test]
fn near_misses_keep_their_own_meaning() {
    let misses: [fn(Inputs) -> Tensor<4>; 6] = [
        // A real key is cut from the weights, which a sink could be taken for.
        |it| softmax(it.scores(), 3).narrow(3, 0, 10).matmul(it.v.narrow(2, 0, 10)),
        // The sink comes of the scores.
        |it| {
            let scores = it.q.matmul(it.k.narrow(2, 0, 1).transpose());
            softmax(Tensor::cat(vec![scores.clone() * 2.0, scores], 3), 3).narrow(3, 0, 1).matmul(it.v.narrow(2, 0, 1))
        },
        // The sum is over the one query.
        |it| {
            let scores = it.q.narrow(2, 0, 1).matmul(it.k.transpose());
            let terms = (scores.clone() - scores.max_dim(3)).exp();
            (terms.clone() / terms.sum_dim(2)).matmul(it.v)
        },
        // Two different scores meet, or a reshape mixes the rows.
        |it| {
            let scores = it.k.clone().matmul(it.k.transpose() * 0.5);
            softmax(scores.clone() + scores.transpose(), 3).matmul(it.v)
        },
        |it| softmax(it.scores().reshape([2, 4, 11, 5]), 3).reshape([2, 4, 5, 11]).matmul(it.v),
        |it| softmax(it.scores(), 3).flatten::<3>(2, 3).narrow(2, 3, 44).reshape([2, 4, 4, 11]).matmul(it.v),
    ];
    installed(FORCED, || {
        misses.into_iter().for_each(|miss| assert_as_on_host(|device| miss(Inputs::on(device))));
        let report = burn_tile::report();
        assert_eq!(
            (calls_on_tiles("attention"), report.near_misses().iter().map(|it| it.calls).sum::<u64>()),
            (0, 6),
            "{report}"
        );
    });
}

#[test]
fn the_report_tells_of_scores_that_autodiff_keeps() {
    installed(FORCED, || {
        let it = Inputs::on(&Device::default().autodiff());
        let it = Inputs { q: it.q.require_grad(), ..it };
        let by_hand = it.clone().attend(|s, it| s + it.bias);
        let by_burn = burn::tensor::module::attention(it.q, it.k, it.v, None, None, Default::default());
        Device::default().sync().unwrap();
        let report = burn_tile::report();
        let [miss] = report.near_misses() else { panic!("{report}") };
        assert_eq!((&miss.problem[..], miss.calls, miss.bytes), ("attention f32 [2, 4, 5, 11]", 2, 1760));
        let line = "stored 1.8 kB of scores, since autodiff or the program keeps its scores; burn_tile::ops::attention";
        assert!(report.to_string().contains(line), "{report}");
        drop((by_hand, by_burn));
    });
}
