use burn::prelude::*;
use burn::tensor::activation::{gelu, log_softmax, relu, softmax};
use burn::tensor::{DType, module};

use super::{kernels_of, one};
use crate::process::{FORCED, installed};
use crate::reference::Host;
use crate::support::{calls_on_tiles, launches, plans_of};
use crate::twin::{assert_agree, dtypes, flat, noise};

/// As Burn's module has it.
fn rms_norm(x: Tensor<3>, gamma: Tensor<3>) -> Tensor<3> {
    let wide = if x.dtype() == DType::F64 { DType::F64 } else { DType::F32 };
    let rms = (x.clone().cast(wide).square().mean_dim(2) + 1e-5).sqrt();
    x.clone() / rms.cast(x.dtype()) * gamma
}

fn layer_norm(x: Tensor<3>, gamma: Tensor<3>) -> Tensor<3> {
    module::layer_norm(x, flat(gamma.clone()), Some(flat(gamma)), 1e-5)
}

type Chain = fn(Tensor<3>, Tensor<3>) -> Tensor<3>;

const CHAINS: [(&str, Chain); 7] = [
    ("rms-norm", rms_norm),
    ("rms-norm", |x, gamma| gamma * (x.clone() * (x.powf_scalar(2.0).mean_dim(2) + 1e-5).sqrt().recip())),
    ("layer-norm", layer_norm),
    ("layer-norm", |x, gamma| {
        let (variance, mean) = x.clone().var_mean_bias(2);
        (x - mean) / (variance + 1e-5).sqrt() * gamma
    }),
    ("softmax", |x, _| softmax(x * 0.5, 2)),
    ("log-softmax", |x, _| log_softmax(x, 2)),
    ("sum-and-sweep", |x, weights| (x.clone() - (x * weights.clone()).sum_dim(2)) * weights),
];

#[test]
fn a_norm_or_a_softmax_is_one_launch_with_a_residual_added_first() {
    installed(FORCED, || {
        for (dtype, [rows, terms]) in dtypes().into_iter().flat_map(|it| [(it, [5, 64]), (it, [3, 29])]) {
            for (name, chain) in CHAINS {
                let (before, shape) = (calls_on_tiles(name), [2, rows, terms]);
                let kernels = kernels_of(name, &[shape, shape, [1, 1, terms]], dtype, &|it| {
                    let sum = it[0].clone() + it[1].clone();
                    let result = chain(sum.clone(), it[2].clone());
                    vec![flat(result), flat(sum)]
                });
                assert_eq!((kernels.len(), calls_on_tiles(name) - before), (1, 2), "{name}: {kernels:?}");
            }
        }
    });
}

#[test]
fn any_axis_and_any_element_wise_operations_on_either_side_are_one_launch() {
    type Layer = fn(Tensor<4>, Tensor<4>) -> Tensor<4>;
    fn standardised(x: Tensor<4>, dim: usize) -> Tensor<4> {
        let centred = x.clone() - x.mean_dim(dim);
        centred.clone() / (centred.square().mean_dim(dim) + 1e-5).sqrt()
    }
    // The second tensor has a value for each channel.
    let layers: [(&str, Layer); 8] = [
        ("softmax", |x, _| softmax(x, 1)),
        ("log-softmax", |x, w| log_softmax(x * w, 0)),
        ("softmax", |x, w| softmax(x.mask_fill(w.greater_scalar(0.5).expand([3, 8, 5, 4]), -1e4), 1)),
        ("layer-norm", |x, w| (standardised(x, 1) * w.clone() + w).tanh()),
        ("layer-norm", |x, w| relu(standardised(x.reshape([3, 2, 1, 80]), 3).reshape([3, 8, 5, 4]) * w)),
        ("rms-norm", |x, w| x.clone() * (x.square().mean_dim(3) + 1e-5).sqrt().recip() * (w + 1.0)),
        ("rms-norm", |x, _| x.clone() / x.square().sum_dim(2).sqrt().clamp_min(0.9)),
        ("sum-and-sweep", |x, _| x.clone() / x.abs().sum_dims(&[1, 3])),
    ];
    installed(FORCED, || {
        for (dtype, (name, layer)) in dtypes().into_iter().flat_map(|it| layers.map(|layer| (it, layer))) {
            let before = calls_on_tiles(name);
            let kernels =
                kernels_of(name, &[[3, 8, 5, 4], [1, 8, 1, 1]], dtype, &|it| one(layer(it[0].clone(), it[1].clone())));
            assert_eq!((kernels.len(), calls_on_tiles(name) - before), (1, 2), "{name}: {kernels:?}");
        }
    });
}

