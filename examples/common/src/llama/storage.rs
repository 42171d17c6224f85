use burn::tensor::DType;
use clap::ValueEnum;
use clap::builder::PossibleValue;

use crate::quantization::Bits;

/// How a matrix of weights is stored.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Storage {
    F32,
    F16,
    Quantized(Bits),
}

impl Storage {
    /// The type of the activations beside such weights.
    pub fn activations(self) -> DType {
        if self == Self::F16 { DType::F16 } else { DType::F32 }
    }

    /// The size of one value, or of one code.
    pub fn bits(self) -> usize {
        match self {
            Self::F32 => 32,
            Self::F16 => 16,
            Self::Quantized(bits) => bits.scheme().size_bits_value(),
        }
    }

    pub fn is_quantized(self) -> bool {
        matches!(self, Self::Quantized(_))
    }
}

impl ValueEnum for Storage {
    fn value_variants<'a>() -> &'a [Self] {
        &[Self::F32, Self::F16, Self::Quantized(Bits::Q8), Self::Quantized(Bits::Q4)]
    }

    fn to_possible_value(&self) -> Option<PossibleValue> {
        Some(match self {
            Self::F32 => PossibleValue::new("f32"),
            Self::F16 => PossibleValue::new("f16"),
            Self::Quantized(bits) => bits.to_possible_value()?.help(format!("GGUF's {bits:?}_0")),
        })
    }
}
