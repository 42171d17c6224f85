//! Quantized weights through both doors. The reference is the host's dequantizing of the same codes, and then f64.

use burn::module::{Lora, QLora, Quantizer};
use burn::nn::{LayerNormConfig, LinearConfig};
use burn::prelude::*;
use burn::tensor::activation::relu;
use burn::tensor::quantization::{Calibration, QuantScheme, QuantStore, QuantValue, ScaleDtype};
use burn::tensor::{DType, module};
use burn_tile::ops::{self, Activation};
use burn_tile::{Reason, nn};

use crate::process::{FORCED, TUNED, installed, isolated};
use crate::reference::Host;
use crate::support::{calls_on_tiles, launches, multiplies_fp8, multiplies_in_tf32, peak_bytes, plans_of};

const NAME: &str = "quantized-matmul";

fn scheme(value: QuantValue, block: &[u8]) -> QuantScheme {
    let scheme = QuantScheme::default().with_value(value);
    if block.is_empty() { scheme } else { scheme.per_block(block, ScaleDtype::F16) }
}

/// Codes as Burn stores them, and what the host makes of them.
struct Weight<const D: usize> {
    data: TensorData,
    values: Host<D>,
}

impl<const D: usize> Weight<D> {
    /// Symmetric integer `codes` in row-major order, and a scale for each block.
    fn of_codes(shape: [usize; D], scheme: QuantScheme, codes: &[i8], scales: &[f32]) -> Self {
        let block: Vec<u8> = scheme.block_size().map_or(vec![0; D], |it| it.to_dim_vec(D));
        let scale_of = |at: usize| {
            let (mut rest, mut index, mut weight) = (at, 0, 1);
            for (extent, block) in shape.into_iter().zip(&block).rev().filter(|it| *it.1 > 0) {
                (index, weight) = (
                    index + rest % extent / usize::from(*block) * weight,
                    weight * extent.div_ceil(usize::from(*block)),
                );
                rest /= extent;
            }
            f64::from(scales[index])
        };
        let bits = scheme.size_bits_value();
        let byte =
            |codes: &[i8]| codes.iter().rfold(0u32, |byte, code| byte << bits | *code as u32 & ((1 << bits) - 1)) as u8;
        let mut bytes: Vec<u8> = codes.chunks(8 / bits).map(byte).collect();
        bytes.extend(scales.iter().flat_map(|it| match scheme.scale_dtype() {
            ScaleDtype::F16 => half::f16::from_f32(*it).to_le_bytes().to_vec(),
            _ => it.to_le_bytes().to_vec(),
        }));
        let data = TensorData::from_bytes_vec(bytes, shape, DType::QFloat(scheme));
        Self { data, values: Host::from_fn(shape, |at| f64::from(codes[at]) * scale_of(at)) }
    }

    /// Its scales are powers of two, so that its products with small integers are exact.
    fn random(shape: [usize; D], scheme: QuantScheme) -> Self {
        let (mut random, (least, most)) = (fastrand::Rng::with_seed(5), scheme.value.range());
        let codes: Vec<i8> = (0..shape.iter().product()).map(|_: usize| random.i8(least as i8..=most as i8)).collect();
        let blocks = scheme.block_size().map_or(1, |it| it.num_blocks(&shape).iter().product());
        Self::of_codes(shape, scheme, &codes, &(0..blocks).map(|_| 0.5f32.powi(random.i32(0..4))).collect::<Vec<_>>())
    }

    fn on(&self, device: &Device) -> Tensor<D> {
        Tensor::from_data(self.data.clone(), (device, self.data.dtype()))
    }

    fn upload(&self) -> Tensor<D> {
        self.on(&Device::default())
    }
}

#[test]
fn a_linear_op_on_another_backend_takes_the_codes_as_they_are() {
    let (weight, x) = (Weight::random([96, 64], scheme(QuantValue::Q8F, &[32])), Host::integers([5, 96], 1));
    let host = Device::flex();
    x.matmul(&weight.values).assert_is(ops::linear(x.upload_as(DType::F32, &host), weight.on(&host), None));
}

