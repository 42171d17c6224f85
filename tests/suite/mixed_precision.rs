//! Half-precision activations with f32 weights, and the optimizer that scales their loss.

use burn::grad_clipping::GradientClippingConfig;
use burn::module::Param;
use burn::optim::{AdamWConfig, GradientsParams};
use burn::prelude::*;
use burn::tensor::ops::ConvOptions;
use burn::tensor::{DType, module};
use burn_tile::ops::{self, Activation};
use burn_tile::optim::{ScaledAdamW, Scaling};
use burn_tile_examples::gpt::fused::FusedGpt;
use burn_tile_examples::mixed::{self, Mixed};

use crate::process::{FORCED, installed, isolated};
use crate::reference::Host;
use crate::support::{calls_on_tiles, half_types, launches};
use crate::training::{losses, losses_in, small_gpt};
use crate::twin::{assert_close, flat, noise};

type Layer = fn(Tensor<2>, Tensor<2>, Tensor<1>) -> Tensor<1>;

/// Each takes `[24, 16]` activations, a `[16, 8]` weight and a bias.
const LAYERS: [(&str, Layer); 7] = [
    ("matmul", |x, w, _| flat(ops::matmul(x, w))),
    ("matmul", |x, w, b| flat(ops::linear_with(x, w, Some(b), Activation::Gelu).unwrap())),
    ("packed-matmul", |x, w, b| {
        flat(ops::packed_linear(x, &ops::pack(w.without_autodiff()), Some(b), Activation::Identity).unwrap())
    }),
    ("matmul", |x, w, b| {
        flat(ops::gated_linear(x, (w.clone(), Some(b.clone())), (w, Some(b)), Activation::Silu).unwrap())
    }),
    ("conv", |x, w, b| {
        flat(
            ops::conv1d(x.reshape([6, 4, 16]), w.reshape([8, 4, 4]), Some(b), ConvOptions::new([2], [1], [1], 1))
                .unwrap(),
        )
    }),
    ("grouped-matmul", |x, w, _| {
        flat(ops::grouped_matmul(x.clone(), w.reshape([2, 16, 4]), Tensor::from_data([7, 17], &x.device())))
    }),
    ("cross-entropy", |x, w, b| {
        let targets = Tensor::arange(0..24, &x.device()) % 8;
        ops::linear_cross_entropy_with(x.clone(), w, Some(b), targets, &Default::default()).unwrap().cast(x.dtype())
    }),
];

#[test]
fn each_layer_gives_its_activations_type_and_its_parameters_gradients_in_theirs() {
    installed(FORCED, || {
        for (half, (name, layer)) in half_types().into_iter().flat_map(|it| LAYERS.map(|layer| (it, layer))) {
            let results = |[narrow, wide]: [DType; 2], device: Device| {
                let leaves = [(24 * 16, narrow), (16 * 8, wide), (8, wide)].map(|(len, dtype)| {
                    noise(len, half, len as u64).upload_as(dtype, &device).autodiff().require_grad()
                });
                let y =
                    layer(leaves[0].clone().reshape([24, 16]), leaves[1].clone().reshape([16, 8]), leaves[2].clone());
                assert_eq!(y.dtype(), narrow, "{name}");
                let all = (y.clone() * noise(y.dims()[0], half, 9).upload_as(narrow, &y.device())).backward();
                let gradients =
                    leaves.iter().filter_map(|leaf| leaf.grad(&all).inspect(|it| assert_eq!(it.dtype(), leaf.dtype())));
                [y].into_iter().chain(gradients).map(Host::read).collect::<Vec<_>>()
            };
            let (before, expected) = (calls_on_tiles(name), results([DType::F64; 2], Device::flex()));
            assert_close(name, &results([half, DType::F32], Device::default()), &expected, half);
            assert!(calls_on_tiles(name) > before, "{name}");
        }
    });
}

