//! Weights in stored tiles: exact both ways, and read in place whatever the tile.

use burn::module::Param;
use burn::nn::{Linear, LinearConfig};
use burn::prelude::*;
use burn::tensor::{DType, activation, module};
use burn_tile::Error;
use burn_tile::nn::PackedLinear;
use burn_tile::ops::{self, Activation};

use crate::process::{Cache, FORCED, as_child, installed, isolated};
use crate::reference::Host;
use crate::support::{calls_on_tiles, peak_bytes};
use crate::twin::{assert_agree, dtypes, flat, noise};

/// Smaller than any compute tile, larger, sharing no factor with one, and larger than the weight.
const TILES: [[usize; 2]; 7] = [[1, 1], [4, 4], [16, 32], [3, 5], [7, 8], [64, 2], [200, 200]];

#[test]
fn unpacking_gives_back_every_bit() {
    installed(FORCED, || {
        let special = [f64::NAN, f64::NEG_INFINITY, -0.0, 2f64.powi(-24)];
        for dtype in dtypes() {
            for (shape, transposed) in [([1, 1], false), ([64, 32], false), ([37, 29], true), ([0, 5], false)] {
                let host = Host::noise(shape, dtype, 1).map(|at, it| special.get(at).copied().unwrap_or(it));
                let weight = host.upload_laid_out(transposed, dtype);
                let bits = |tensor: Tensor<2>| (tensor.dims(), tensor.dtype(), tensor.into_data().as_bytes().to_vec());
                let tiled = TILES.map(|tile| ops::pack_with(weight.clone(), tile).unwrap());
                for packed in tiled.into_iter().chain([ops::pack(weight.clone())]) {
                    assert_eq!((packed.dims(), packed.dtype(), packed.tile().is_some()), (shape, dtype, shape[0] > 0));
                    assert_eq!(bits(packed.unpack()), bits(weight.clone()), "{packed:?}");
                }
            }
        }
    });
}

#[test]
fn a_product_reads_any_stored_tile() {
    installed(FORCED, || {
        let shapes = [[1, 96, 64], [13, 45, 131]];
        for [m, n, k] in shapes {
            let (x, w) = (Host::integers([m, k], 1), Host::integers([k, n], 2));
            for tile in TILES {
                let packed = ops::pack_with(w.upload(), tile).unwrap();
                x.matmul(&w).assert_is(ops::packed_linear(x.upload(), &packed, None, Activation::Identity).unwrap());
            }
        }
        assert_eq!(calls_on_tiles("packed-matmul"), shapes.len() * TILES.len());
    });
}

#[test]
fn the_input_and_the_bias_get_gradients() {
    isolated(FORCED, || {
        for dtype in dtypes() {
            let (weight, leaves) = (Host::noise([37, 70], dtype, 3), [noise(6 * 37, dtype, 1), noise(70, dtype, 2)]);
            let operands = |it: &[Tensor<1>]| {
                let weight = weight.upload_as(it[0].dtype(), &it[0].device());
                (it[0].clone().reshape([2, 3, 37]), weight, Some(it[1].clone()))
            };
            let ours = |it: &[Tensor<1>]| {
                let (x, weight, bias) = operands(it);
                flat(ops::packed_linear(x, &ops::pack(weight), bias, Activation::Silu).unwrap())
            };
            let stock = |it: &[Tensor<1>]| {
                let (x, weight, bias) = operands(it);
                flat(activation::silu(module::linear(x, weight, bias)))
            };
            assert_agree(&format!("{dtype:?}"), &leaves, dtype, &ours, &stock);
        }
        assert_eq!(calls_on_tiles("packed-matmul"), 2 * dtypes().len());
    });
}