#[test]
fn each_scheme_is_read_as_it_is_stored_and_transposed() {
    installed(&[], || {
        let schemes = [
            scheme(QuantValue::Q4F, &[32]),
            scheme(QuantValue::Q4S, &[16, 1]),
            scheme(QuantValue::Q8S, &[]),
            scheme(QuantValue::Q8F, &[8, 16]).with_store(QuantStore::Native),
            scheme(QuantValue::Q2F, &[16]),
        ];
        for scheme in schemes {
            let (weight, [x, y]) = (Weight::random([48, 96], scheme), [48, 96].map(|k| Host::integers([3, k], 1)));
            x.matmul(&weight.values).assert_is(x.upload().matmul(weight.upload()));
            y.matmul(&weight.values.transposed()).assert_is(y.upload().matmul(weight.upload().transpose()));
        }
        assert_eq!(calls_on_tiles(NAME), 2 * schemes.len());
        assert!(
            burn_tile::report().to_string().contains("3x96x48 NN Q4F in blocks of 1x32"),
            "{}",
            burn_tile::report()
        );

        // Burn makes the codes here, so its own dequantizing gives the reference.
        let two_levels = scheme(QuantValue::Q4S, &[]).per_block([16], ScaleDtype::UE4M3).per_tensor(ScaleDtype::F32);
        let others = [
            two_levels,
            scheme(QuantValue::E2M1, &[32]),
            scheme(QuantValue::Q8S, &[32, 1]).with_store(QuantStore::PackedU32(1)),
        ];
        for scheme in others {
            let (weight, x) = (Host::noise([64, 32], DType::F32, 1).upload(), Host::integers([2, 64], 2));
            let codes = match scheme.store {
                QuantStore::PackedU32(1) => {
                    weight.transpose().quantize_dynamic(&self::scheme(scheme.value, &[32])).transpose()
                }
                _ => weight.quantize_dynamic(&scheme),
            };
            let codes = Tensor::<2>::from_data(codes.into_data(), &Device::default());
            x.matmul(&Host::read(codes.clone().dequantize()))
                .assert_near(x.upload().matmul(codes), if multiplies_in_tf32() { 0.1 } else { 1e-4 });
        }
        assert_eq!(calls_on_tiles(NAME), 2 * schemes.len() + others.len());
    });
}

#[test]
#[cfg(feature = "cuda")]
fn an_h100s_picks_take_half_precision_rows() {
    installed(crate::process::ON_CUDA, || {
        let weight = Weight::random([128, 256], scheme(QuantValue::Q4F, &[32]));
        for rows in [1, 16, 130] {
            let x = Host::integers([rows, 256], 1);
            let product = x.upload_as(DType::F16, &Device::default()).matmul(weight.upload().transpose());
            x.matmul(&weight.values.transposed()).rounded(DType::F16).assert_is(product);
        }
        assert!(
            ["fma direct", "mma"].iter().all(|kind| plans_of(NAME).iter().any(|it| it.contains(kind))),
            "{}",
            burn_tile::report()
        );
    });
}