#[test]
fn a_weights_gradient_keeps_its_f32_sum_and_no_launch_casts() {
    installed(FORCED, || {
        // No f16 holds 70,001.
        let device = Device::default().autodiff();
        let x = Tensor::<2>::ones([70_001, 4], (&device, DType::F16));
        let (weight, bias) =
            (Host::integers([4, 4], 1).upload().autodiff().require_grad(), Tensor::zeros([4], &device).require_grad());
        let (y, kernels) = launches(|| ops::linear(x.clone(), weight.clone(), Some(bias.clone())));
        assert!(kernels.iter().all(|it| !it.contains("cast")), "{kernels:?}");
        let gradients = y.backward();
        Host::from_fn([4, 4], |_| 70_001.0).assert_is(weight.grad(&gradients).unwrap());
        Host::from_fn([4], |_| 70_001.0).assert_is(bias.grad(&gradients).unwrap());
        assert_eq!(calls_on_tiles("matmul"), 2);
    });
}

#[test]
fn the_drop_in_reads_through_a_cast_and_rounds_as_it_would() {
    installed(FORCED, || {
        // In f16, 2049 is 2048.
        let (x, w) =
            (Host::integers([2, 9, 16], 1), Host::integers([16, 8], 2).map(|at, it| if at == 5 { 2049.0 } else { it }));
        let expected = x.matmul(&Host { shape: [1, 16, 8], values: w.rounded(DType::F16).values }).rounded(DType::F16);
        let (x, weight, stored_across) =
            (x.upload_as(DType::F16, &Device::default()), w.upload(), w.transposed().upload());
        let products: [&dyn Fn() -> Tensor<3>; 2] =
            [&|| module::linear(x.clone(), weight.clone().cast(DType::F16), None), &|| {
                x.clone().matmul(stored_across.clone().cast(DType::F16).transpose().unsqueeze())
            }];
        for product in products {
            expected.assert_is(product());
            let (_, kernels) = launches(product);
            assert_eq!(kernels.len(), 1, "{kernels:?}");
        }
        let kept = weight.cast(DType::F16);
        expected.assert_is(x.matmul(kept.clone().unsqueeze()));
        w.rounded(DType::F16).assert_is(kept);
        assert!(calls_on_tiles("matmul") == 5 && burn_tile::report().to_string().contains("from f16 and f32"));
    });
}

#[test]
fn the_gpt_follows_its_f32_loss_curve() {
    installed(FORCED, || {
        let ((config, weights), device, host) = (small_gpt(), Device::default().autodiff(), Device::flex().autodiff());
        let expected = losses(config.init(&host).load_record(weights.clone()), &host);
        for dtype in half_types() {
            let mixed = Some(if dtype == DType::F16 { Mixed::F16 } else { Mixed::Bf16 });
            let model = FusedGpt::from(config.init(&device).load_record(weights.clone()));
            let actual = losses_in(mixed, model.with_activations(mixed::activations(mixed)), &device);
            assert!(
                actual.iter().zip(&expected).all(|(a, b)| (a / b - 1.0).abs() < 0.01),
                "{actual:?} against {expected:?}"
            );
        }
        let report = burn_tile::report();
        assert!(
            report.rows().iter().filter(|it| it.problem.starts_with("matmul")).all(|it| it.problem.contains("f16")),
            "{report}"
        );
        assert!(calls_on_tiles("matmul") > 0);
    });
}

#[derive(Module, Debug)]
struct Weights {
    first: Param<Tensor<1>>,
    second: Param<Tensor<1>>,
}

impl Weights {
    fn new(values: [f32; 2], device: &Device) -> Self {
        Self { first: Param::from_data(values, device), second: Param::from_data([1.0], device) }
    }

    /// A loss with these gradients for the first parameter, and 1 for the second.
    fn loss(&self, gradients: [f32; 2]) -> Tensor<1> {
        (self.first.val() * Tensor::from_data(gradients, &self.first.device())).sum() + self.second.val()
    }

    fn step(self, optimizer: &mut ScaledAdamW, gradients: [f32; 2]) -> Self {
        let gradients = GradientsParams::from_grads(optimizer.scale(self.loss(gradients)).backward(), &self);
        optimizer.step(1e-3, self, gradients)
    }

    fn read(&self) -> Host<1> {
        Host::read(Tensor::cat(vec![self.first.val(), self.second.val()], 0))
    }
}

