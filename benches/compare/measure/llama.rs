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

/// Each layer's keys and values so far.
pub struct Cache(Vec<[Tensor<3>; 2]>);

impl Cache {
    pub fn of_length(length: usize, device: &Device) -> Self {
        Self((0..LAYERS).map(|_| [(); 2].map(|()| numbers([KEY_HEADS, length, HEAD], device))).collect())
    }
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
        self.forward(prompt, |new| new)
    }

    pub fn decode(&self, token: i32, Cache(layers): &mut Cache) -> Tensor<2, Int> {
        let mut earlier = std::mem::take(layers).into_iter();
        self.forward(&[token], |[key, value]| {
            let [keys, values] = earlier.next().expect("each layer has a cache");
            let all = [Tensor::cat(vec![keys, key], 1), Tensor::cat(vec![values, value], 1)];
            layers.push(all.clone());
            all
        })
    }

    /// For each layer in turn, `remember` gives all keys and values from the new ones.
    fn forward(&self, tokens: &[i32], mut remember: impl FnMut([Tensor<3>; 2]) -> [Tensor<3>; 2]) -> Tensor<2, Int> {
        let (device, length) = (self.embedding.device(), tokens.len());
        let angles = numbers([1, length, HEAD], &device);
        let future = (length > 1).then(|| Tensor::<3, Bool>::tril_mask([1, length, length], 0, &device));
        let (cos, sin) = (angles.clone().cos(), angles.sin());
        let rotate = |x: Tensor<3>| {
            let halves = vec![-x.clone().narrow(2, HEAD / 2, HEAD / 2), x.clone().narrow(2, 0, HEAD / 2)];
            x * cos.clone() + Tensor::cat(halves, 2) * sin.clone()
        };
        let repeat = |x: Tensor<3>| {
            let keys = x.dims()[1];
            x.unsqueeze_dim::<4>(1).expand([KEY_HEADS, HEADS / KEY_HEADS, keys, HEAD]).reshape([HEADS, keys, HEAD])
        };

        let mut x = self.embedding.clone().select(0, Tensor::from_data(tokens, &device));
        for [query, key, value, output, gate, up, down] in self.layers.iter().cloned() {
            let normed = self.norm.forward(x.clone());
            let [q, k, v] = [query, key, value]
                .map(|it| normed.clone().matmul(it).reshape([length as i32, -1, HEAD as i32]).swap_dims(0, 1));
            let (q, [k, v]) = (rotate(q), remember([rotate(k), v]));
            let mut scores = q.matmul(repeat(k).transpose()) / (HEAD as f32).sqrt();
            if let Some(future) = future.clone() {
                scores = scores.mask_fill(future.expand([HEADS, length, length]), f32::NEG_INFINITY);
            }
            let weights = softmax(scores, 2);
            x = x + weights.matmul(repeat(v)).swap_dims(0, 1).reshape([length, WIDTH]).matmul(output);
            let normed = self.norm.forward(x.clone());
            x = x + (silu(normed.clone().matmul(gate)) * normed.matmul(up)).matmul(down);
        }
        self.norm.forward(x.narrow(0, length - 1, 1)).matmul(self.embedding.clone().transpose()).argmax(1)
    }
}
