//! Grouped products, and the mixture of experts on them.

use burn::prelude::*;
use burn::tensor::DType;
use burn::tensor::activation::{silu, softmax};
use burn::tensor::quantization::{QuantScheme, QuantValue, ScaleDtype};
use burn_tile::nn::{MixtureOfExperts, MixtureOfExpertsConfig};
use burn_tile::ops::{self, Activation};

use crate::process::{Cache, FORCED, TUNED, as_child, installed};
use crate::reference::Host;
use crate::support::{calls_on_tiles, launches, plans_of};
use crate::training::{CONFIG, STEPS, assert_same_curve, losses};
use crate::twin::{assert_agree, assert_close, flat, noise};

const NAN: f32 = f32::NAN;

/// Each group's rows times its matrix, one product at a time.
fn looped(x: Tensor<2>, weights: Tensor<3>, sizes: &[usize]) -> Tensor<2> {
    let mut start = 0;
    let mut own = |(group, size): (usize, &usize)| {
        start += size;
        x.clone().narrow(0, start - size, *size).matmul(weights.clone().narrow(0, group, 1).squeeze_dim(0))
    };
    Tensor::cat(sizes.iter().enumerate().filter(|it| *it.1 > 0).map(&mut own).collect(), 0)
}

fn on_device(sizes: &[usize], device: &Device) -> Tensor<1, Int> {
    Tensor::from_data(&sizes.iter().map(|it| *it as i32).collect::<Vec<_>>()[..], device)
}

fn assert_grouped_right(sizes: &[usize], [k, n]: [usize; 2], dtype: DType) {
    let (rows, groups) = (sizes.iter().sum::<usize>(), sizes.len());
    let operands = |it: &[Tensor<1>]| (it[0].clone().reshape([rows, k]), it[1].clone().reshape([groups, k, n]));
    let ours =
        |it: &[Tensor<1>]| flat(ops::grouped_matmul(operands(it).0, operands(it).1, on_device(sizes, &it[0].device())));
    let stock = |it: &[Tensor<1>]| flat(looped(operands(it).0, operands(it).1, sizes));
    assert_agree(
        &format!("{sizes:?}"),
        &[noise(rows * k, dtype, 1), noise(groups * k * n, dtype, 2)],
        dtype,
        &ours,
        &stock,
    );
}

#[test]
fn uneven_groups_match_a_loop_and_a_long_one_is_split() {
    installed(FORCED, || {
        assert_grouped_right(&[0, 150, 1, 0, 37, 0], [24, 40], DType::F16);
        assert_grouped_right(&[3, 20_000, 0, 6], [5, 7], DType::F32);
        assert_eq!(["grouped-matmul", "grouped-weight-gradient"].map(calls_on_tiles), [4, 2]);
        assert!(plans_of("grouped-weight-gradient").iter().any(|it| !it.contains("whole")), "{}", burn_tile::report());
    });
}

#[test]
fn every_timed_plan_agrees() {
    as_child(|_| {
        burn_tile::install().unwrap();
        assert_grouped_right(&[9, 0, 70], [8, 8], DType::F32);
        burn_tile::report().to_string()
    });
    let tuned = Cache::new().run("", TUNED);
    assert!(
        tuned.answer.matches("(tuned)").count() == 3 && !tuned.log.contains("dropping"),
        "{}{}",
        tuned.answer,
        tuned.log
    );
}

/// The result and both gradients, for rows of one feature, in memory that has held NaN.
fn of_scalars(sizes: &[i64], [x, weights, upstream]: [&[f32]; 3], device: &Device) -> [Vec<f64>; 3] {
    drop([(); 8].map(|()| Tensor::<1>::full([4], NAN, device)).map(Tensor::into_data));
    let [x, weights] = [x, weights].map(|it| Tensor::<1>::from_data(it, device).require_grad());
    let sizes = Tensor::from_data(sizes, (device, DType::I64));
    let y = flat(ops::grouped_matmul(x.clone().reshape([-1, 1]), weights.clone().reshape([-1, 1, 1]), sizes));
    let all = (y.clone() * Tensor::from_data(upstream, device)).backward();
    [y, x.grad(&all).unwrap(), weights.grad(&all).unwrap()].map(|it| Host::read(it).values)
}

