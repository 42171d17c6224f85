//! PTX's types.

use crate::number::Format;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Type {
    Predicate,
    /// An unsigned integer or untyped bits, of this width. No instruction acts differently on the two.
    Unsigned(u32),
    Signed(u32),
    Float(Format),
    /// Two values in one register, such as `f16x2`.
    FloatPair(Format),
    ShortPair {
        is_signed: bool,
    },
}

impl Type {
    pub const U32: Self = Self::Unsigned(32);
    pub const U64: Self = Self::Unsigned(64);
    pub const F32: Self = Self::Float(Format::F32);

    pub fn named(name: &str) -> Option<Self> {
        Some(match name {
            "pred" => Self::Predicate,
            "b8" | "u8" => Self::Unsigned(8),
            "b16" | "u16" => Self::Unsigned(16),
            "b32" | "u32" => Self::Unsigned(32),
            "b64" | "u64" => Self::Unsigned(64),
            "b128" => Self::Unsigned(128),
            "s8" => Self::Signed(8),
            "s16" => Self::Signed(16),
            "s32" => Self::Signed(32),
            "s64" => Self::Signed(64),
            "u16x2" => Self::ShortPair { is_signed: false },
            "s16x2" => Self::ShortPair { is_signed: true },
            _ => match name.strip_suffix("x2") {
                Some(single) => Self::FloatPair(format_named(single)?),
                None => Self::Float(format_named(name)?),
            },
        })
    }

    pub fn bits(self) -> u32 {
        match self {
            Self::Predicate => 1,
            Self::Unsigned(bits) | Self::Signed(bits) => bits,
            Self::Float(format) => format.bits,
            Self::FloatPair(format) => 2 * format.bits,
            Self::ShortPair { .. } => 32,
        }
    }

    pub fn bytes(self) -> usize {
        self.bits().div_ceil(8) as usize
    }

    pub fn is_signed(self) -> bool {
        matches!(self, Self::Signed(_))
    }

    /// The format of a floating-point type, and how many values it packs.
    pub fn floats(self) -> Option<(Format, u32)> {
        match self {
            Self::Float(format) => Some((format, 1)),
            Self::FloatPair(format) => Some((format, 2)),
            _ => None,
        }
    }

    /// Drops the bits beyond the type's, and fills them with its sign or with zeros.
    #[inline]
    pub fn extend(self, value: u64) -> u64 {
        let spare = 64u32.saturating_sub(self.bits());
        if self.is_signed() { ((value << spare) as i64 >> spare) as u64 } else { value << spare >> spare }
    }

    /// The value of an integer of this type.
    #[inline]
    pub fn integer(self, value: u64) -> i128 {
        if self.is_signed() { (self.extend(value) as i64).into() } else { self.extend(value).into() }
    }

    /// The nearest value that an integer of this type can hold.
    pub fn saturate(self, value: i128) -> u64 {
        let above = 1i128 << (self.bits() - u32::from(self.is_signed()));
        value.clamp(if self.is_signed() { -above } else { 0 }, above - 1) as u64
    }
}

fn format_named(name: &str) -> Option<Format> {
    Some(match name {
        "f64" => Format::F64,
        "f32" => Format::F32,
        "tf32" => Format::TF32,
        "f16" => Format::F16,
        "bf16" => Format::BF16,
        "e5m2" => Format::E5M2,
        "e4m3" => Format::E4M3,
        "e3m2" => Format::E3M2,
        "e2m3" => Format::E2M3,
        "e2m1" => Format::E2M1,
        _ => return None,
    })
}