/// Each case has a closed form in small integers, which both FP8 types hold. Gives how many FP8 instructions can take.
fn multiply_fp8_by_fp8() -> usize {
    use QuantValue::{E4M3, E5M2};
    let codes = |shape: [usize; 3], value: QuantValue, block: &[u8], seed: u64| {
        let sizes: [i8; 4] = if value == E4M3 { [0, 0x38, 0x40, 0x44] } else { [0, 0x3c, 0x40, 0x42] };
        let (scheme, mut random) = (scheme(value, block), fastrand::Rng::with_seed(seed));
        let scheme = if block.is_empty() { scheme } else { scheme.per_block(block, ScaleDtype::F32) };
        let integers = Vec::from_iter((0..shape.iter().product()).map(|_: usize| random.i8(-3..=3)));
        let blocks = scheme.block_size().map_or(1, |it| it.num_blocks(&shape).iter().product());
        let scales = Vec::from_iter((0..blocks).map(|_| 0.5f32.powi(random.i32(0..3))));
        let bytes = Vec::from_iter(integers.iter().map(|it| sizes[it.unsigned_abs() as usize] | (it & i8::MIN)));
        let values = Weight::of_codes(shape, scheme, &integers, &scales).values;
        Weight { values, ..Weight::of_codes(shape, scheme, &bytes, &scales) }
    };
    let check = |x: Weight<3>, weight: Weight<3>, is_transposed: bool| {
        let (values, stored) = match is_transposed {
            true => (weight.values.transposed(), weight.upload().transpose()),
            false => (weight.values.clone(), weight.upload()),
        };
        x.values.matmul(&values).map(|_, it| it.max(0.0)).assert_is(relu(x.upload().matmul(stored)));
    };
    check(codes([2, 35, 256], E4M3, &[128], 1), codes([1, 40, 256], E4M3, &[8, 128], 2), true);
    check(codes([1, 70, 132], E5M2, &[], 3), codes([1, 132, 24], E4M3, &[], 4), false);
    check(codes([2, 64, 64], E4M3, &[2, 32], 5), codes([2, 64, 8], E5M2, &[32, 4], 6), false);
    // Near misses: blocks that one instruction would cross, too few rows to repay a copy, and integer codes.
    check(codes([1, 70, 64], E4M3, &[16], 7), codes([1, 8, 64], E4M3, &[16], 8), true);
    check(codes([1, 3, 64], E4M3, &[], 9), codes([1, 64, 8], E4M3, &[], 10), false);
    check(codes([1, 70, 64], E4M3, &[], 11), Weight::random([1, 8, 64], scheme(QuantValue::Q8F, &[])), true);
    assert_eq!(calls_on_tiles("fp8-matmul") + calls_on_tiles(NAME), 6, "{}", burn_tile::report());
    calls_on_tiles("fp8-matmul")
}

#[test]
fn two_fp8_operands_have_one_meaning_on_any_device() {
    installed(FORCED, || assert_eq!(multiply_fp8_by_fp8(), if multiplies_fp8() { 3 } else { 0 }));
}

#[test]
fn no_weight_is_written_out_in_floats() {
    installed(FORCED, || {
        crate::support::pass_self_checks();
        let (weight, x, bias) = (
            Weight::random([512, 512], scheme(QuantValue::Q4F, &[32])),
            Host::integers([1, 2, 512], 1),
            Host::integers([512], 2),
        );
        let values = Host { shape: [1, 512, 512], values: weight.values.values.clone() };
        type Form = fn(Tensor<3>, Tensor<2>) -> Tensor<3>;
        let forms: [(Form, Host<3>); 3] = [
            (|x, codes| module::linear(x, codes, None), values.clone()),
            (|x, codes| x.matmul(codes.dequantize().unsqueeze()), values.clone()),
            (|x, codes| x.matmul(codes.dequantize().transpose().unsqueeze()), values.transposed()),
        ];
        for (form, values) in forms {
            let (input, codes, shift) = (x.upload(), weight.upload(), bias.upload());
            let ((output, bytes), kernels) =
                launches(|| peak_bytes(|| relu(form(input, codes.clone()) + shift.unsqueeze())));
            x.matmul(&values).map(|at, it| (it + bias.values[at % 512]).max(0.0)).assert_is(output);
            let is_ours =
                |it: &&str| ["tile_quantized_product", "add_parts", "fill_words"].iter().any(|name| it.contains(name));
            assert!(bytes < 512 * 512 && kernels.iter().all(is_ours), "{bytes} bytes, {kernels:?}");
        }
        // Values that are used again have to be written.
        let kept = weight.upload().dequantize();
        x.matmul(&values).assert_is(x.upload().matmul(kept.clone().unsqueeze()));
        weight.values.assert_is(kept);
        assert_eq!([NAME, "matmul"].map(calls_on_tiles), [3, 1]);
    });
}

