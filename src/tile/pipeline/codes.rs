//! The values of codes and of narrow scales, from their bits. No device needs a type for them.

use cubecl::prelude::*;
use cubecl::quant::scheme::{QuantValue, ScaleDtype};

/// The `nth` code of a word. `ones` has as many low bits set as a code has.
#[cube]
pub fn code_value(word: u32, ones: u32, #[comptime] nth: usize, #[comptime] value: QuantValue) -> f32 {
    let bits = comptime![value.size_bits() as u32];
    let position = comptime![nth as u32 * bits];
    if comptime![matches!(value, QuantValue::E4M3 | QuantValue::E5M2 | QuantValue::E2M1)] {
        small_float(word >> position, comptime![SmallFloat::of(value)])
    } else if comptime![position < 16] {
        integer(word, ones, position, bits)
    } else {
        integer(word >> 16, ones, comptime![position - 16], bits)
    }
}

/// The same for a code that has further bits. `high` has those of the word's codes from bit `field` of each byte on.
#[cube]
pub fn wide_code_value(
    word: u32,
    high: u32,
    ones: u32,
    #[comptime] nth: usize,
    #[comptime] field: usize,
    #[comptime] high_bits: usize,
) -> f32 {
    let field = comptime![(field + nth % 2 * high_bits) as u32];
    let beside = (high << comptime![4u32.saturating_sub(field)]) >> comptime![field.saturating_sub(4)];
    let bytes = ((word >> comptime![nth as u32 % 2 * 4]) & 0x0F0F_0F0Fu32) | (beside & 0xF0F0_F0F0u32);
    integer(
        bytes >> comptime![nth as u32 / 4 * 16],
        ones,
        comptime![nth as u32 / 2 % 2 * 8],
        comptime![4 + high_bits as u32],
    )
}

/// A conversion is slow, so the field stays where it is, in the fraction of a float whose exponent makes its lowest bit
/// count 1. Flipping its sign bit adds half its range, and one exact subtraction takes all that off again.
#[cube]
fn integer(word: u32, ones: u32, #[comptime] position: u32, #[comptime] bits: u32) -> f32 {
    let zero = comptime![((1u32 << (23 - position)) + (1 << (bits - 1))) as f32];
    f32::reinterpret((word & (ones << position)) ^ comptime![zero.to_bits()]) - zero
}

/// From the lowest bits of `code`. Subnormals are worked out, since a device may flush f32's own.
#[cube]
fn small_float(code: u32, #[comptime] format: SmallFloat) -> f32 {
    let (exponent, fraction) = (comptime![format.exponent], comptime![format.fraction]);
    let (bias, all) = (comptime![(1u32 << (exponent - 1)) - 1], comptime![(1u32 << (exponent + fraction)) - 1]);
    let size = code & all;
    let subnormal = f32::cast_from(size) * comptime![0.5f32.powi((bias + fraction - 1) as i32)];
    let normal = (size << comptime![23 - fraction]) + comptime![(127 - bias) << 23];
    let mut bits = select(size >> fraction == 0, u32::reinterpret(subnormal), normal);
    if comptime![format.specials > 0] {
        let first_special = comptime![all + 1 - format.specials];
        bits |= select(size >= first_special, comptime![f32::INFINITY.to_bits()].runtime(), 0u32);
    }
    f32::reinterpret(bits | (code >> comptime![exponent + fraction] << 31))
}

/// The bits of each field.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct SmallFloat {
    exponent: u32,
    fraction: u32,
    /// This many of the greatest sizes are infinity or NaN.
    specials: u32,
}

impl SmallFloat {
    fn of(value: QuantValue) -> Self {
        match value {
            QuantValue::E5M2 => Self { exponent: 5, fraction: 2, specials: 4 },
            QuantValue::E4M3 => Self { exponent: 4, fraction: 3, specials: 1 },
            _ => Self { exponent: 2, fraction: 1, specials: 0 },
        }
    }
}

/// With `is_bits`, a scale of two bytes is an integer that holds them.
#[cube]
pub fn scale_value<E: Numeric>(stored: E, #[comptime] dtype: ScaleDtype, #[comptime] is_bits: bool) -> f32 {
    if comptime![dtype == ScaleDtype::UE4M3] {
        small_float(u32::cast_from(stored), comptime![SmallFloat::of(QuantValue::E4M3)])
    } else if comptime![dtype == ScaleDtype::UE8M0] {
        // The lowest code is half the smallest normal number, and the highest is NaN.
        let code = u32::cast_from(stored);
        f32::reinterpret(code << 23 | u32::cast_from(code == 0 || code == 255) << 22)
    } else if comptime![is_bits && dtype == ScaleDtype::F16] {
        small_float(u32::cast_from(stored), comptime![SmallFloat { exponent: 5, fraction: 10, specials: 1 << 10 }])
    } else if is_bits {
        f32::reinterpret(u32::cast_from(stored) << 16)
    } else {
        f32::cast_from(stored)
    }
}
