use burn::tensor::DType;
use burn_tile::ops::BlockFormat;
use clap::ValueEnum;
use clap::builder::PossibleValue;

use crate::quantization::Bits;

/// How a matrix of weights is stored.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Storage {
    F32,
    F16,
    Bf16,
    /// GGUF's Q8_0 or Q4_0, which Burn's own tensors can hold.
    Quantized(Bits),
    /// Any other of its formats.
    Blocks(BlockFormat),
}

impl Storage {
    pub fn of_floats(dtype: DType) -> Option<Self> {
        [Self::F32, Self::F16, Self::Bf16].into_iter().find(|it| it.activations() == dtype)
    }

    /// The type of the activations beside such weights.
    pub fn activations(self) -> DType {
        match self {
            Self::F16 => DType::F16,
            Self::Bf16 => DType::BF16,
            _ => DType::F32,
        }
    }

    /// There is none for floats.
    pub fn format(self) -> Option<BlockFormat> {
        match self {
            Self::Quantized(Bits::Q8) => Some(BlockFormat::Q8_0),
            Self::Quantized(Bits::Q4) => Some(BlockFormat::Q4_0),
            Self::Blocks(format) => Some(format),
            Self::F32 | Self::F16 | Self::Bf16 => None,
        }
    }

    /// Of this many values, which are whole blocks.
    pub fn bytes(self, values: usize) -> usize {
        self.format().map_or(values * self.activations().size(), |it| values / it.values() * it.bytes())
    }

    pub fn is_quantized(self) -> bool {
        self.format().is_some()
    }
}

impl ValueEnum for Storage {
    fn value_variants<'a>() -> &'a [Self] {
        &[Self::F32, Self::F16, Self::Bf16, Self::Quantized(Bits::Q8), Self::Quantized(Bits::Q4)]
    }

    fn to_possible_value(&self) -> Option<PossibleValue> {
        Some(match self {
            Self::Quantized(bits) => bits.to_possible_value()?.help(format!("GGUF's {bits:?}_0")),
            Self::Blocks(_) => return None,
            float => PossibleValue::new(float.activations().name()),
        })
    }
}
