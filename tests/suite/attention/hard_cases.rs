//! Inputs that have broken flash attention, each with a result in closed form.

use burn::prelude::*;
use burn::tensor::{DType, module};
use burn_tile::ops::{self, KvCache};

use super::{CAUSAL, Options};
use crate::process::{FORCED, installed};
use crate::reference::Host;
use crate::support::{calls_on_tiles, plans_of};

const UNSCALED: Options = Options { scale: Some(1.0), softcap: None, is_causal: false };

/// Heads of one feature.
fn column(heads: usize, values: &[f64]) -> Tensor<4> {
    Host { shape: [1, heads, values.len() / heads, 1], values: values.into() }.upload()
}

fn flags<const N: usize>(shape: [usize; 4], flags: [bool; N]) -> Option<Tensor<4, Bool>> {
    Some(Tensor::from_data(TensorData::new(flags.into(), shape), &Device::default()))
}

#[track_caller]
fn assert_holds(actual: Tensor<4>, expected: &[f64]) {
    let tolerance = if crate::support::multiplies_in_tf32() { 0.1 } else { 1e-4 };
    Host { shape: actual.dims(), values: expected.into() }.assert_near(actual, tolerance);
}

/// Both of the doors that take Burn's arguments.
#[track_caller]
fn assert_output(
    [query, key, value]: [Tensor<4>; 3],
    mask: Option<Tensor<4, Bool>>,
    options: Options,
    expected: &[f64],
) {
    for door in [ops::attention, module::attention] {
        let before = calls_on_tiles("attention");
        assert_holds(door(query.clone(), key.clone(), value.clone(), mask.clone(), None, options), expected);
        assert_eq!(calls_on_tiles("attention"), before + 1);
    }
}

/// The output, and the gradients of the queries, the keys and the values.
fn with_gradients(
    operands: [Tensor<4>; 3],
    mask: Option<Tensor<4, Bool>>,
    bias: Option<Tensor<4>>,
    upstream: Tensor<4>,
) -> [Tensor<4>; 4] {
    let leaves = operands.map(|it| it.autodiff().require_grad());
    let [query, key, value] = leaves.clone();
    let output = ops::attention(query, key, value, mask, bias, UNSCALED);
    let gradients = (output.clone() * upstream.autodiff()).backward();
    let [for_query, for_key, for_value] = leaves.map(|it| it.grad(&gradients).unwrap());
    [output, for_query, for_key, for_value]
}

#[test]
fn a_row_that_sees_no_key_gives_zeros_and_no_gradient() {
    installed(FORCED, || {
        let operands = || [column(1, &[0.0; 2]), column(1, &[0.0; 2]), column(1, &[2.0, 4.0])];
        let mask = || flags([1, 1, 2, 2], [false, false, true, true]);
        assert_output(operands(), mask(), UNSCALED, &[3.0, 0.0]);
        let results = with_gradients(operands(), mask(), None, column(1, &[1.0; 2]));
        results
            .into_iter()
            .zip([[3.0, 0.0], [0.0; 2], [0.0; 2], [0.5; 2]])
            .for_each(|(it, right)| assert_holds(it, &right));
        assert_eq!(["attention-query-gradient", "attention-key-gradients"].map(calls_on_tiles), [1, 1]);
    });
}

#[test]
fn a_causal_mask_ends_at_the_last_key_and_a_mask_may_differ_within_a_group() {
    installed(FORCED, || {
        let zeros = |heads, count| column(heads, &vec![0.0; count]);
        assert_output([zeros(1, 2), zeros(1, 3), column(1, &[1.0, 2.0, 6.0])], None, CAUSAL, &[1.5, 3.0]);
        assert_output([zeros(1, 3), zeros(1, 2), column(1, &[2.0, 4.0])], None, CAUSAL, &[0.0, 2.0, 3.0]);
        let grouped = || [zeros(2, 2), zeros(1, 2), column(1, &[2.0, 4.0])];
        assert_output(grouped(), flags([1, 1, 1, 2], [false, true]), UNSCALED, &[2.0, 2.0]);
        assert_output(grouped(), flags([1, 2, 1, 2], [false, true, true, false]), UNSCALED, &[2.0, 4.0]);
    });
}