#[test]
fn a_mask_is_read_in_any_layout() {
    installed(FORCED, || {
        for (shape, dim) in [([2, 6, 16], 2), ([2, 1, 16], 2), ([1, 6, 1], 2), ([2, 6, 16], 1)] {
            let (x, flags) = (Host::noise([2, 6, 16], DType::F32, 1), Host::noise(shape, DType::F32, 2).values);
            let masked = |device: &Device| {
                let flags = TensorData::new(flags.iter().map(|it| *it > 0.2).collect(), shape);
                let (x, mask) = (x.upload_as(DType::F32, device), Tensor::<3, Bool>::from_data(flags, device));
                launches(|| softmax(x.mask_fill(mask, -3.0), dim))
            };
            let (weights, kernels) = masked(&Device::default());
            Host::read(masked(&Device::flex()).0).assert_near(weights, 1e-6);
            assert_eq!(kernels.len(), 1, "{kernels:?}");
        }
        assert_eq!(calls_on_tiles("softmax"), 4);
    });
}

#[test]
fn a_formula_overflows_where_its_tensors_would_and_nowhere_else() {
    installed(FORCED, || {
        let centred = |x: Tensor<2>| x.clone() - x.mean_dim(1);
        let x = Host::from_fn([1, 4], |at| [100.0, -100.0, 1.0, -1.0][at]).upload_as(DType::F16, &Device::default());
        let scaled = centred(x) * 1000.0;
        let guarded = scaled.clone().mask_fill(scaled.is_inf(), 0.0);
        Host::from_fn([1, 4], |at| [0.0, 0.0, 1000.0, -1000.0][at]).assert_is(guarded);
        let large = 1.5 * 2f64.powi(127);
        let activated = gelu(centred(Host::from_fn([1, 2], |at| [large, -large][at]).upload()));
        Host::from_fn([1, 2], |at| [large, 0.0][at]).assert_is(activated);
        assert_eq!(calls_on_tiles("sum-and-sweep"), 2);
    });
}

/// One cached block serves all of these calls.
#[test]
fn a_second_call_follows_its_own_scalars_slices_and_strides() {
    installed(FORCED, || {
        for (scale, start, is_transposed) in [(1.0, 0, false), (3.0, 0, false), (3.0, 2, false), (3.0, 2, true)] {
            let layer = |device: &Device| {
                let x = Host::noise([8, 8], DType::F32, 1).upload_as(DType::F32, device);
                let (x, table) = (
                    if is_transposed { x.transpose() } else { x },
                    Host::noise([5, 8], DType::F32, 2).upload_as(DType::F32, device),
                );
                launches(|| softmax(x * scale + table.narrow(0, start, 1), 1)).0
            };
            Host::read(layer(&Device::flex())).assert_near(layer(&Device::default()), 1e-6);
        }
        assert_eq!(calls_on_tiles("softmax"), 4);
    });
}

#[test]
fn a_long_row_is_split_and_strides_do_not_matter() {
    installed(FORCED, || {
        for (name, chain) in CHAINS {
            kernels_of(name, &[[1, 1, 200_001]; 2], DType::F32, &|it| one(chain(it[0].clone(), it[1].clone())));
            assert!(plans_of(name).iter().any(|it| it.contains("workspace")), "{name}: {}", burn_tile::report());
            let permuted = |it: &[Tensor<3>]| one(chain(it[0].clone().permute([2, 0, 1]), it[1].clone()));
            kernels_of(name, &[[3, 12, 2], [1, 1, 12]], DType::F32, &permuted);
        }
    });
}