#[test]
fn every_timed_plan_agrees_on_a_ragged_tile() {
    as_child(|_| {
        let (x, w) = (Host::integers([2, 1003], 1), Host::integers([1003, 14], 2));
        let packed = ops::pack_with(w.upload(), [6, 12]).unwrap();
        x.matmul(&w).assert_is(ops::packed_linear(x.upload(), &packed, None, Activation::Identity).unwrap());
        burn_tile::report().to_string()
    });
    let tuned = Cache::new().run("", &[("BURN_TILE_TUNE", "full")]);
    assert!(tuned.answer.contains("(tuned)") && !tuned.log.contains("dropping"), "{}\n{}", tuned.answer, tuned.log);
}

#[test]
fn a_module_stays_packed_and_follows_its_device() {
    isolated(FORCED, || {
        let (cpu, device) = (Device::flex(), Device::default());
        let (stock, x) = (LinearConfig::new(256, 256).init(&cpu), Host::integers([1, 256], 1));
        let expected = Host::read(activation::relu(stock.forward(x.upload_as(DType::F32, &cpu))));
        let on_cpu = PackedLinear::from(stock.clone()).with_activation(Activation::Relu);
        expected.assert_near(on_cpu.forward(x.upload_as(DType::F32, &cpu)), 1e-6);
        assert_eq!((on_cpu.weight().tile(), burn_tile::report().tile_launches()), (None, 0));

        let layer = on_cpu.to_device(&device);
        assert_eq!((layer.weight().device(), layer.num_params()), (device, stock.num_params()));
        let x = x.upload();
        let (output, bytes) = peak_bytes(|| layer.forward(x));
        expected.assert_near(output, 1e-2);
        assert!(bytes < 256 * 256, "{bytes} bytes, as if the weight were unpacked");
        assert_eq!(calls_on_tiles("packed-matmul"), 1);
        Host::read(stock.weight.val()).assert_is(layer.unpack().weight.val());
    });
}

#[test]
fn threads_share_a_packed_module_and_gradients_pass_through_it() {
    installed(FORCED, || {
        let (device, w) = (Device::default().autodiff(), Host::integers([24, 40], 1));
        let weight = Param::from_tensor(w.upload_as(DType::F32, &device));
        let layer = PackedLinear::from(Linear { weight, bias: None });
        let work = |seed| {
            let x = Host::integers([3, 24], seed);
            let leaf = x.upload_as(DType::F32, &device).require_grad();
            let output = layer.clone().forward(leaf.clone() + 0.0);
            let gradient = leaf.grad(&output.backward()).unwrap();
            x.matmul(&w).assert_is(output);
            Host::from_fn([3, 40], |_| 1.0).matmul(&w.transposed()).assert_is(gradient);
            x.matmul(&w).assert_is(layer.valid().forward(x.upload()));
        };
        std::thread::scope(|scope| (0..4).for_each(|seed| drop(scope.spawn(move || work(seed)))));
        assert_eq!(calls_on_tiles("packed-matmul"), 4 * 3);
    });
}

#[test]
fn a_wrong_shape_is_an_error_with_the_numbers() {
    isolated(FORCED, || {
        let ones = |shape| Tensor::<2>::ones(shape, &Device::default());
        let packed = ops::pack_with(ones([30, 5]), [16, 8]).unwrap();
        // 32 is the padded length, which is not the weight's.
        let error = ops::packed_linear(ones([2, 32]), &packed, None, Activation::Identity).unwrap_err().to_string();
        assert!(error.contains("input is [2, 32]") && error.contains("the packed weight is [30, 5]"), "{error}");
        let bias = Some(Tensor::ones([8], &Device::default()));
        let error = ops::packed_linear(ones([2, 30]), &packed, bias, Activation::Identity).unwrap_err().to_string();
        assert!(error.contains("[30, 5]") && error.contains("bias is [8]"), "{error}");
        assert!(ops::pack_with(ones([3, 3]), [0, 4]).unwrap_err().to_string().contains("[0, 4] is empty"));
        for tile in [[1 << 20, 1 << 20], [usize::MAX, 2]] {
            assert!(matches!(ops::pack_with(ones([3, 3]), tile), Err(Error::TooLarge { .. })));
        }
    });
}