#[test]
fn empty_groups_rows_after_the_last_and_sizes_out_of_range() {
    installed(FORCED, || {
        for device in [Device::default(), Device::default(), Device::flex()].map(Device::autodiff) {
            let three: [&[f32]; 3] = [&[1.0, 2.0, 4.0], &[10.0, 20.0, 30.0], &[1.0; 3]];
            assert_eq!(
                of_scalars(&[2, 0, 1], three, &device),
                [[10.0, 20.0, 120.0], [10.0, 10.0, 30.0], [3.0, 0.0, 4.0]]
            );
            assert_eq!(of_scalars(&[0, 0, 0], three, &device), [[0.0; 3]; 3]);
            for sizes in [[-5, 1, 1 << 40], [i64::MIN, 1, i32::MAX.into()], [0, 1, 3]] {
                assert_eq!(
                    of_scalars(&sizes, three, &device),
                    [[20.0, 60.0, 120.0], [20.0, 30.0, 30.0], [0.0, 1.0, 6.0]]
                );
            }
            let results = of_scalars(&[1, 1], [&[1.0, 2.0, NAN, NAN], &[10.0, 20.0], &[1.0, 1.0, NAN, NAN]], &device);
            assert_eq!(results, [&[10.0, 40.0, 0.0, 0.0][..], &[10.0, 20.0, 0.0, 0.0], &[1.0, 2.0]]);
        }
        assert_eq!(calls_on_tiles("grouped-weight-gradient"), 12);
    });
}

#[test]
fn more_experts_than_a_cube_has_units_take_no_more_launches() {
    installed(FORCED, || {
        let device = Device::default();
        let counts = [4, 513].map(|experts| {
            let choices = (Tensor::<1, Int>::arange(0..1500, &device) % experts as i64).reshape([1500, 1]);
            let (ones, numbers) =
                (Tensor::ones([experts, 1, 1], &device), Host::from_fn([experts, 1, 1], |at| at as f64).upload());
            let x = Tensor::ones([1500, 1], &device);
            let mix = || {
                ops::gated_experts(
                    x.clone(),
                    choices.clone(),
                    x.clone(),
                    [ones.clone(), ones.clone(), numbers.clone()],
                    Activation::Relu,
                )
                .unwrap()
            };
            Host::from_fn([1500, 1], |token| (token % experts) as f64).assert_is(mix());
            launches(mix).1.len()
        });
        assert!(counts[0] == counts[1] && calls_on_tiles("grouped-matmul") == 12, "{counts:?}");
    });
}

/// Every expert on every token, weighed by the shares of the choices that name it.
fn dense_mixture(
    x: Tensor<2>,
    choices: Tensor<2, Int>,
    shares: Tensor<2>,
    [gate, up, down]: [Tensor<3>; 3],
) -> Tensor<2> {
    let experts = Tensor::<1, Int>::arange(0..gate.dims()[0] as i64, &x.device()).reshape([-1, 1, 1]);
    let weights = (choices.unsqueeze().equal(experts).float().cast(x.dtype()) * shares.unsqueeze()).sum_dim(2);
    let x = x.unsqueeze::<3>();
    ((silu(x.clone().matmul(gate)) * x.matmul(up)).matmul(down) * weights).sum_dim(0).squeeze_dim(0)
}