#[test]
fn hard_cases_have_their_closed_forms() {
    installed(FORCED, || {
        let device = Device::default();
        let uniform = |shape: [usize; 2], value| Host::from_fn(shape, |_| value);
        // Blocks of 16 with the scales 1 to 5.
        let steps = Weight::of_codes([1, 80], scheme(QuantValue::Q4F, &[16]), &[1; 80], &[1.0, 2.0, 3.0, 4.0, 5.0]);
        uniform([1, 1], 240.0).assert_is(Tensor::ones([1, 80], &device).matmul(steps.upload().transpose()));
        // The same on the left, and on both sides.
        uniform([1, 1], 240.0).assert_is(steps.upload().matmul(Tensor::ones([80, 1], &device)));
        uniform([1, 1], 880.0).assert_is(steps.upload().matmul(steps.upload().transpose()));

        for (columns, is_transposed) in [(32, false), (96, false), (32, true), (96, true)] {
            let shape = if is_transposed { [columns, 1024] } else { [1024, columns] };
            let halves = Weight::of_codes(
                shape,
                scheme(QuantValue::Q4F, &[32]),
                &vec![2; 1024 * columns],
                &vec![0.25; 32 * columns],
            )
            .upload();
            let product =
                Tensor::ones([1, 1024], &device).matmul(if is_transposed { halves.transpose() } else { halves });
            uniform([1, columns], 512.0).assert_is(product);
        }

        let with_zeros =
            Host::from_fn([1, 64], |at| (at / 32) as f64).upload().quantize_dynamic(&scheme(QuantValue::Q8S, &[32]));
        uniform([1, 1], 32.0).assert_near(with_zeros.matmul(Tensor::ones([64, 1], &device)), 0.05);

        let by_batch = Weight::of_codes(
            [2, 1, 64, 8],
            scheme(QuantValue::Q8F, &[8]),
            &[1; 1024],
            &[[0.25; 64], [0.5; 64]].concat(),
        );
        for rows in [1, 2, 64] {
            let product = Tensor::ones([2, 3, rows, 64], &device).matmul(by_batch.upload());
            Host::from_fn([2, 3, rows, 8], |at| if at < 24 * rows { 16.0 } else { 32.0 }).assert_is(product);
        }
        assert_eq!(calls_on_tiles(NAME), 11);

        for (from, to) in [([1, 32], [2, 16]), ([3, 64], [4, 48])] {
            let cut = Weight::random(from, scheme(QuantValue::Q8S, &[32])).upload().reshape(to);
            let error = cut.matmul(Tensor::ones([to[1], 1], &device)).try_into_data().unwrap_err().to_string();
            assert!(error.contains("cuts across quantized blocks of 32"), "{error}");
        }
        // Burn refuses to regroup codes whose rows are pitched, as they are on CUDA.
        if !burn_tile::ops::table::device_has("dense rows of codes", crate::support::client().name() != "cuda") {
            return;
        }
        let whole = Weight::random([3, 64], scheme(QuantValue::Q8S, &[32]));
        let (regrouped, x) = (Host { shape: [6, 32], values: whole.values.values.clone() }, Host::integers([2, 6], 1));
        x.matmul(&regrouped).assert_is(x.upload().matmul(whole.upload().reshape([6, 32])));
    });
}

