//! Attention as unmodified models write it.

use burn::nn::attention::{MhaInput, MultiHeadAttentionConfig};
use burn::prelude::*;
use burn::tensor::activation::softmax;
use burn::tensor::{DType, module};

use super::{CAUSAL, Options, assert_as_on_host, decomposed, noise, random_mask, repeated};
use crate::process::{FORCED, installed};
use crate::reference::Host;
use crate::support::{calls_on_tiles, launches};

fn operands(heads: usize, device: &Device) -> [Tensor<4>; 3] {
    [noise([2, 4, 5, 8], 1, device), noise([2, heads, 11, 8], 2, device), noise([2, heads, 11, 4], 3, device)]
}

fn scores([query, key, _]: &[Tensor<4>; 3]) -> Tensor<4> {
    query.clone().matmul(key.clone().transpose()) / 2.0
}

/// `function` is right, and runs this many attentions. Its second call takes what Burn has cached of the first.
#[track_caller]
fn assert_attends<const D: usize>(count: usize, function: impl Fn(&Device) -> Tensor<D>) {
    for _ in 0..2 {
        let before = calls_on_tiles("attention");
        assert_as_on_host(&function);
        assert_eq!(calls_on_tiles("attention"), before + count, "{}", burn_tile::report());
    }
}

#[test]
fn a_first_token_with_its_one_key_is_an_attention_too() {
    installed(FORCED, || {
        assert_attends(1, |device| {
            let operands = [1, 2, 3].map(|seed| noise([2, 4, 1, 8], seed, device));
            softmax(scores(&operands), 3).matmul(operands[2].clone())
        });
    });
}

#[test]
fn burns_operation_takes_every_option_and_fewer_key_heads() {
    installed(&[], || {
        let options = Options { scale: Some(0.7), softcap: Some(2.0), is_causal: true };
        let attend = |device: &Device, [query, key, value]: [Tensor<4>; 3]| {
            let (mask, bias) = (Some(random_mask([2, 1, 5, 11], device)), Some(noise([1, 4, 1, 11], 4, device)));
            match *device == Device::flex() {
                true => decomposed([query, key, value], mask, bias, options),
                false => module::attention(query, key, value, mask, bias, options),
            }
        };
        assert_attends(1, |device| attend(device, operands(2, device)));

        // Tile kernels take no such size, so Burn's run, on repeated heads.
        let wide = |device: &Device| operands(2, device).map(|it| it.repeat_dim(3, 33));
        Host::read(attend(&Device::flex(), wide(&Device::flex())))
            .assert_near(attend(&Device::default(), wide(&Device::default())), 1e-2);
        assert!(burn_tile::report().to_string().contains("1 to 256 features"));

        let [query, key, value] = operands(3, &Device::default());
        let error = module::attention(query, key, value, None, None, CAUSAL).try_into_data().unwrap_err().to_string();
        assert!(error.contains("do not divide") && error.contains("[2, 3, 11, 8]"), "{error}");
    });
}

#[test]
fn chains_are_one_attention() {
    installed(FORCED, || {
        assert_attends(1, |device| {
            let all = operands(4, device);
            let capped = (scores(&all) / 3.0).tanh() * 3.0;
            let biased = noise([1, 4, 5, 11], 4, device).expand([2, 4, 5, 11]) + capped;
            let future = Tensor::<2, Bool>::tril_mask([5, 11], 6, device);
            softmax(biased.mask_fill(future.unsqueeze(), f32::NEG_INFINITY), 3).matmul(all[2].clone() * 2.0)
        });
        // A row that is all masked is the mean of the values, or NaN, as its fill makes it on Burn.
        for fill in [-1e4, f32::NEG_INFINITY] {
            assert_attends(1, |device| {
                let (all, rows) = (operands(1, device), random_mask([2, 4, 5, 1], device));
                softmax(scores(&all).mask_fill(rows, fill), 3).matmul(all[2].clone())
            });
        }
        assert_attends(1, |device| {
            let [query, key, value] = operands(4, device).map(|it| it.flatten::<3>(0, 1));
            softmax(query.matmul(key.transpose()), 2).matmul(value)
        });
        let half = operands(4, &Device::default()).map(|it| it.cast(DType::F16));
        let output = softmax(scores(&half).cast(DType::F32), 3).cast(DType::F16).matmul(half[2].clone());
        let all = operands(4, &Device::flex());
        Host::read(softmax(scores(&all), 3).matmul(all[2].clone())).assert_near(output, 2e-3);
        assert_eq!((calls_on_tiles("attention"), calls_on_tiles("matmul")), (9, 0));
    });
}

