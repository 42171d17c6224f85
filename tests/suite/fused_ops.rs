//! Softmax, the norms and the linear layer, against Burn's own on its CPU backend.

use burn::prelude::*;
use burn::tensor::{DType, activation, module};
use burn_tile::ops::{self, Activation};

use crate::process::{FORCED, installed, isolated};
use crate::reference::Host;
use crate::support::{calls_on_tiles, launches, plans_of};
use crate::twin::{assert_agree, assert_close, dtypes, evaluate, flat, noise};

fn stock_rms_norm<const D: usize>(x: Tensor<D>, gamma: Tensor<1>) -> Tensor<D> {
    x.clone() / (x.square().mean_dim(D - 1) + 1e-5).sqrt() * gamma.unsqueeze()
}

#[test]
fn softmax_along_any_axis() {
    isolated(FORCED, || {
        type Normalise = fn(Tensor<3>, usize) -> Tensor<3>;
        let pairs: [[Normalise; 2]; 2] =
            [[ops::softmax, activation::softmax], [ops::log_softmax, activation::log_softmax]];
        let cases =
            [([2, 3, 64], 2), ([3, 5, 37], 2), ([2, 33, 12], 1), ([7, 3, 5], 0), ([4, 3, 1], 2), ([1, 1, 300_001], 2)];
        for dtype in dtypes() {
            // A wide row's probabilities are below f16's range.
            for (shape, dim) in cases.into_iter().take(if dtype == DType::F32 { 6 } else { 2 }) {
                let x = [noise(shape.iter().product(), dtype, 1).map(|_, it| 4.0 * it)];
                for pair in pairs {
                    let [ours, stock] =
                        pair.map(|each| move |x: &[Tensor<1>]| flat(each(x[0].clone().reshape(shape), dim)));
                    assert_agree(&format!("{shape:?} {dtype:?}"), &x, dtype, &ours, &stock);
                }
            }
        }
        let [ours, stock] =
            pairs[0].map(|each| move |x: &[Tensor<1>]| flat(each(x[0].clone().reshape([2, 8, 12]).transpose(), 2)));
        assert_agree("transposed", &[noise(192, DType::F32, 2)], DType::F32, &ours, &stock);
        assert_eq!(calls_on_tiles("softmax"), calls_on_tiles("log-softmax-backward") + 1);
        assert!(plans_of("softmax").iter().any(|plan| plan.contains("workspace")), "{}", burn_tile::report());
    });
}

#[test]
fn softmax_of_masked_huge_and_spoiled_rows() {
    isolated(FORCED, || {
        let x = Host::from_fn([6, 200], |at| match (at / 200, at % 200) {
            (0, ..150) | (1, _) => f64::NEG_INFINITY,
            (2, column) => 1e4 + column as f64 / 64.0,
            (3, 77) => f64::NAN,
            (4, 3) => f64::INFINITY,
            (5, column) => f64::from(if column == 9 { 1.0 } else { f32::MIN }),
            (_, column) => column as f64 / 50.0,
        });
        let cpu = || x.upload_as(DType::F32, &Device::flex());
        let shifted = || cpu() - cpu().max_dim(1);
        Host::read(shifted().exp() / shifted().exp().sum_dim(1)).assert_near(ops::softmax(x.upload(), 1), 1e-6);
        Host::read(activation::log_softmax(cpu(), 1)).assert_near(ops::log_softmax(x.upload(), 1), 1e-5);
        assert_eq!(ops::softmax(Tensor::<2>::empty([3, 0], &Device::default()), 1).dims(), [3, 0]);
        assert_eq!(["softmax", "log-softmax"].map(calls_on_tiles), [1, 1]);
    });
}