#[test]
fn custom_ops_give_the_gradients_of_the_input_and_the_bias() {
    isolated(FORCED, || {
        let (device, weight) = (Device::default().autodiff(), Weight::random([32, 64], scheme(QuantValue::Q4F, &[32])));
        let (x, bias, upstream) = (Host::integers([5, 32], 1), Host::integers([64], 2), Host::integers([5, 64], 3));
        type Layer = fn(Tensor<2>, Tensor<2>, Tensor<1>) -> Tensor<2>;
        let layers: [Layer; 4] = [
            |x, codes, bias| ops::linear(x, codes, Some(bias)),
            |x, codes, bias| ops::packed_linear(x, &ops::pack(codes), Some(bias), Activation::Identity).unwrap(),
            |x, codes, bias| ops::matmul(x, codes) + bias.unsqueeze(),
            |x, codes, bias| ops::matmul_accumulate(bias.unsqueeze::<2>().expand([5, 64]), x, codes).unwrap(),
        ];
        for layer in layers {
            let (input, shift) = (x.upload().autodiff().require_grad(), bias.upload().autodiff().require_grad());
            let output = layer(input.clone(), weight.on(&device), shift.clone());
            let gradients = (output.clone() * upstream.upload().autodiff()).backward();
            x.matmul(&weight.values).map(|at, it| it + bias.values[at % 64]).assert_is(output);
            upstream.matmul(&weight.values.transposed()).assert_is(input.grad(&gradients).unwrap());
            Host::from_fn([1, 5], |_| 1.0).matmul(&upstream).flat().assert_is(shift.grad(&gradients).unwrap());
        }
        assert_eq!(calls_on_tiles(NAME), 2 * layers.len());
        assert!(ops::matmul_plans(&x.upload(), &weight.upload()).unwrap_err().to_string().contains("quantized"));

        // Blocks that span the batch are none that tile kernels read.
        let (spanning, x) =
            (Weight::random([2, 8, 8], scheme(QuantValue::Q8F, &[2, 1, 8])), Host::integers([2, 3, 8], 1));
        x.matmul(&spanning.values).assert_is(ops::matmul(x.upload(), spanning.upload()));
        assert!(burn_tile::report().rows().iter().any(|row| matches!(row.reason, Some(Reason::OtherScheme(_)))));
    });
}

#[derive(Module, Debug)]
struct Block<L, N> {
    layer: L,
    norm: N,
}

#[test]
fn a_model_runs_on_it_after_quantize_weights() {
    installed(&[], || {
        let (config, norm, device) = (LinearConfig::new(64, 32), LayerNormConfig::new(32), Device::default());
        let quantizer = || Quantizer::new(Calibration::MinMax, scheme(QuantValue::Q8S, &[32]));
        let stock = Block { layer: config.init(&device), norm: norm.init(&device) };
        let fused = Block { layer: nn::Linear::new(&config, &device), norm: nn::LayerNorm::new(&norm, &device) };
        let fused = fused.load_record(stock.clone().into_record()).quantize_weights(&mut quantizer());
        let (x, stock) = (Host::noise([2, 3, 64], DType::F32, 1).upload(), stock.quantize_weights(&mut quantizer()));
        let on_host = |it: Tensor<3>| Host::read(it.dequantize()).upload_as(DType::F64, &Device::flex());
        let [weight, bias] = [
            stock.layer.weight.val().dequantize().unsqueeze(),
            stock.layer.bias.clone().unwrap().val().dequantize().unsqueeze(),
        ]
        .map(on_host);
        let hidden = on_host(x.clone()).matmul(weight) + bias;
        let centred = hidden.clone() - hidden.mean_dim(2);
        let expected = Host::read(
            centred.clone() / (centred.square().mean_dim(2) + 1e-5).sqrt()
                * on_host(stock.norm.gamma.val().dequantize().unsqueeze()),
        );
        let tolerance = if multiplies_in_tf32() { 1e-2 } else { 1e-4 };
        expected.assert_near(stock.norm.forward(stock.layer.forward(x.clone())), tolerance);
        expected.assert_near(fused.norm.forward(fused.layer.forward(x)), tolerance);
        assert_eq!(calls_on_tiles(NAME), 2);
    });
}