#[test]
fn a_small_gradient_takes_its_right_step() {
    installed(FORCED, || {
        let device = Device::default().autodiff();
        let stepped =
            Weights::new([0.0; 2], &device).step(&mut ScaledAdamW::new(&AdamWConfig::new(), &device), [0.003, 0.0]);
        Host { shape: [2], values: vec![-0.000_996_678, 0.0] }.assert_near(stepped.first.val(), 1e-8);
    });
}

#[test]
fn a_step_that_overflows_is_as_if_burns_adamw_never_saw_it() {
    installed(FORCED, || {
        let (device, host, plain) =
            (Device::default().autodiff(), Device::flex().autodiff(), AdamWConfig::new().with_weight_decay(0.5));
        let every_option = plain.clone().with_amsgrad(true).with_cautious_weight_decay(true).with_beta_2(0.5);
        for config in [plain, every_option.with_grad_clipping(Some(GradientClippingConfig::Norm(0.7)))] {
            let (mut ours, mut theirs) = (Weights::new([0.5, -0.25], &device), Weights::new([0.5, -0.25], &host));
            let (mut scaled, mut stock) = (ScaledAdamW::new(&config, &device), config.init());
            for gradients in [
                [f32::NAN, 1.0],
                [0.3, 2.0],
                [1e36, 0.0],
                [-0.1, 1e-4],
                [f32::INFINITY, f32::NEG_INFINITY],
                [0.2, -3.0],
            ] {
                ours = ours.step(&mut scaled, gradients);
                scaled = ScaledAdamW::new(&config, &device).load_record(scaled.to_record(), scaled.scaling());
                if gradients[0].abs() < 10.0 {
                    let gradients = GradientsParams::from_grads(theirs.loss(gradients).backward(), &theirs);
                    theirs = stock.step(1e-3, theirs, gradients);
                }
                assert!(theirs.read().distance(&ours.read()) < 2e-7, "{:?} against {:?}", ours.read(), theirs.read());
            }
            let Scaling { scale, steady_steps, skipped_steps, .. } = scaled.scaling();
            assert_eq!((scale, steady_steps, skipped_steps), (8192.0, 1, 3));
        }
    });
}

#[test]
fn it_goes_on_from_burns_record_and_counts_each_parameters_own_steps() {
    isolated(FORCED, || {
        let (device, config) = (Device::default().autodiff(), AdamWConfig::new());
        let (mut stock, mut theirs) = (config.init(), Weights::new([0.5, -0.25], &device));
        let mut descend = |weights: Weights, loss: Tensor<1>| {
            let gradients = GradientsParams::from_grads(loss.backward(), &weights);
            (stock.step(1e-3, weights, gradients), stock.to_record())
        };
        // The first parameter joins after a step of Burn's and two that are skipped.
        let record;
        (theirs, record) = descend(theirs.clone(), theirs.second.val() * 3.0);
        let (mut ours, mut scaled) =
            (theirs.clone(), ScaledAdamW::new(&config, &device).load_record(record, Scaling::default()));
        for _ in 0..2 {
            let gradients = GradientsParams::from_grads((ours.second.val() * f32::NAN).backward(), &ours);
            ours = scaled.step(1e-3, ours, gradients);
        }
        for _ in 0..3 {
            (theirs, ours) = (descend(theirs.clone(), theirs.loss([0.3, 2.0])).0, ours.step(&mut scaled, [0.3, 2.0]));
        }
        assert!(theirs.read().distance(&ours.read()) < 2e-7, "{:?} against {:?}", ours.read(), theirs.read());
    });
}

#[test]
fn the_scale_doubles_after_2000_steady_steps() {
    isolated(FORCED, || {
        let (device, mut scaling) = (Device::default().autodiff(), Scaling::default());
        scaling.steady_steps = 1998;
        let fresh = ScaledAdamW::new(&AdamWConfig::new(), &device);
        let (record, mut weights) = (fresh.to_record(), Weights::new([0.0; 2], &device));
        let mut optimizer = fresh.load_record(record, scaling);
        for scale in [65_536.0, 131_072.0, 131_072.0] {
            weights = weights.step(&mut optimizer, [1.0; 2]);
            assert_eq!(optimizer.scaling().scale, scale);
        }
    });
}