#[test]
fn a_mixture_has_the_gradients_of_every_expert_on_every_token() {
    installed(FORCED, || {
        for (dtype, [tokens, top, width, inner]) in [(DType::F32, [37, 3, 6, 10]), (DType::F16, [20, 1, 8, 16])] {
            let lengths = [tokens * width, tokens * top, 5 * width * inner, 5 * width * inner, 5 * width * inner];
            let leaves: Vec<_> = lengths.into_iter().zip(1..).map(|(len, seed)| noise(len, dtype, seed)).collect();
            let mix = |it: &[Tensor<1>], is_ours: bool| {
                // Expert 3 gets no token, and -1 and 5 are no experts.
                let choices = (0..tokens * top).map(|nth| [0, 4, 0, 1, -1, 2, 0, 5][nth * nth / 3 % 8]).collect();
                let choices = Tensor::from_data(TensorData::new::<i32, _>(choices, [tokens, top]), &it[0].device());
                let weights = [(2, width), (3, width), (4, inner)]
                    .map(|(nth, inputs)| it[nth].clone().reshape([5, inputs as i32, -1]));
                let [x, shares] = [0, 1].map(|nth| it[nth].clone().reshape([tokens as i32, -1]));
                flat(match is_ours {
                    true => ops::gated_experts(x, choices, shares, weights, Activation::Silu).unwrap(),
                    false => dense_mixture(x, choices, shares, weights),
                })
            };
            assert_agree("a mixture", &leaves, dtype, &|it| mix(it, true), &|it| mix(it, false));
        }
        assert_eq!(["grouped-matmul", "grouped-weight-gradient"].map(calls_on_tiles), [12, 6]);
    });
}

#[test]
fn quantized_experts_are_read_from_their_codes() {
    installed(FORCED, || {
        for (value, sizes) in [(QuantValue::Q8S, [5, 0, 70]), (QuantValue::Q4S, [1, 1, 0])] {
            let scheme = QuantScheme::default().with_value(value).per_block([32], ScaleDtype::F16);
            let codes = Host::noise([3, 64, 32], DType::F32, 1).upload().quantize_dynamic(&scheme);
            let (x, host) = (Host::noise([sizes.iter().sum(), 64], DType::F16, 2), Device::flex());
            let values = Host::read(codes.clone().dequantize()).upload_as(DType::F64, &host);
            let expected = looped(x.upload_as(DType::F64, &host), values, &sizes);
            let actual = ops::grouped_matmul(x.upload(), codes, on_device(&sizes, &Device::default()));
            assert_close("quantized", &[Host::read(actual).flat()], &[Host::read(expected).flat()], DType::F32);
        }
        assert!(
            calls_on_tiles("grouped-matmul") == 2 && burn_tile::report().to_string().contains("Q4S"),
            "{}",
            burn_tile::report()
        );
    });
}

#[test]
fn the_module_weighs_its_best_experts_by_their_softmax() {
    installed(FORCED, || {
        let (device, config) = (Device::default(), MixtureOfExpertsConfig::new(8, 12, 4));
        let (layer, x) = (MixtureOfExperts::new(&config, &device).unwrap(), Host::noise([2, 5, 8], DType::F32, 1));
        let (output, balance) = layer.forward_with_balance(x.upload());

        let layer = layer.to_device(&Device::flex());
        let x = x.upload_as(DType::F32, &Device::flex()).reshape([10, 8]);
        let logits = x.clone().matmul(layer.router.weight.val());
        let (best, choices) = logits.clone().topk_with_indices(2, 1);
        let expected =
            dense_mixture(x, choices.clone(), softmax(best, 1), [layer.gate.val(), layer.up.val(), layer.down.val()]);
        let load: Tensor<3> = choices.one_hot::<3>(4).float().mean_dims(&[0, 1]);
        let expected = [flat(expected), (flat(load) * flat(softmax(logits, 1).mean_dim(0))).sum() * 4.0];
        assert_close("the module", &[flat(output), balance].map(Host::read), &expected.map(Host::read), DType::F32);
        assert_eq!(calls_on_tiles("grouped-matmul"), 3);
        assert!(MixtureOfExperts::new(&config.with_top_k(5), &device).unwrap_err().to_string().contains("top_k is 5"));
    });
}

#[test]
fn a_gpt_with_experts_trains_as_on_the_host() {
    installed(FORCED, || {
        let model = |device: &Device| CONFIG.init_with_experts(4, device).unwrap();
        Device::flex().seed(0);
        let weights = model(&Device::flex()).into_record();
        let [actual, expected] = [Device::default(), Device::flex()]
            .map(Device::autodiff)
            .map(|it| losses(model(&it).load_record(weights.clone()), &it));
        assert_same_curve(&actual, &expected);
        assert!(actual[STEPS - 1] < actual[0] - 1.0 && calls_on_tiles("grouped-weight-gradient") == 3 * STEPS);
    });
}