#[test]
fn norms_with_and_without_a_residual() {
    isolated(FORCED, || {
        for dtype in dtypes() {
            let shapes = [[3, 5, 64], [2, 7, 37], [1, 120_000, 3], [1, 1, 200_000]];
            for shape in shapes.into_iter().take(if dtype == DType::F32 { 4 } else { 1 }) {
                let (count, case) = (shape.iter().product(), format!("{shape:?} {dtype:?}"));
                let leaves =
                    [(count, 1), (shape[2], 2), (shape[2], 3), (count, 4)].map(|(len, seed)| noise(len, dtype, seed));
                let x = |it: &[Tensor<1>], nth: usize| it[nth].clone().reshape(shape);
                let (gamma, beta) = (|it: &[Tensor<1>]| it[1].clone(), |it: &[Tensor<1>]| it.get(2).cloned());
                for count in [2, 3] {
                    let ours = |it: &[Tensor<1>]| flat(ops::layer_norm(x(it, 0), gamma(it), beta(it), 1e-5));
                    let stock = |it: &[Tensor<1>]| flat(module::layer_norm(x(it, 0), gamma(it), beta(it), 1e-5));
                    assert_agree(&case, &leaves[..count], dtype, &ours, &stock);
                }
                let ours = |it: &[Tensor<1>]| flat(ops::rms_norm(x(it, 0), gamma(it), 1e-5));
                assert_agree(&case, &leaves[..2], dtype, &ours, &|it| flat(stock_rms_norm(x(it, 0), gamma(it))));

                let ours = |it: &[Tensor<1>]| {
                    let (first, sum) = ops::add_layer_norm(x(it, 0), x(it, 3), gamma(it), beta(it), 1e-5).unwrap();
                    let (second, sum) = ops::add_rms_norm(first, sum, gamma(it), 1e-5).unwrap();
                    flat(second + sum)
                };
                let stock = |it: &[Tensor<1>]| {
                    let sum = x(it, 0) + x(it, 3);
                    let sum = module::layer_norm(sum.clone(), gamma(it), beta(it), 1e-5) + sum;
                    flat(stock_rms_norm(sum.clone(), gamma(it)) + sum)
                };
                assert_agree(&case, &leaves, dtype, &ours, &stock);
            }
        }
        let passes = calls_on_tiles("layer-norm-backward") + calls_on_tiles("rms-norm-backward");
        assert_eq!((passes, calls_on_tiles("norm-parameters")), (5 * (dtypes().len() + 3), passes));
        let report = burn_tile::report();
        assert!(plans_of("norm-parameters").iter().any(|plan| plan.contains("workspace")), "{report}");
        assert!(plans_of("layer-norm").iter().any(|plan| plan.contains("workspace")), "{report}");
    });
}

#[test]
fn a_norm_survives_a_large_offset_and_no_tokens() {
    isolated(FORCED, || {
        let device = Device::default().autodiff();
        let x = Host::from_fn([2, 1000], |at| 1e4 + [1.0, -1.0][at % 2]).upload_as(DType::F32, &device);
        let normed = ops::layer_norm(x, Tensor::ones([1000], &device), None, 0.0);
        Host::from_fn([2, 1000], |at| [1.0, -1.0][at % 2]).assert_near(normed, 2e-3);

        let gamma = Tensor::<1>::ones([8], &device).require_grad();
        let gradients = ops::rms_norm(Tensor::<2>::empty([0, 8], &device), gamma.clone(), 1e-5).backward();
        Host::from_fn([8], |_| 0.0).assert_is(gamma.grad(&gradients).unwrap());
        assert_eq!(calls_on_tiles("layer-norm"), 1);
    });
}

type Stock = fn(Tensor<3>) -> Tensor<3>;

const ACTIVATIONS: [(Activation, Stock); 5] = [
    (Activation::Identity, |x| x),
    (Activation::Relu, activation::relu),
    (Activation::Gelu, |x| x.clone() * ((x / 2f64.sqrt()).erf() + 1.0) / 2.0),
    (Activation::GeluApproximate, activation::gelu_approximate),
    (Activation::Silu, activation::silu),
];

#[test]
fn a_linear_layer_with_each_activation() {
    isolated(FORCED, || {
        let mut cases: Vec<_> = dtypes().into_iter().map(|dtype| ([6, 16, 8], 3, dtype)).collect();
        cases.extend([([7, 13, 5], 2, DType::F32), ([4000, 4, 8], 3, DType::F32)]);
        for ([tokens, inputs, outputs], count, dtype) in cases.iter().copied() {
            // These are exact in tf32, whose rounding could carry a sum across ReLU's step.
            let exact = if dtype == DType::F32 { DType::F16 } else { dtype };
            let leaves = [2 * tokens * inputs, inputs * outputs, outputs].map(|len| noise(len, exact, len as u64));
            let operands = |it: &[Tensor<1>]| {
                (
                    it[0].clone().reshape([2, tokens, inputs]),
                    it[1].clone().reshape([inputs, outputs]),
                    it.get(2).cloned(),
                )
            };
            for (kind, activate) in ACTIVATIONS {
                let ours = |it: &[Tensor<1>]| {
                    let (x, weight, bias) = operands(it);
                    flat(ops::linear_with(x, weight, bias, kind).unwrap())
                };
                let stock = |it: &[Tensor<1>]| {
                    let (x, weight, bias) = operands(it);
                    flat(activate(module::linear(x, weight, bias)))
                };
                assert_agree(&format!("{kind:?} {tokens} {dtype:?}"), &leaves[..count], dtype, &ours, &stock);
            }
        }
        assert_eq!(["matmul", "activation-backward"].map(calls_on_tiles), [15 * cases.len(), 4 * cases.len()]);
        assert!(plans_of("matmul").iter().any(|plan| plan.contains("atomic")), "{}", burn_tile::report());

        let device = Device::default();
        let (x, weight, bias) =
            (Host::integers([8, 16], 1).upload(), Host::integers([16, 8], 2).upload(), Tensor::ones([8], &device));
        assert_eq!(launches(|| ops::linear_with(x, weight, Some(bias), Activation::Gelu)).1.len(), 1);
    });
}

