use burn::prelude::*;
use burn::tensor::activation::{gelu, hard_swish, relu, silu};
use burn::tensor::ops::{ConvOptions, ConvTransposeOptions};
use burn::tensor::{DType, module};

use super::kernels_of;
use crate::process::{FORCED, installed};
use crate::reference::Host;
use crate::support::{calls_on_tiles, launches, plans_of};
use crate::twin::{assert_agree, dtypes, flat, noise};

/// In the order of a convolution's memory, so that no copy follows.
fn pixels(image: Tensor<4>) -> Tensor<1> {
    flat(image.permute([0, 2, 3, 1]))
}

fn padded(x: &Tensor<4>, weight: &Tensor<4>, bias: Option<&Tensor<4>>) -> Tensor<4> {
    let options = ConvOptions::new([1; 2], [1; 2], [1; 2], x.dims()[1] / weight.dims()[1]);
    module::conv2d(x.clone(), weight.clone(), bias.cloned().map(flat), options)
}

fn normed(x: Tensor<4>, parameters: &[Tensor<4>]) -> Tensor<4> {
    let [gamma, beta, mean, deviation] = [0, 1, 2, 3].map(|nth| flat(parameters[nth].clone()));
    module::batch_norm(x, gamma, beta, mean, deviation, 4.0)
}

/// An image, a weight in these groups, and five vectors.
fn shapes(channels: usize, groups: usize) -> Vec<[usize; 4]> {
    [[2, channels, 5, 6], [channels, channels / groups, 3, 3]].into_iter().chain([[1, channels, 1, 1]; 5]).collect()
}

#[test]
fn a_norm_an_activation_and_a_residual_join_the_launch() {
    type Activation = fn(Tensor<4>) -> Tensor<4>;
    installed(FORCED, || {
        let cases: [(_, _, Activation); 4] =
            [(8, 1, relu), (6, 6, |it| it.clamp(0.0, 6.0)), (6, 2, silu), (3, 1, hard_swish)];
        for (dtype, (channels, groups, activation)) in dtypes()
            .into_iter()
            .zip([&cases[..], &cases[..2], &cases[..1]])
            .flat_map(|(dtype, cases)| cases.iter().map(move |it| (dtype, *it)))
        {
            let before = calls_on_tiles("conv");
            let kernels = kernels_of("block", &shapes(channels, groups), dtype, &|it| {
                vec![pixels(activation(normed(padded(&it[0], &it[1], Some(&it[6])), &it[2..6]) + it[0].clone()))]
            });
            assert_eq!((kernels.len(), calls_on_tiles("conv") - before), (1, 2), "{kernels:?}");
        }
    });
}

#[test]
fn a_transposed_one_has_the_epilogue_in_each_of_its_launches() {
    installed(FORCED, || {
        let kernels = kernels_of("transposed", &shapes(4, 1), DType::F32, &|it| {
            let options = ConvTransposeOptions::new([2, 1], [1; 2], [1, 0], [1; 2], 1);
            let output = module::conv_transpose2d(it[0].clone(), it[1].clone(), Some(flat(it[6].clone())), options);
            vec![pixels(gelu(normed(output, &it[2..6])))]
        });
        assert_eq!((kernels.len(), calls_on_tiles("conv-transpose")), (2, 2), "{kernels:?}");
    });
}

#[test]
fn a_split_sum_meets_the_epilogue_once() {
    installed(FORCED, || {
        kernels_of("split", &[[1, 4096, 2, 2], [4, 4096, 3, 3], [1, 4, 1, 1]], DType::F32, &|it| {
            vec![pixels(relu(padded(&it[0], &it[1], Some(&it[2]))) + 1.0)]
        });
        assert!(plans_of("conv").iter().any(|it| !it.contains("whole")), "{}", burn_tile::report());
    });
}

#[test]
fn padding_meets_no_infinite_weight_before_the_epilogue() {
    installed(FORCED, || {
        crate::support::pass_self_checks();
        // The second of four filters is infinite at its first tap, which is in the padding for the first pixel.
        let weight = Host::from_fn([4, 1, 3], |at| if at == 3 { f64::INFINITY } else { 1.0 }).upload();
        let image = Host::from_fn([1, 1, 2], |at| 1.0 + at as f64).upload();
        let (output, kernels) =
            launches(|| module::conv1d(image, weight, None, ConvOptions::new([1], [1], [1], 1)).clamp(0.0, 6.0) * 2.0);
        Host::from_fn([1, 4, 2], |at| if at == 3 { 12.0 } else { 6.0 }).assert_is(output);
        assert_eq!(kernels.iter().filter(|it| it.contains("tile_product")).count(), 1);
    });
}

#[test]
fn what_autodiff_keeps_is_written_too() {
    installed(FORCED, || {
        let leaves = [2 * 4 * 5 * 6, 4 * 4 * 9, 4].map(|len| noise(len, DType::F32, len as u64));
        let block = |it: &[Tensor<1>]| {
            let (x, weight) = (it[0].clone().reshape([2, 4, 5, 6]), it[1].clone().reshape([4, 4, 3, 3]));
            pixels(silu(padded(&x, &weight, None) * it[2].clone().reshape([1, 4, 1, 1])) + x)
        };
        assert_agree("training", &leaves, DType::F32, &block, &block);
        assert_eq!(calls_on_tiles("conv"), 1);
    });
}

#[test]
fn near_misses_keep_their_own_meaning() {
    installed(FORCED, || {
        let check = |case, program: &dyn Fn(Tensor<4>, &[Tensor<4>]) -> Vec<Tensor<4>>| {
            let shapes = [[1, 4, 4, 4], [4, 4, 3, 3], [3, 4, 4, 4], [1, 1, 4, 4]];
            kernels_of(case, &shapes, DType::F32, &|it| {
                program(padded(&it[0], &it[1], None), it).into_iter().map(flat).collect()
            });
        };
        check("kept", &|y, _| vec![relu(y.clone()), y]);
        check("its own transpose", &|y, _| vec![y.clone().swap_dims(2, 3) - y]);
        check("a larger result", &|y, it| vec![relu(y) * it[2].clone()]);
        check("a plane for all channels", &|y, it| vec![y * it[3].clone().transpose().exp()]);
        check("a mask that is kept", &|y, it| {
            let mask = y.clone().lower_scalar(0.0);
            let filled = y.mask_fill(mask.clone(), 2.0);
            vec![filled.clone(), it[2].clone().narrow(0, 1, 1).flip([1]).mask_where(mask, filled)]
        });
        check("two that are added", &|y, it| vec![relu(y * 2.0 + padded(&it[0].clone().abs(), &it[1], None))]);
        check("its own mean", &|y, _| vec![y.clone().abs() * y.mean_dim(1).exp()]);
    });
}