#[test]
fn what_autodiff_keeps_is_written_by_the_same_pass() {
    installed(FORCED, || {
        for (name, chain) in CHAINS {
            let leaves = [noise(6 * 32, DType::F32, 1), noise(32, DType::F32, 2)];
            let shaped = |it: &[Tensor<1>]| (it[0].clone().reshape([2, 3, 32]), it[1].clone().reshape([1, 1, 32]));
            let function = |it: &[Tensor<1>]| flat(chain(shaped(it).0, shaped(it).1) + shaped(it).1);
            assert_agree(name, &leaves, DType::F32, &function, &function);
            let tracked = leaves.map(|it| it.upload_as(DType::F32, &Device::default().autodiff()).require_grad());
            let (_, kernels) = launches(|| function(&tracked));
            assert_eq!(kernels.len(), 1, "{name}: {kernels:?}");
        }
    });
}

#[test]
fn a_softmaxs_backward_pass_stores_none_of_the_terms_of_its_sum() {
    installed(FORCED, || {
        let [x, weights] = [1, 2].map(|seed| Host::noise([6, 32], DType::F32, seed).upload().autodiff());
        let x = x.require_grad();
        let (_gradient, kernels) = launches(|| x.grad(&(softmax(x.clone(), 1) * weights).sum().backward()));
        assert!(kernels.iter().all(|it| !it.contains("elemwise")), "{kernels:?}");
        assert_eq!(calls_on_tiles("sum-and-sweep"), 2);
    });
}

#[test]
fn near_misses_keep_their_own_meaning() {
    installed(FORCED, || {
        let misses: [Chain; 8] = [
            // A row gets the total of a column.
            |x, _| (x.clone() - x.clone().mean_dim(2).transpose()).square().mean_dim(2) * x,
            |x, _| x.clone() / (x.abs().sum_dim(2).transpose() + 1.0),
            // The shift is another tensor's maximum, or mean.
            |x, y| (x.clone() - y.max_dim(2)).exp().sum_dim(2) * x,
            |x, y| (x.clone() - y.mean_dim(2)).square().mean_dim(2) * x,
            // The distances are multiplied by something else, or scaled before their exponential.
            |x, y| ((x.clone() - x.clone().mean_dim(2)) * y).mean_dim(2) * x,
            |x, _| ((x.clone() - x.clone().max_dim(2)) * 2.0).exp().sum_dim(2) * x,
            // The second reduction is along another dimension, and the first has no second.
            |x, _| (x.clone() - x.clone().max_dim(2)).exp().sum_dim(1) * x,
            |x, _| x.clone() - x.max_dim(2),
        ];
        for (nth, miss) in misses.into_iter().enumerate() {
            kernels_of(&format!("miss {nth}"), &[[2, 8, 8]; 2], DType::F32, &|it| {
                one(miss(it[0].clone(), it[1].clone()))
            });
        }
        assert_eq!(["softmax", "layer-norm"].map(calls_on_tiles), [0, 0], "{}", burn_tile::report());
    });
}

#[test]
fn rows_that_are_not_finite_give_what_burn_gives() {
    installed(FORCED, || {
        let x = Host::from_fn([1, 5, 9], |at| match (at / 9, at % 9) {
            (0, _) | (1, 0..4) => f64::NEG_INFINITY,
            (2, 3) => f64::INFINITY,
            (3, 8) => f64::NAN,
            _ => (at % 4) as f64,
        });
        let logsumexp: Chain = |x, _| {
            let most = x.clone().max_dim(2);
            (x - most.clone()).exp().sum_dim(2).log() + most
        };
        for (name, chain) in CHAINS[4..6].iter().copied().chain([("logsumexp", logsumexp)]) {
            let (before, on_host) = (calls_on_tiles(name), x.upload_as(DType::F64, &Device::flex()));
            Host::read(chain(on_host.clone(), on_host)).assert_near(chain(x.upload(), x.upload()), 1e-5);
            assert_eq!(calls_on_tiles(name), before + 1);
        }
        let (variance, mean) = x.upload().var_mean_bias(2);
        Host::read(x.upload_as(DType::F64, &Device::flex()).mean_dim(2)).assert_near(mean, 1e-5);
        assert!(Host::read(variance).values[2].is_nan());
    });
}
