use burn::prelude::*;
use burn::tensor::quantization::{QuantScheme, QuantValue, ScaleDtype};
use serde::{Deserialize, Serialize};

/// Terms that share a scale.
pub const BLOCK: usize = 32;

/// How finely weights are quantized.
#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Bits {
    Q8,
    Q4,
}

impl Bits {
    /// For a matrix whose rows are outputs, as GGUF's are.
    pub fn scheme(self) -> QuantScheme {
        let value = if self == Self::Q8 { QuantValue::Q8S } else { QuantValue::Q4S };
        QuantScheme::default().with_value(value).per_block([BLOCK as u8], ScaleDtype::F16)
    }

    /// A `[inputs, outputs]` weight, whose inputs are whole blocks.
    pub fn quantize(self, weight: Tensor<2>) -> Tensor<2> {
        weight.transpose().quantize_dynamic(&self.scheme()).transpose()
    }
}

impl std::fmt::Display for Bits {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(if *self == Self::Q8 { "q8" } else { "q4" })
    }
}