#[test]
fn lora_is_burns_without_a_tensor_of_the_weights_size() {
    installed(FORCED, || {
        let (config, device) = (LinearConfig::new(256, 512), Device::default().autodiff());
        for is_quantized in [false, true] {
            fn adapted<M: Module>(module: M, is_quantized: bool) -> M {
                let quantizer = Quantizer::new(Calibration::MinMax, scheme(QuantValue::Q4S, &[32]));
                if is_quantized {
                    module.apply_qlora(QLora::new(Lora::new(4, 8.0), quantizer))
                } else {
                    module.apply_lora(Lora::new(4, 8.0))
                }
            }
            // A step moves `b` off zero, which would hide `a`'s gradient.
            let (stock, x) = (
                adapted(config.init(&device), is_quantized),
                Host::noise([2, 3, 256], DType::F32, 1).upload().autodiff().require_grad(),
            );
            let gradients =
                burn::optim::GradientsParams::from_grads(stock.forward(x.clone()).square().mean().backward(), &stock);
            let stock = burn::optim::SgdConfig::new().init().step(1.0, stock, gradients);
            let fused =
                adapted(nn::Linear::new(&config, &device), is_quantized).load_record(stock.clone().into_record());

            let results = |forward: &dyn Fn() -> Tensor<3>, adapter: &burn::module::LoraAdapter| {
                let ((output, all), bytes) = peak_bytes(|| {
                    let output = forward();
                    (output.clone(), output.square().sum().backward())
                });
                let adapter = [&adapter.a, &adapter.b].map(|it| Host::read(it.grad(&all).unwrap()).flat());
                (
                    adapter
                        .into_iter()
                        .chain([output, x.grad(&all).unwrap()].map(|it| Host::read(it).flat()))
                        .collect::<Vec<_>>(),
                    bytes,
                )
            };
            // The first call also uploads the parameters.
            fused.forward(x.clone()).into_data();
            let (ours, bytes) = results(&|| fused.forward(x.clone()), fused.weight.adapter().unwrap());
            let (theirs, _) = results(&|| stock.forward(x.clone()), stock.weight.adapter().unwrap());
            crate::twin::assert_close("LoRA", &ours, &theirs, DType::F32);
            assert!(bytes < 256 * 512 && theirs[0].values.iter().any(|it| *it != 0.0), "{bytes} bytes");
        }
        assert_eq!(calls_on_tiles(NAME), 3);
        let zeros = |shape| Tensor::<2>::zeros(shape, &Device::default());
        let error =
            ops::lora_linear(zeros([1, 8]), zeros([8, 3]), None, [zeros([8, 2]), zeros([2, 4])], 1.0).unwrap_err();
        assert!(error.to_string().contains("b is [2, 4]"), "{error}");
    });
}

#[test]
fn the_call_that_is_tuned_is_right() {
    installed(TUNED, || {
        let (weight, x) = (Weight::random([16, 64], scheme(QuantValue::Q8F, &[32])), Host::integers([1, 64], 1));
        x.matmul(&weight.values.transposed()).assert_is(x.upload().matmul(weight.upload().transpose()));
        assert_eq!(burn_tile::report().rows()[0].source, Some(burn_tile::Source::Tuned));
    });
}

#[test]
fn batch_invariant_gives_a_row_the_same_bits_in_any_batch() {
    installed(&[("BURN_TILE_DETERMINISM", "batch-invariant")], || {
        let x = Host::noise([300, 256], DType::F32, 1).upload();
        for block in [&[32][..], &[32, 1]] {
            let codes = Weight::random([256, 256], scheme(QuantValue::Q4F, block)).upload();
            for codes in [codes.clone(), codes.transpose()] {
                let row_7 = |batch: std::ops::Range<usize>| {
                    Host::read(x.clone().slice_dim(0, batch.clone()).matmul(codes.clone()).narrow(
                        0,
                        7 - batch.start,
                        1,
                    ))
                    .values
                };
                assert!(row_7(7..8) == row_7(0..300), "{}", burn_tile::report());
            }
        }
        assert_eq!(calls_on_tiles(NAME), 8);
    });
}

#[test]
fn a_flip_keeps_each_value() {
    installed(&[], || {
        for scheme in [scheme(QuantValue::Q8F, &[]), scheme(QuantValue::Q4F, &[16]), scheme(QuantValue::Q8S, &[2, 8])] {
            let weight = Weight::random([6, 32], scheme);
            for axes in [&[0][..], &[1], &[0, 1]] {
                let flip = |it: Tensor<2>| axes.iter().fold(it, |it, &axis| it.flip([axis]));
                let (values, flipped) = (weight.values.upload_as(DType::F32, &Device::flex()), flip(weight.upload()));
                assert_eq!(flipped.dtype(), DType::QFloat(scheme));
                Host::read(flip(values.clone())).assert_near(flipped.dequantize(), 1e-6);
                Host::read(flip(values.transpose())).assert_near(flip(weight.upload().transpose()).dequantize(), 1e-6);
            }
        }
    });
}
