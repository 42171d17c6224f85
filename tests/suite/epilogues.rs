//! What follows a product runs in its last pass, once, on the finished sum.

use burn::module::Param;
use burn::nn::Linear;
use burn::prelude::*;
use burn::tensor::DType;
use burn::tensor::activation::{gelu, relu};
use burn_tile::ops;

use crate::process::{FORCED, installed};
use crate::reference::Host;
use crate::support::{DIRECT, STAGED, assert_on_tiles, fragment_kernel, launches, plan, with_every_merge};

/// A launch of Burn's would be an epilogue that did not fuse.
#[track_caller]
fn assert_fused(kernels: &[&str], split: bool) {
    assert!(kernels.iter().all(|name| name.starts_with("burn_tile")), "{kernels:?}");
    assert!((1..=if split { 3 } else { 1 }).contains(&kernels.len()), "{kernels:?}");
}

#[test]
fn bias_and_relu_apply_once_under_every_merge() {
    installed(FORCED, || {
        let fragments = fragment_kernel(DType::F16, "staged:2");
        let kernels =
            [(Some(DIRECT), DType::F32, 36), (Some(STAGED), DType::F32, 35), (fragments.as_deref(), DType::F16, 36)];
        let mut count = 0;
        for (kernel, dtype, n) in kernels {
            let (x, w, b) = (Host::integers([19, 150], 1), Host::integers([150, n], 2), Host::integers([1, n], 3));
            let expected = x.matmul(&w).map(|index, sum| (sum + b.values[index % n]).max(0.0));
            for plan in kernel.into_iter().flat_map(|kernel| with_every_merge(kernel, 5)) {
                let [x, w, b] = [&x, &w, &b].map(|it| it.upload_laid_out(false, dtype));
                let layer = || relu(ops::matmul_with(x.clone(), w.clone(), plan).unwrap() + b.clone());
                // The first call may bring a self-check.
                expected.assert_is(layer());
                assert_fused(&launches(layer).1, !plan.to_string().ends_with("whole"));
                count += 2;
            }
        }
        assert_on_tiles(count);
    });
}

#[test]
fn a_linear_layer_and_its_activation_are_one_kernel() {
    installed(FORCED, || {
        crate::support::pass_self_checks();
        let (w, b) = (Host::noise([24, 40], DType::F16, 1), Host::noise([40], DType::F32, 2));
        let (x, residual) = (Host::noise([6, 50, 24], DType::F16, 3), Host::noise([6, 50, 40], DType::F32, 4));
        let block = |device: &Device| {
            let layer = Linear {
                weight: Param::from_tensor(w.upload_as(DType::F32, device)),
                bias: Some(Param::from_tensor(b.upload_as(DType::F32, device))),
            };
            let [x, residual] = [&x, &residual].map(|it| it.upload_as(DType::F32, device));
            move || gelu(layer.forward(x)) + residual
        };
        let (y, kernels) = launches(block(&Device::default()));
        Host::read(block(&Device::flex())()).assert_near(y, 1e-5);
        assert_fused(&kernels, !burn_tile::report().rows()[0].plan.unwrap().to_string().ends_with("whole"));
        assert_on_tiles(1);
    });
}

#[test]
fn the_custom_op_fuses_with_a_cast_and_keeps_intermediates() {
    installed(FORCED, || {
        crate::support::pass_self_checks();
        let (x, w, mask) = (Host::integers([64, 30], 1), Host::integers([30, 20], 2), Host::integers([20, 64], 3));
        let (left, right, transposed) = (x.upload(), w.upload(), mask.upload().transpose());
        let ((product, scaled), kernels) = launches(|| {
            let product = ops::matmul(left, right);
            (product.clone(), (product * transposed).cast(DType::F16))
        });
        x.matmul(&w).assert_is(product);
        x.matmul(&w).map(|index, sum| sum * mask.transposed().values[index]).assert_is(scaled);
        assert_fused(&kernels, true);
        assert_on_tiles(1);
    });
}

#[test]
fn an_operand_may_also_be_the_residual_or_be_reshaped() {
    installed(FORCED, || {
        let (x, w) = (Host::integers([12, 12], 1), Host::integers([12, 12], 2));
        let expected = x.matmul(&w).map(|index, sum| sum + x.values[index]);
        let left = x.upload();
        expected.assert_is(left.clone().matmul(w.upload()) + left);

        // The view takes the operand's last handle, so it must not run before the product.
        let (left, right) = (x.upload(), w.upload());
        let product = left.clone().matmul(right);
        expected.assert_is(product + left.reshape([144]).reshape([12, 12]));
        assert_on_tiles(2);
    });
}

#[test]
fn an_empty_product_still_yields_the_rest_of_its_epilogue() {
    installed(FORCED, || {
        let (w, b) = (Host::integers([5, 12], 1), Host::integers([1, 12], 2));
        let (x, weights, bias) = (Tensor::<2>::empty([0, 5], &Device::default()), w.upload(), b.upload());
        let ((scale, y), _) = launches(|| {
            let product = x.matmul(weights);
            let scale = bias.clone() + 7.0;
            (scale.clone(), product * scale)
        });
        b.map(|_, it| it + 7.0).assert_is(scale);
        assert_eq!(y.into_data().shape().dims(), [0, 12]);
        assert_on_tiles(1);
    });
}

#[test]
fn a_packed_residual_is_right_under_a_plan_that_writes_single_cells() {
    installed(FORCED, || {
        let (x, w) = (Host::integers([4, 9], 1), Host::integers([9, 16], 2));
        let scheme = Device::default().settings().quantization.scheme;
        let packed = Host::integers([4, 16], 3).upload().quantize_dynamic(&scheme);
        let residual = Host::read(packed.clone().dequantize());
        let product = ops::matmul_with(x.upload(), w.upload(), plan("m1x1x4 n1x8x1 k1x1x1 v1 fma direct", "whole"));
        let actual = product.unwrap() + packed.dequantize();
        x.matmul(&w).map(|index, sum| sum + residual.values[index]).assert_near(actual, 1e-5);
        assert_on_tiles(1);
    });
}

#[test]
fn thousands_of_views_may_follow_a_product() {
    installed(FORCED, || {
        let x = Host::integers([4, 4], 1);
        let product = x.upload().matmul(x.upload());
        let views: Vec<Tensor<1>> = (0..4096).map(|_| x.upload().reshape([16])).collect();
        x.matmul(&x).assert_is(product);
        x.assert_is(views[4095].clone().reshape([4, 4]));
        assert_on_tiles(1);
    });
}
