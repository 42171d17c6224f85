//! Four layers in the shape of SmolLM2-135M's, as people write them in plain Burn.

use burn::nn::{RmsNorm, RmsNormConfig};
use burn::prelude::*;
use burn::tensor::activation::{silu, softmax};

const WIDTH: usize = 576;
const HEAD: usize = 64;
const HEADS: usize = 9;
const KEY_HEADS: usize = 3;
const INNER: usize = 1536;
const VOCABULARY: usize = 8192;
const LAYERS: usize = 4;

pub struct Llama {
    embedding: Tensor<2>,
    norm: RmsNorm,
    /// Each layer's query, key, value, output, gate, up and down weights.
    layers: Vec<[Tensor<2>; 7]>,
}

/// Made on the host, so that no kernel compiles for them.
pub fn numbers<const D: usize>(shape: [usize; D], device: &Device) -> Tensor<D> {
    let mut random = fastrand::Rng::with_seed(1);
    let values: Vec<f32> = (0..shape.iter().product()).map(|_: usize| 0.1 * (random.f32() - 0.5)).collect();
    Tensor::from_data(TensorData::new(values, shape), device)
}

impl Llama {
    pub fn new(device: &Device) -> Self {
        let keys = KEY_HEADS * HEAD;
        let shapes = [
            [WIDTH, WIDTH],
            [WIDTH, keys],
            [WIDTH, keys],
            [WIDTH, WIDTH],
            [WIDTH, INNER],
            [WIDTH, INNER],
            [INNER, WIDTH],
        ];
        Self {
            embedding: numbers([VOCABULARY, WIDTH], device),
            norm: RmsNormConfig::new(WIDTH).init(&Device::flex()).to_device(device),
            layers: (0..LAYERS).map(|_| shapes.map(|shape| numbers(shape, device))).collect(),
        }
    }

    pub fn next_token(&self, prompt: &[i32]) -> Tensor<2, Int> {
        let (device, length) = (self.embedding.device(), prompt.len());
        let (angles, hidden) =
            (numbers([1, length, HEAD], &device), Tensor::<3, Bool>::tril_mask([1, length, length], 0, &device));
        let (cos, sin) = (angles.clone().cos(), angles.sin());
        let rotate = |x: Tensor<3>| {
            let halves = vec![-x.clone().narrow(2, HEAD / 2, HEAD / 2), x.clone().narrow(2, 0, HEAD / 2)];
            x * cos.clone() + Tensor::cat(halves, 2) * sin.clone()
        };
        let repeat = |x: Tensor<3>| {
            x.unsqueeze_dim::<4>(1).expand([KEY_HEADS, HEADS / KEY_HEADS, length, HEAD]).reshape([HEADS, length, HEAD])
        };

        let mut x = self.embedding.clone().select(0, Tensor::from_data(prompt, &device));
        for [query, key, value, output, gate, up, down] in self.layers.iter().cloned() {
            let normed = self.norm.forward(x.clone());
            let [q, k, v] = [query, key, value]
                .map(|it| normed.clone().matmul(it).reshape([length as i32, -1, HEAD as i32]).swap_dims(0, 1));
            let scores = rotate(q).matmul(repeat(rotate(k)).transpose()) / (HEAD as f32).sqrt();
            let weights =
                softmax(scores.mask_fill(hidden.clone().expand([HEADS, length, length]), f32::NEG_INFINITY), 2);
            x = x + weights.matmul(repeat(v)).swap_dims(0, 1).reshape([length, WIDTH]).matmul(output);
            let normed = self.norm.forward(x.clone());
            x = x + (silu(normed.clone().matmul(gate)) * normed.matmul(up)).matmul(down);
        }
        self.norm.forward(x.narrow(0, length - 1, 1)).matmul(self.embedding.clone().transpose()).argmax(1)
    }
}
