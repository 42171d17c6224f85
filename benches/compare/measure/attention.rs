//! Attention through each door, beside what a user of stock Burn would write.

use std::fmt;

use burn::prelude::*;
use burn::tensor::activation::softmax;
use burn::tensor::module;
use burn::tensor::ops::AttentionModuleOptions;
use burn_tile::ops;
use serde::{Deserialize, Serialize};

use super::call::{Call, noise};

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Door {
    /// `module::attention`.
    Module,
    /// A product, a mask, a softmax and a product.
    Chain,
    /// Forward and backward, where the fused side calls `ops::attention`.
    Training,
}

/// It is causal. Stock Burn needs the key heads repeated, so the drop-in is given that too.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Problem {
    pub door: Door,
    /// Of the queries, and of the keys.
    pub heads: [usize; 2],
    pub lengths: [usize; 2],
    pub size: usize,
}

impl Problem {
    pub fn decoding(is_gpu: bool) -> Vec<Self> {
        let (heads, size) = if is_gpu { ([32, 8], 128) } else { ([8, 2], 64) };
        let lengths = [[1, 1024], [1, 8192], [1, 32_768], [4, 4096], [8, 1024], [8, 16_384]];
        let doors = [Door::Module, Door::Chain].into_iter().cycle();
        lengths.into_iter().zip(doors).map(|(lengths, door)| Self { door, heads, lengths, size }).collect()
    }

    pub fn prompts(is_gpu: bool) -> Vec<Self> {
        let heads = if is_gpu { [16; 2] } else { [1; 2] };
        let rows =
            [(Door::Module, 512, 64), (Door::Chain, 1024, 64), (Door::Module, 2048, 128), (Door::Module, 4096, 64)];
        rows.map(|(door, length, size)| Self { door, heads, lengths: [length; 2], size }).into()
    }

    /// The last is ten times as long as the first.
    pub fn training(is_gpu: bool) -> Vec<Self> {
        let (heads, usual) = if is_gpu { ([8; 2], 1024) } else { ([2; 2], 256) };
        let rows = [(usual, 64), (2 * usual, 128), (4 * usual, 32), (10 * usual, 64)];
        rows.map(|(length, size)| Self { door: Door::Training, heads, lengths: [length; 2], size }).into()
    }

    pub fn prepare(self, fused: bool, device: &Device) -> Call {
        let Self { door, heads: [heads, key_heads], lengths: [queries, keys], size } = self;
        let device = &if door == Door::Training { device.clone().autodiff() } else { device.clone() };
        let shapes = [[1, heads, queries, size], [1, key_heads, keys, size], [1, key_heads, keys, size]];
        let leaves =
            [0, 1, 2].map(|nth| noise(shapes[nth], nth as u64, device).set_require_grad(door == Door::Training));
        let (upstream, causal) =
            (noise(shapes[0], 3, device), AttentionModuleOptions { is_causal: true, ..Default::default() });
        let future = (door == Door::Chain)
            .then(|| Tensor::<2, Bool>::tril_mask([queries, keys], (keys - queries) as i64, device));
        let repeated = move |it: Tensor<4>| match heads / key_heads {
            1 => it,
            group => it.unsqueeze_dim::<5>(2).expand([1, key_heads, group, keys, size]).reshape([1, heads, keys, size]),
        };
        Box::new(move || {
            let [query, key, value] = leaves.clone();
            let output = if fused {
                ops::attention(query, key, value, None, None, causal)
            } else if let Some(future) = future.clone() {
                let (key, value) = (repeated(key), repeated(value));
                let scores = query.matmul(key.transpose()) / (size as f32).sqrt();
                softmax(scores.mask_fill(future.unsqueeze(), f32::NEG_INFINITY), 3).matmul(value)
            } else {
                module::attention(query, repeated(key), repeated(value), None, None, causal)
            };
            let gradients = (door == Door::Training).then(|| (output.clone() * upstream.clone()).backward());
            let gradients = gradients.iter().flat_map(|all| leaves.iter().map(|leaf| leaf.grad(all).unwrap().into()));
            gradients.chain([output.into()]).collect()
        })
    }

    /// Those of the keys and values, which bound decoding.
    pub fn bytes(self) -> Option<usize> {
        (self.lengths[0] <= 8).then_some(2 * 4 * self.heads[1] * self.lengths[1] * self.size)
    }
}

impl fmt::Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { door, heads: [heads, key_heads], lengths: [queries, keys], size } = self;
        write!(f, "{door:?} {queries}x{keys}, {heads}/{key_heads} heads of {size}")
    }
}
