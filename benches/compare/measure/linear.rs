//! A linear layer whose weight is not in any cache.

use burn::prelude::*;
use burn::tensor::module;
use burn_tile::ops::{self, Activation};
use burn_tile_examples::quantization::Bits;
use serde::{Deserialize, Serialize};

use super::call::{Call, noise};

/// Copies of the weight take turns until they pass any last-level cache, as a model's layers would.
const ROTATION_BYTES: usize = 128 << 20;

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Layer {
    pub rows: usize,
    pub weight: [usize; 2],
    pub form: Form,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Form {
    Plain,
    Packed,
    /// With its blocks along its inputs, as GGUF has them, or else along its outputs, as `quantize_weights` leaves them.
    Quantized {
        bits: Bits,
        along_inputs: bool,
    },
}

impl Layer {
    pub fn prepare(self, fused: bool, device: &Device) -> Call {
        type Forward = Box<dyn Fn(Tensor<2>) -> Tensor<2>>;
        let (x, weight) = (noise([self.rows, self.weight[0]], 1, device), noise(self.weight, 2, device));
        let layer = |nth: usize| -> Forward {
            let weight = weight.clone() + nth as f32 / 1024.0;
            let weight = match self.form {
                Form::Quantized { bits, along_inputs: true } => bits.quantize(weight),
                Form::Quantized { bits, .. } => weight.quantize_dynamic(&bits.scheme()),
                Form::Plain | Form::Packed => weight,
            };
            match (fused, self.form == Form::Packed) {
                (false, _) => Box::new(move |x| module::linear(x, weight.clone(), None)),
                (true, false) => Box::new(move |x| ops::linear(x, weight.clone(), None)),
                (true, true) => {
                    let packed = ops::pack(weight);
                    Box::new(move |x| ops::packed_linear(x, &packed, None, Activation::Identity).unwrap())
                }
            }
        };
        let bits = if let Form::Quantized { bits, .. } = self.form { bits.scheme().size_bits_value() } else { 32 };
        let layers: Vec<Forward> =
            (0..(8 * ROTATION_BYTES).div_ceil(bits * self.weight[0] * self.weight[1])).map(layer).collect();
        let mut turns = (0..layers.len()).cycle();
        Box::new(move || vec![layers[turns.next().unwrap()](x.clone()).into()])
    }
}