#[test]
fn repeated_heads_are_read_in_place() {
    type Form = fn([Tensor<4>; 3]) -> Tensor<4>;
    let forms: [Form; 4] = [
        |[query, key, value]| module::attention(query, repeated(key, 2), repeated(value, 2), None, None, CAUSAL),
        |[query, key, value]| softmax(query.matmul(repeated(key, 2).transpose()), 3).matmul(repeated(value, 2)),
        |[query, key, value]| {
            let [key, value] = [key, value].map(|it| {
                let by_position = it.swap_dims(1, 2).unsqueeze_dim::<5>(3).repeat_dim(3, 2);
                by_position.flatten::<4>(2, 3).swap_dims(1, 2)
            });
            softmax(query.matmul(key.transpose()), 3).matmul(value)
        },
        |[query, key, value]| {
            let [key, value] = [key, value].map(|it| {
                let size = it.dims()[3];
                it.reshape([4, 1, 11, size]).expand([4, 2, 11, size]).reshape([8, 11, size])
            });
            softmax(query.flatten::<3>(0, 1).matmul(key.transpose()), 2).matmul(value).unsqueeze()
        },
    ];
    installed(FORCED, || {
        for form in forms {
            assert_attends(1, |device| form(operands(2, device)));
            let all = operands(2, &Device::default());
            let (_output, kernels) = launches(|| form(all));
            assert!(kernels.iter().all(|it| it.contains("attention")), "{kernels:?}");
        }
    });
}

#[test]
fn near_misses_are_left_as_they_are() {
    installed(FORCED, || {
        type Miss = fn([Tensor<4>; 3]) -> Tensor<4>;
        let misses: [Miss; 5] = [
            |all| softmax(scores(&all), 2).matmul(all[2].clone()),
            |all| (softmax(scores(&all), 3) * 2.0).matmul(all[2].clone()),
            |all| {
                let weights = softmax(scores(&all), 3);
                weights.clone().matmul(all[2].clone()) + weights.max_dim(3)
            },
            |all| {
                let scores = scores(&all);
                softmax(scores.clone(), 3).matmul(all[2].clone()) + scores.sum_dim(3)
            },
            |all| {
                let (scores, other) = (scores(&all), noise([2, 4, 5, 11], 9, &all[0].device()));
                let terms = (scores.clone() - scores.max_dim(3)).exp();
                (terms / other.exp().sum_dim(3)).matmul(all[2].clone())
            },
        ];
        misses.into_iter().for_each(|miss| assert_attends(0, |device| miss(operands(4, device))));
        // These two only look like near misses.
        let matches: [Miss; 2] = [
            |all| {
                softmax(scores(&all).mask_fill(random_mask([1, 1, 5, 11], &all[0].device()), -1.0) * 2.0, 3)
                    .matmul(all[2].clone())
            },
            |all| {
                let scores = scores(&all);
                softmax(scores.clone() + scores, 3).matmul(all[2].clone())
            },
        ];
        matches.into_iter().for_each(|it| assert_attends(1, |device| it(operands(4, device))));

        // The keys are overwritten while the chain is under way.
        assert_as_on_host(|device| {
            let [query, key, value] = operands(4, device);
            let key = key.transpose() + 0.0;
            let (scores, changed) = (query.matmul(key.clone()), key + 1.0);
            softmax(scores, 3).matmul(value) + changed.sum().unsqueeze() / 100.0
        });
        // One query for two sequences of keys is no attention that tile kernels take.
        assert_as_on_host(|device| {
            let [query, key, value] = operands(4, device);
            softmax(query.narrow(0, 0, 1).matmul(key.transpose()), 3).matmul(value)
        });
        assert!(burn_tile::report().to_string().contains("queries broadcast"));
    });
}

#[test]
fn burns_module_is_fused_only_once_its_weights_are_dropped() {
    installed(FORCED, || {
        let config = MultiHeadAttentionConfig::new(16, 2);
        let record = config.init(&Device::flex()).into_record();
        let forward = |device: &Device| {
            let input = MhaInput::self_attn(noise([3, 7, 16], 1, device));
            // The last sequence is all padding.
            let padding = Tensor::<1, Int>::arange(0..21, device).reshape([3, 7]).greater_scalar(11);
            config
                .init(device)
                .load_record(record.clone())
                .forward(input.mask_pad(padding).mask_attn(random_mask([3, 7, 7], device)))
        };
        assert_attends(1, |device| forward(device).context);
        assert_attends(0, |device| forward(device).weights);
        // The same operations up to a read, after which the weights are still there.
        assert_attends(0, |device| {
            let output = forward(device);
            drop(output.context.into_data());
            output.weights
        });
    });
}
