//! Batch norm and group norm, as ops, as modules and as the drop-in finds them.

use burn::nn::{BatchNormConfig, GroupNormConfig};
use burn::prelude::*;
use burn::tensor::DType;
use burn::tensor::activation::relu;
use burn_tile::{nn, ops};

use crate::modules::assert_interchangeable;
use crate::process::{FORCED, installed, isolated};
use crate::reference::Host;
use crate::support::{calls_on_tiles, plans_of};
use crate::twin::{assert_agree, assert_close, flat, noise};

type Norm = fn(Tensor<4>, Tensor<1>, Tensor<1>) -> Tensor<4>;

fn standardised<const D: usize>(x: Tensor<D>, dims: &[usize]) -> Tensor<D> {
    let centred = x.clone() - x.mean_dims(dims);
    centred.clone() / (centred.square().mean_dims(dims) + 1e-5).sqrt()
}

fn affine(x: Tensor<4>, gamma: Tensor<1>, beta: Tensor<1>) -> Tensor<4> {
    x * gamma.reshape([1, -1, 1, 1]) + beta.reshape([1, -1, 1, 1])
}

const BATCH: Norm = |x, gamma, beta| affine(standardised(x, &[0, 2, 3]), gamma, beta);
const GROUPS: Norm =
    |x, gamma, beta| affine(standardised(x.clone().reshape([0, 2, -1]), &[2]).reshape(x.dims()), gamma, beta);

/// With the channels first and last, on a small image and on one whose sums are split.
fn assert_right(name: &str, ours: Norm, stock: Norm) {
    for (shape, dtype) in [([3, 8, 5, 4], DType::F16), ([3, 6, 5, 3], DType::F32), ([1, 2, 400, 301], DType::F32)] {
        let (channels, count) = (shape[1], shape.iter().product());
        let leaves = [
            noise(count, dtype, 1).map(|_, it| it + 3.0).rounded(dtype),
            noise(channels, dtype, 2),
            noise(channels, dtype, 3),
        ];
        for order in [[0, 1, 2, 3], [0, 3, 1, 2]] {
            let stored: [usize; 4] = std::array::from_fn(|dim| shape[order.iter().position(|it| *it == dim).unwrap()]);
            let apply = |norm: Norm, it: &[Tensor<1>]| {
                flat(norm(it[0].clone().reshape(stored).permute(order), it[1].clone(), it[2].clone()))
            };
            assert_agree(&format!("{name} {shape:?} {order:?}"), &leaves, dtype, &|it| apply(ours, it), &|it| {
                apply(stock, it)
            });
        }
    }
    assert_eq!(calls_on_tiles(name), 6, "{}", burn_tile::report());
    assert!(plans_of(name).iter().any(|it| it.contains("workspace")), "{}", burn_tile::report());
}

#[test]
fn the_ops_match_their_definitions() {
    isolated(FORCED, || {
        assert_right("batch-norm", |x, gamma, beta| ops::batch_norm(x, gamma, beta, 1e-5).unwrap().output, BATCH);
        assert_right("group-norm", |x, gamma, beta| ops::group_norm(x, 2, Some((gamma, beta)), 1e-5).unwrap(), GROUPS);
        assert_eq!(["batch-norm-backward", "group-norm-backward"].map(calls_on_tiles), [6, 6]);
        let error =
            ops::group_norm(Tensor::<3>::ones([1, 6, 2], &Device::default()), 4, None, 1e-5).unwrap_err().to_string();
        assert!(error.contains('6') && error.contains("4 groups"), "{error}");
    });
}

#[test]
fn the_drop_in_finds_burns_batch_norm_with_what_follows_it() {
    installed(FORCED, || {
        let image = |seed, order: [usize; 4], device: &Device| {
            Host::noise([4; 4], DType::F32, seed).upload_as(DType::F32, device).permute(order)
        };
        for order in [[0, 1, 2, 3], [0, 3, 1, 2]] {
            let step = |device: Device| {
                let (norm, x) =
                    (BatchNormConfig::new(4).init(&device), image(1, order, &device).detach().require_grad());
                let y = relu(norm.forward(x.clone()) + image(2, order, &device));
                let all = (y.clone() * image(3, order, &device)).backward();
                let [gamma, beta] = [&norm.gamma, &norm.beta].map(|it| it.grad(&all).unwrap());
                [
                    flat(y),
                    flat(x.grad(&all).unwrap()),
                    gamma,
                    beta,
                    norm.running_mean.value_sync(),
                    norm.running_var.value_sync(),
                ]
                .map(Host::read)
            };
            assert_close(
                "batch norm",
                &step(Device::default().autodiff()),
                &step(Device::flex().autodiff()),
                DType::F32,
            );
        }
        assert_eq!(calls_on_tiles("batch-norm"), 2, "{}", burn_tile::report());
        let (norm, x) =
            (GroupNormConfig::new(2, 4).init(&Device::default()), image(1, [0, 1, 2, 3], &Device::default()));
        let on_host = image(1, [0, 1, 2, 3], &Device::flex());
        Host::read(standardised(on_host.reshape([4, 2, 32]), &[2]).reshape([4; 4]))
            .assert_near(norm.forward(x.clone()), 1e-5);
        assert_eq!(calls_on_tiles("layer-norm"), 1);
    });
}

#[test]
fn the_modules_share_checkpoints_and_running_statistics_with_burns() {
    installed(FORCED, || {
        for config in [GroupNormConfig::new(2, 4).with_epsilon(0.3), GroupNormConfig::new(4, 4).with_affine(false)] {
            assert_interchangeable(
                (
                    |it: &Device| config.init(it),
                    |it: &burn::nn::GroupNorm, x: Tensor<2>| it.forward(x.reshape([6, 4, 3])).flatten(1, 2),
                ),
                (
                    |it: &Device| nn::GroupNorm::new(&config, it),
                    |it: &nn::GroupNorm, x: Tensor<2>| it.forward(x.reshape([6, 4, 3])).flatten(1, 2),
                ),
            );
        }
        let (config, device, host) =
            (BatchNormConfig::new(4).with_momentum(0.3), Device::default().autodiff(), Device::flex().autodiff());
        let (ours, theirs) = (nn::BatchNorm::new(&config, &device), config.init(&host));
        for seed in 0..3 {
            let x = Host::noise([5, 4, 3], DType::F32, seed);
            Host::read(theirs.forward(x.upload_as(DType::F32, &host)))
                .assert_near(ours.forward(x.upload_as(DType::F32, &device)), 1e-5);
        }
        let x = Host::noise([2, 4, 3], DType::F32, 9);
        let expected = Host::read(theirs.valid().forward(x.upload_as(DType::F32, &Device::flex())));
        expected.assert_near(ours.valid().forward(x.upload()), 1e-5);
        expected.assert_near(config.init(&Device::default()).load_record(ours.into_record()).forward(x.upload()), 1e-5);
        assert_eq!(calls_on_tiles("batch-norm"), 3);
    });
}
