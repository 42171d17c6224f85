//! Quantized weights, in the blocks of GGUF's Q8_0 and Q4_0.

use burn::prelude::*;
use burn::tensor::quantization::{QuantScheme, QuantValue, ScaleDtype};
use serde::{Deserialize, Serialize};

/// This many terms of a row share a scale.
pub const BLOCK: usize = 32;

/// How finely weights are quantized.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Bits {
    Q8,
    Q4,
}

impl Bits {
    /// The scheme in which Burn quantizes a matrix whose rows are outputs, as GGUF's are.
    pub fn scheme(self) -> QuantScheme {
        in_blocks(if self == Self::Q8 { QuantValue::Q8S } else { QuantValue::Q4S })
    }

    /// The scheme of a GGUF file's codes, which also use the one value that has no opposite.
    pub fn gguf_scheme(self) -> QuantScheme {
        in_blocks(if self == Self::Q8 { QuantValue::Q8F } else { QuantValue::Q4F })
    }

    /// A `[inputs, outputs]` weight, whose inputs are whole blocks.
    pub fn quantize(self, weight: Tensor<2>) -> Tensor<2> {
        weight.transpose().quantize_dynamic(&self.scheme()).transpose()
    }
}

fn in_blocks(value: QuantValue) -> QuantScheme {
    QuantScheme::default().with_value(value).per_block([BLOCK as u8], ScaleDtype::F16)
}

impl std::fmt::Display for Bits {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(if *self == Self::Q8 { "q8" } else { "q4" })
    }
}
