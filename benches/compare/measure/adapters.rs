//! Linear layers with low-rank adapters, forward and backward.

use burn::module::Lora;
use burn::nn::{Linear, LinearConfig};
use burn::prelude::*;
use burn_tile::ops;
use serde::{Deserialize, Serialize};

use super::call::{Call, noise};

const RANK: usize = 8;

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Stack {
    pub layers: usize,
    pub tokens: usize,
    pub width: usize,
    /// Whether each layer is `ops::lora_linear`, or Burn's own after `apply_lora`.
    pub is_op: bool,
}

impl Stack {
    pub fn prepare(self, device: &Device) -> Call {
        let init = |device: &Device| {
            let layer = |_| LinearConfig::new(self.width, self.width).init(device).apply_lora(Lora::new(RANK, 16.0));
            Vec::from_iter((0..self.layers).map(layer))
        };
        Device::flex().seed(0);
        let layers = init(device).load_record(init(&Device::flex()).into_record());
        let x = noise([self.tokens, self.width], 1, device).require_grad();
        let forward = move |x, layer: &Linear| match layer.weight.adapter().filter(|_| self.is_op) {
            Some(it) => {
                let bias = layer.bias.as_ref().map(|it| it.val());
                ops::lora_linear(x, layer.weight.base(), bias, [it.a.val(), it.b.val()], it.scale).unwrap()
            }
            None => layer.forward(x),
        };
        Box::new(move || {
            let gradients = layers.iter().fold(x.clone(), forward).square().sum().backward();
            let factors = layers.iter().filter_map(|it| it.weight.adapter()).flat_map(|it| [&it.a, &it.b]);
            factors.map(|it| it.grad(&gradients)).chain([x.grad(&gradients)]).map(|it| it.unwrap().into()).collect()
        })
    }
}