/// Every fused op, in one function of five leaves.
pub fn block(it: &[Tensor<1>]) -> Tensor<1> {
    let (x, weight) = (it[0].clone().reshape([-1, 8]) * 2.0, it[1].clone().reshape([8, 8]));
    let hidden = ops::linear_with(x.clone(), weight.clone(), Some(it[2].clone()), Activation::Silu).unwrap();
    let (hidden, sum) = ops::add_layer_norm(hidden, x, it[3].clone(), Some(it[4].clone()), 1e-5).unwrap();
    let hidden = ops::rms_norm(ops::softmax(hidden, 1) + ops::log_softmax(sum, 0), it[3].clone(), 1e-5);
    let targets = Tensor::arange(0..hidden.dims()[0] as i64, &hidden.device()).remainder_scalar(8);
    ops::cross_entropy(hidden.clone(), targets.clone()) + ops::linear_cross_entropy(hidden, weight, targets)
}

pub fn block_leaves(tokens: usize) -> Vec<Host<1>> {
    [8 * tokens, 64, 8, 8, 8].into_iter().zip(1..).map(|(len, seed)| noise(len, DType::F32, seed)).collect()
}

#[test]
fn other_backends_fall_back_and_checkpointing_changes_nothing() {
    installed(FORCED, || {
        let leaves = block_leaves(5);
        let expected = evaluate(&block, &leaves, DType::F32, &Device::flex().autodiff());
        let report = burn_tile::report();
        assert_eq!((report.tile_launches(), report.rows().len()), (0, 7), "{report}");
        for device in [Device::default().autodiff(), Device::default().autodiff().gradient_checkpointing()] {
            assert_close("block", &evaluate(&block, &leaves, DType::F32, &device), &expected, DType::F32);
        }
        assert_eq!(calls_on_tiles("layer-norm-backward"), 2);
    });
}

#[test]
fn wrong_shapes_are_named() {
    isolated(FORCED, || {
        let device = Device::default();
        let (matrix, vector) =
            (|shape: [usize; 2]| Tensor::<2>::ones(shape, &device), |len| Tensor::<1>::ones([len], &device));
        let none = Activation::Identity;
        let errors = [
            (ops::linear_with(matrix([2, 3]), matrix([4, 5]), None, none).unwrap_err(), ["[2, 3]", "weight is [4, 5]"]),
            (
                ops::linear_with(matrix([2, 4]), matrix([4, 5]), Some(vector(6)), none).unwrap_err(),
                ["[4, 5]", "bias is [6]"],
            ),
            (
                ops::add_rms_norm(matrix([2, 3]), matrix([1, 3]), vector(3), 1e-5).unwrap_err(),
                ["[2, 3]", "residual is [1, 3]"],
            ),
            (
                ops::add_layer_norm(matrix([2, 3]), matrix([2, 3]), vector(3), Some(vector(2)), 1e-5).unwrap_err(),
                ["[2, 3]", "beta is [2]"],
            ),
            (
                ops::add_rms_norm(matrix([2, 3]), matrix([2, 3]), vector(3).cast(DType::F16), 1e-5).unwrap_err(),
                ["types differ", "f16"],
            ),
        ];
        for (error, parts) in errors {
            assert!(parts.iter().all(|part| error.to_string().contains(part)), "{error}");
        }
        let panic =
            std::panic::catch_unwind(|| ops::softmax(Tensor::<2>::ones([2, 3], &Device::default()), 2)).unwrap_err();
        assert!(panic.downcast_ref::<String>().unwrap().contains("[2, 3], which has no dimension 2"));
    });
}
