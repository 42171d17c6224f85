use std::fmt;

use cubecl::ir::{ElemType, FloatKind};

/// A type that operands are stored in. Sums are f32 whichever it is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Element {
    F32,
    F16,
    Bf16,
}

impl Element {
    pub const ALL: [Self; 3] = [Self::F32, Self::F16, Self::Bf16];

    pub fn bytes(self) -> usize {
        match self {
            Self::F32 => 4,
            Self::F16 | Self::Bf16 => 2,
        }
    }

    pub fn stored(self) -> ElemType {
        ElemType::Float(match self {
            Self::F32 => FloatKind::F32,
            Self::F16 => FloatKind::F16,
            Self::Bf16 => FloatKind::BF16,
        })
    }

    /// The bytes of a buffer that holds `values`.
    pub fn encode(self, values: impl Iterator<Item = f32>) -> Vec<u8> {
        match self {
            Self::F32 => values.flat_map(f32::to_ne_bytes).collect(),
            Self::F16 => values.flat_map(|it| half::f16::from_f32(it).to_ne_bytes()).collect(),
            Self::Bf16 => values.flat_map(|it| half::bf16::from_f32(it).to_ne_bytes()).collect(),
        }
    }

    /// The type that matrix instructions take this one as.
    pub fn in_fragments(self) -> ElemType {
        match self {
            Self::F32 => ElemType::Float(FloatKind::TF32),
            half => half.stored(),
        }
    }
}

impl fmt::Display for Element {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::F32 => "f32",
            Self::F16 => "f16",
            Self::Bf16 => "bf16",
        })
    }
}
