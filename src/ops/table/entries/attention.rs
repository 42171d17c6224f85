//! Attention, and the rotary embedding before it.

use burn::module::Param;
use burn::nn::attention::{MultiHeadAttentionConfig, generate_autoregressive_mask};
use burn::prelude::*;
use burn::tensor::activation::softmax;
use burn::tensor::module;
use burn::tensor::ops::AttentionModuleOptions;

use super::like;
use crate::nn::{MhaInput, MultiHeadAttention};
use crate::ops::Pairing::{Halves, Neighbours};
use crate::ops::{self, KvCache};
#[cfg(test)]
use crate::ops::{Attend, rotary::Rotary};

entries! { it, [b, m, k, n], x;
    "attention" on "attention" {
        small Custom "bmk" => {
            let [query, key, value] = [[b, 2, m, 4], [b, 1, k, 4], [b, 1, k, n]].map(|shape| it.learnt(shape));
            let mask = it.fixed([1, 2, k, m]).greater_scalar(0.5).transpose();
            ops::attention(query, key, value, Some(mask), Some(it.learnt([b, 1, m, k])), causal())
        };
        small DropIn "" => {
            let [query, key, value] = [[b, 2, m, 4], [b, 2, k, 4], [b, 2, k, n]].map(|shape| it.fixed(shape));
            module::attention(query, key, value, None, None, Default::default())
        };
        large "an attention on Burn's operations" => {
            let [query, key, value] = [(); 3].map(|()| it.fixed([2, 2, 19, 16]));
            let mask = generate_autoregressive_mask(2, 19, &it.device).unsqueeze_dim(1);
            softmax((query.matmul(key.transpose()) / 4.0).mask_fill(mask, -1e4), 3).matmul(value)
        };
        large "an attention with a bias and padding" => {
            let [query, key, value] = [[2, 4, 21, 16], [2, 2, 70, 16], [2, 2, 70, 16]].map(|shape| it.learnt(shape));
            let mask = it.padding([70, 11], 70).unsqueeze_dims(&[1, 2]);
            ops::try_attention(query, key, value, Some(mask), Some(it.learnt([1, 4, 21, 70])), Default::default())?
        };
        large "an attention with two masks and dropout" => {
            // So small a rate drops nothing.
            let config = MultiHeadAttentionConfig::new(16, 2).with_dropout(1e-12);
            let mut layer = MultiHeadAttention::new(&config, &it.device);
            for linear in [&mut layer.query, &mut layer.key, &mut layer.value, &mut layer.output] {
                (linear.weight, linear.bias) = (Param::from_tensor(it.fixed([16, 16]) / 2.0), None);
            }
            let input = MhaInput::self_attn(it.learnt([2, 20, 16])).mask_pad(it.padding([20, 7], 20));
            layer.forward(input.mask_attn(generate_autoregressive_mask(2, 20, &it.device)))
        };
        large "an attention over a long cache" => {
            let mut cache = KvCache::new(3000);
            cache.append_ragged(it.fixed([2, 1, 2500, 16]), it.fixed([2, 1, 2500, 16]), &[2500, 900])?;
            cache.append(it.fixed([2, 1, 1, 16]), it.fixed([2, 1, 1, 16]))?;
            cache.attend(it.fixed([2, 2, 1, 16]), causal())?
        };
        // A row's terms are both the bias and the values of its one query.
        rows Row => {
            let ([rows, terms], values) = (x.dims(), x.clone().unsqueeze_dims::<4>(&[1, 3]));
            let (query, bias) = (like(&x, [rows, 1, 1, 1]) * 0.0, (x.clone() / 64.0).unsqueeze_dims(&[1, 2]));
            let keys = like(&x, [rows, 1, terms, 1]);
            ops::attention(query, keys, values, None, Some(bias), Default::default()).flatten(1, 3)
        }, (softmax(x.clone() / 64.0, 1) * x).sum_dim(1);
        bare "attention" ["f16 4096x64x4096 NN", "f16 4096x128x4096 NN"] =>
            it.train(Attend::default(), [m, k, k].map(|length| it.empty(&[4, 8, length, n])));
        bare "attention-prompt" ["f16 4096x128x4096 NN"] =>
            it.infer(Attend { options: causal(), ..Attend::default() }, [m, k, k].map(|of| it.empty(&[4, 8, of, n])));
        bare "attention-causal" [] =>
            it.train(Attend { options: causal(), ..Attend::default() }, [m, k, k].map(|of| it.empty(&[4, 8, of, n])));
        bare "attention-decoding" ["f16 1x128x32768 NN"] =>
            it.infer(Attend::default(), [[1, 32, m, n], [1, 8, k, n], [1, 8, k, n]].map(|shape| it.empty(&shape)));
    }
    "sliding_attention" on "attention" {
        small Custom "bmk" large "an attention in a sliding window" at [2, 70, 90, 8] => {
            let [query, key, value] = [[b, 2, m, 4], [b, 1, k, 4], [b, 1, k, n]].map(|shape| it.learnt(shape));
            ops::sliding_attention(query, key, value, k / 4 + 1, causal())?
        };
        large "a sliding window over a long cache" => {
            let mut cache = KvCache::new(3000).with_window(700);
            cache.append_ragged(it.fixed([2, 1, 2500, 16]), it.fixed([2, 1, 2500, 16]), &[2500, 500])?;
            cache.append(it.fixed([2, 1, 1, 16]), it.fixed([2, 1, 1, 16]))?;
            cache.attend(it.fixed([2, 2, 1, 16]), causal())?
        };
        bare "attention-sliding" ["f16 4096x64x4096 NN"] => {
            let op = Attend { options: causal(), window: Some(k / 4), ..Attend::default() };
            it.infer(op, [m, k, k].map(|of| it.empty(&[4, 8, of, n])))
        };
    }
    "varlen_sliding_attention" on "attention" {
        small Custom "" large "a sliding window over packed sequences" at [2, 60, 8, 1] => {
            let tokens = it.learnt([m, b, k]);
            ops::varlen_sliding_attention(tokens.clone(), tokens.clone(), tokens, &[0, m / 3, m], m / 4 + 1, causal())?
        };
    }
    "varlen_attention" on "attention" {
        small Custom "" => {
            let tokens = it.learnt([m, b, k]);
            ops::varlen_attention(tokens.clone(), tokens.clone(), tokens, &[0, 1, m], Default::default())?
        };
        large "an attention over packed sequences" => {
            let [query, key, value] = [(); 3].map(|()| it.learnt([45, 2, 8]));
            ops::varlen_attention(query, key, value, &[0, 30, 31, 45], causal())?
        };
        large "an attention over many packed sequences" => {
            let [query, key, value] = [(); 3].map(|()| it.learnt([140, 8, 4]));
            ops::varlen_attention(query, key, value, &Vec::from_iter((0..=140).step_by(4)), Default::default())?
        };
    }
    "rotary" on "rotary" {
        small Custom "bm" => ops::rotary(it.learnt([b, m, 8]), it.fixed([1, m, 4]), it.fixed([b, 1, 4]), Neighbours)?;
        large "a rotary embedding" => ops::rotary(it.learnt([9, 16]), it.fixed([9, 8]), it.fixed([9, 8]), Halves)?;
        rows Row => {
            let table = || like(&x, [1, x.dims()[1]]);
            ops::rotary(x.clone().repeat_dim(1, 2), table(), table() * 0.5, Halves).unwrap()
        }, Tensor::cat([-0.5, 0.5].map(|sin| (x.clone() + x.clone() * sin) * like(&x, [1, x.dims()[1]])).into(), 1);
        bare "rotary" ["f16 4096x1x128 NN"] =>
            it.train(Rotary { pairing: Halves }, [k, k / 2, k / 2].map(|columns| it.empty(&[m, columns])));
    }
}

fn causal() -> AttentionModuleOptions {
    AttentionModuleOptions { is_causal: true, ..Default::default() }
}
