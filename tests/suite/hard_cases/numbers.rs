//! Cancellation, infinities and roundings, each with its right value in closed form.

use burn::prelude::*;
use burn::tensor::activation::gelu;
use burn::tensor::ops::ConvOptions;
use burn::tensor::{DType, IndexingUpdateOp, module};
use burn_tile::ops::{self, LossOptions};

use crate::process::{FORCED, Variables, installed};
use crate::reference::Host;
use crate::support::calls_on_tiles;
use crate::twin::dtypes;

const OFFSETS: [f64; 3] = [1e4, 1_234_567.0, 1e8];
const BOTH_MODES: [Variables<'static>; 2] = [FORCED, &[]];

fn host<const D: usize>(shape: [usize; D], values: &[f64]) -> Host<D> {
    Host::from_fn(shape, |at| values[at % values.len()])
}

fn half<const D: usize>(shape: [usize; D], values: &[f64]) -> Tensor<D> {
    host(shape, values).upload_as(DType::F16, &Device::default())
}

fn leaf<const D: usize>(values: &Host<D>, dtype: DType) -> Tensor<D> {
    values.upload_as(dtype, &Device::default().autodiff()).require_grad()
}

#[test]
fn equal_logits_lose_the_logarithm_of_their_count_at_any_offset() {
    installed(FORCED, || {
        let options = LossOptions::default().with_smoothing(0.1);
        let targets = || Tensor::from_data([2], &Device::default());
        // The longer row is split.
        for (offset, classes) in OFFSETS.into_iter().flat_map(|offset| [(offset, 7), (-offset, 50_001)]) {
            let (logits, one) = (leaf(&host([1, classes], &[offset]), DType::F32), host([1, 1], &[1.0]).upload());
            let plain = ops::cross_entropy_with(logits.clone(), targets(), &options).unwrap();
            let head =
                ops::linear_cross_entropy_with(one.autodiff(), logits.clone(), None, targets(), &options).unwrap();
            for loss in [plain, head] {
                let gradient = logits.grad(&loss.backward()).unwrap();
                host([1], &[(classes as f64).ln()]).assert_near(loss, 1e-5);
                let share = 0.9 / classes as f64;
                Host::from_fn([1, classes], |at| if at == 2 { share - 0.9 } else { share }).assert_near(gradient, 1e-6);
            }
        }
        assert_eq!(calls_on_tiles("cross-entropy-mean"), 12);
    });
}

#[test]
fn an_offset_changes_no_loss_norm_or_softmax_nor_their_gradients() {
    type Function = fn(Tensor<2>) -> Tensor<2>;
    let functions: [(&str, Function); 4] = [
        ("softmax", |x| ops::softmax(x, 1)),
        ("log-softmax", |x| ops::log_softmax(x, 1)),
        ("layer-norm", |x| {
            ops::layer_norm(x.clone(), Tensor::ones([x.dims()[1]], (&x.device(), x.dtype())), None, 1e-5)
        }),
        ("cross-entropy", |x| {
            let (targets, options) =
                (Tensor::from_data([0, 5], &x.device()), LossOptions::default().with_smoothing(0.1));
            ops::cross_entropy_with(x, targets, &options).unwrap().unsqueeze()
        }),
    ];
    installed(FORCED, || {
        for (name, function) in functions {
            for (offset, terms) in OFFSETS.into_iter().flat_map(|offset| [(offset, 7), (offset, 20_001)]) {
                let evaluate = |x: &Host<2>, dtype, device: Device| {
                    let x = x.upload_as(dtype, &device.autodiff()).require_grad();
                    let y = function(x.clone());
                    let weights = Host::noise(y.dims(), DType::F16, 2).upload_as(dtype, &y.device());
                    [y.clone(), x.grad(&(y * weights).backward()).unwrap()].map(Host::read)
                };
                // Steps that f32 holds exactly at this offset.
                let steps = Host::integers([2, terms], 1).map(|_, it| it * if offset < 1e7 { 0.25 } else { 8.0 });
                let expected = evaluate(&steps, DType::F64, Device::flex());
                let actual = evaluate(&steps.map(|_, it| it + offset), DType::F32, Device::default());
                crate::twin::assert_close(name, &actual.map(Host::flat), &expected.map(Host::flat), DType::F32);
            }
            assert_eq!(calls_on_tiles(name), 6);
        }
    });
}

#[test]
fn the_norm_of_a_constant_row_is_zeros() {
    installed(FORCED, || {
        for (value, terms) in [(30_000.3, 1001), (1e8 + 8.0, 7), (-0.1, 40_001)] {
            let (x, gamma) = (host([2, terms], &[value]).upload(), host([terms], &[1.0]).upload());
            host([2, terms], &[0.0]).assert_is(ops::layer_norm(x.clone(), gamma.clone(), None, 1e-5));
            host([2, terms], &[0.0]).assert_is(module::layer_norm(x, gamma, None, 1e-5));
        }
        assert_eq!(calls_on_tiles("layer-norm"), 6);
    });
}

#[test]
fn padding_never_meets_an_infinity() {
    installed(FORCED, || {
        const INFINITY: f64 = f64::INFINITY;
        let convolve = |x: &[f64], w: &[f64], upstream: f64, padding| {
            let [x, w] = [x, w].map(|it| leaf(&host([1, 1, it.len()], it), DType::F32));
            let y = module::conv1d(x.clone(), w.clone(), None, ConvOptions::new([1], [padding], [1], 1));
            let gradients = (y.clone() * upstream).backward();
            [y, x.grad(&gradients).unwrap(), w.grad(&gradients).unwrap()].map(|it| Host::read(it).values)
        };
        assert_eq!(convolve(&[1.0, 1.0], &[INFINITY, 1.0], 1.0, 0)[1], [INFINITY, 1.0]);
        assert_eq!(convolve(&[2.0], &[INFINITY, 1.0], 1.0, 1)[0], [2.0, INFINITY]);
        assert_eq!(convolve(&[2.0], &[1.0, 1.0], INFINITY, 1)[2], [INFINITY; 2]);
        assert_eq!(["conv", "conv-input-gradient", "conv-weight-gradient"].map(calls_on_tiles), [3; 3]);
    });
}

#[test]
fn a_half_result_is_rounded_before_what_is_fused_with_it() {
    let check = || {
        let terms = || half([2, 2], &[40_000.0, 40_000.0, 2048.0, 1.0]);
        let rounded = host([2, 1], &[f64::INFINITY, 2048.0]);
        rounded.assert_is(terms().sum_dim(1).cast(DType::F32));
        rounded.assert_is(terms().matmul(half([2, 1], &[1.0])).cast(DType::F32));
        rounded.assert_is(ops::matmul(terms(), half([2, 1], &[1.0])).cast(DType::F32));

        let (left, right) = (|| half([2, 1], &[40_000.0, 2048.0]), || half([2, 1], &[40_000.0, 1.0]));
        rounded.assert_is((left() + right()).cast(DType::F32).sum_dim(1));
        rounded.assert_is((left() + right()).cast(DType::F32));
        rounded.assert_is((left().matmul(half([1, 1], &[1.0])) + right()).cast(DType::F32));
        host([2, 1], &[f64::INFINITY, 2047.0]).assert_is(terms().sum_dim(1) - right());

        // A sum that is split, and a cast there and back.
        for dtype in dtypes().into_iter().filter(|it| *it != DType::F32) {
            let ones = host([2, 20_001], &[1.0]).upload_as(dtype, &Device::default());
            host([2, 1], &[20_001.0]).rounded(dtype).assert_is(ones.sum_dim(1).cast(DType::F32));
            let wide = host([2, 1], &[80_000.5, 2049.0]);
            wide.rounded(dtype).assert_is(wide.upload().cast(dtype).cast(DType::F32));
            wide.rounded(dtype).assert_is(wide.upload().cast(dtype).cast(DType::F32).sum_dim(1));
            wide.rounded(dtype).assert_is(wide.upload().sum_dim(1).cast(dtype).cast(DType::F32));
        }
        assert!(calls_on_tiles("sum") >= 3 && calls_on_tiles("matmul") >= 1);
    };
    BOTH_MODES.into_iter().for_each(|mode| installed(mode, check));
}

#[test]
fn gelus_gradient_is_that_of_the_exact_form() {
    let check = || {
        let gradient = |x: &[f64], dtype| {
            let x = leaf(&host([x.len()], x), dtype);
            x.grad(&gelu(x.clone()).backward()).unwrap()
        };
        host([3], &[1.0, 0.0, 0.5]).assert_is(gradient(&[100.0, -100.0, 0.0], DType::F16));
        host([3], &[-0.085_231_8, 1.083_315_5, 1.0]).assert_near(gradient(&[-2.0, 1.0, 1e20], DType::F32), 2e-6);

        // Between two products, whose epilogues could take a part of the chain.
        let (x, one) = (leaf(&host([1, 1], &[-2.0]), DType::F32), host([1, 1], &[1.0]).upload().autodiff());
        let y = gelu(x.clone().matmul(one.clone())).matmul(one);
        host([1, 1], &[-0.085_231_8]).assert_near(x.grad(&y.backward()).unwrap(), 2e-6);
    };
    BOTH_MODES.into_iter().for_each(|mode| installed(mode, check));
}

#[test]
fn a_half_norm_keeps_a_tiny_epsilon() {
    let check = || {
        let (zeros, gamma) = (host([1, 2], &[0.0]), || half([2], &[1.0]));
        zeros.assert_is(module::layer_norm(half([1, 2], &[0.0]), gamma(), None, 1e-12));
        host([1, 2], &[3.0]).assert_is(module::layer_norm(
            half([1, 2], &[7.0]),
            gamma(),
            Some(half([2], &[3.0])),
            1e-12,
        ));
        // The squares pass f16's range.
        host([1, 2], &[-1.0, 1.0]).assert_is(module::layer_norm(half([1, 2], &[-300.0, 300.0]), gamma(), None, 1e-12));
        assert_eq!(calls_on_tiles("layer-norm"), 3);
    };
    BOTH_MODES.into_iter().for_each(|mode| installed(mode, check));
}

#[test]
fn a_half_scatter_reads_no_index_past_its_last() {
    const LENGTH: usize = 70_000;
    let check = || {
        // It leaves memory that is no valid index.
        drop(half([2, 2], &[40_000.0, 40_000.0, 2048.0, 1.0]).sum_dim(1).cast(DType::F32).into_data());
        let one_hot = Host::from_fn([LENGTH], |at| f64::from(at == 60_000));
        let x = leaf(&one_hot, DType::F16);
        one_hot.assert_is(x.grad(&x.clone().max().backward()).unwrap());

        drop(Tensor::<1, Int>::full([64], i32::MAX / 3, &Device::default()).into_data());
        let at = || Tensor::from_data([60_000], &Device::default());
        one_hot.assert_is(half([LENGTH], &[0.0]).scatter(0, at(), half([1], &[1.0]), IndexingUpdateOp::Add));
        one_hot.assert_is(half([LENGTH], &[0.0]).select_assign(0, at(), half([1], &[1.0]), IndexingUpdateOp::Add));
    };
    [&[][..], &[crate::process::OPTIMISED]].into_iter().for_each(|mode| installed(mode, check));
}