/// The second run has more splits than either sequence has steps.
#[test]
fn the_unused_part_of_a_cache_is_never_read() {
    let body = || {
        let mut cache = KvCache::new(2048);
        let both = |values: [f64; 4]| column(1, &values).repeat_dim(0, 2);
        cache.append(both([0.0, 0.0, f64::NAN, f64::NAN]), both([2.0, 4.0, f64::NAN, f64::INFINITY])).unwrap();
        cache.truncate(&[0, 2]).unwrap();
        for options in [UNSCALED, CAUSAL] {
            let query = column(1, &[0.0]).repeat_dim(0, 2).autodiff().require_grad();
            let output = cache.attend(query.clone(), options).unwrap();
            assert_holds(query.grad(&output.clone().sum().backward()).unwrap(), &[0.0; 2]);
            assert_holds(output, &[0.0, 3.0]);
        }
        let is_split = plans_of("attention").iter().all(|it| it.contains("workspace"));
        assert!(is_split || crate::support::client().name() != "cuda", "{}", burn_tile::report());
    };
    installed(FORCED, body);
}

#[test]
fn scores_far_from_zero_keep_their_gradients() {
    installed(FORCED, || {
        let one = || column(1, &[1.0]);
        let results = with_gradients([one(), column(1, &[-100.0; 3]), column(1, &[1.0, 2.0, 6.0])], None, None, one());
        let expected: [&[f64]; 4] = [&[3.0], &[0.0], &[-2.0 / 3.0, -1.0 / 3.0, 1.0], &[1.0 / 3.0; 3]];
        results.into_iter().zip(expected).for_each(|(it, right)| assert_holds(it, right));
        for (key, bias) in [(1e8, None), (0.0, Some(column(1, &[-1e9])))] {
            let [output, .., for_value] =
                with_gradients([one(), column(1, &[key; 2]), column(1, &[2.0, 4.0])], None, bias, one());
            assert_holds(output, &[3.0]);
            assert_holds(for_value, &[0.5; 2]);
        }
    });
}

#[test]
fn a_sum_of_values_may_pass_the_range_of_f16() {
    installed(FORCED, || {
        let full = |length, value| Tensor::<4>::full([1, 1, length, 16], value, (&Device::default(), DType::F16));
        assert_output([full(1, 0.0), full(4096, 0.0), full(4096, 32.0)], None, UNSCALED, &[32.0; 16]);
    });
}

#[test]
fn groups_of_three_sum_their_gradients_whatever_the_value_size() {
    installed(FORCED, || {
        for size in [1, 5] {
            let wide = |it: Tensor<4>| it.repeat_dim(3, size);
            let each = |values: &[f64]| values.iter().flat_map(|it| vec![*it; size]).collect::<Vec<_>>();
            let operands = [column(6, &[0.0; 6]), column(2, &[0.0; 2]), wide(column(2, &[10.0, 20.0]))];
            let [output, .., for_value] =
                with_gradients(operands, None, None, wide(column(6, &[1.0, 2.0, 3.0, 4.0, 5.0, 6.0])));
            assert_holds(output, &each(&[10.0, 10.0, 10.0, 20.0, 20.0, 20.0]));
            assert_holds(for_value, &each(&[6.0, 15.0]));
        }
    });
}

#[test]
#[cfg(feature = "cuda")]
fn a_split_is_merged_into_the_right_head_from_any_layout() {
    installed(crate::process::ON_CUDA, || {
        let (device, name) = (Device::default(), |head: usize| (10 * (head / 3) + head % 3) as f64);
        let value = Host::from_fn([2, 3, 2048, 4], |at| name(at / 8192)).upload();
        let expected: Vec<f64> = (0..48).map(|at| name(at / 8)).collect();
        for query in [Tensor::zeros([2, 3, 2, 4], &device), Tensor::zeros([2, 2, 3, 4], &device).swap_dims(1, 2)] {
            assert_output([query, value.zeros_like(), value.clone()], None, UNSCALED, &expected);
        }
        assert!(plans_of("attention")[0].contains("workspace"), "{}", burn_tile::report());
    });
}
