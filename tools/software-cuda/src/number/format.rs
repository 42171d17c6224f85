//! Every binary floating-point format of PTX, as one encoder and one decoder.

use super::{Exact, Rounding};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Format {
    /// The bits that a value takes in a register or in memory.
    pub bits: u32,
    exponent: u32,
    mantissa: u32,
    top: Top,
}

/// What the codes with the greatest magnitudes stand for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Top {
    InfinityAndNans,
    OneNan,
    Numbers,
}

fn power_of_two(exponent: i32) -> f64 {
    f64::from_bits(((exponent + 1023) as u64) << 52)
}

impl Format {
    pub const F64: Self = Self { bits: 64, exponent: 11, mantissa: 52, top: Top::InfinityAndNans };
    pub const F32: Self = Self { bits: 32, exponent: 8, mantissa: 23, top: Top::InfinityAndNans };
    pub const TF32: Self = Self { bits: 32, exponent: 8, mantissa: 10, top: Top::InfinityAndNans };
    pub const F16: Self = Self { bits: 16, exponent: 5, mantissa: 10, top: Top::InfinityAndNans };
    pub const BF16: Self = Self { bits: 16, exponent: 8, mantissa: 7, top: Top::InfinityAndNans };
    pub const E5M2: Self = Self { bits: 8, exponent: 5, mantissa: 2, top: Top::InfinityAndNans };
    pub const E4M3: Self = Self { bits: 8, exponent: 4, mantissa: 3, top: Top::OneNan };
    pub const E3M2: Self = Self { bits: 8, exponent: 3, mantissa: 2, top: Top::Numbers };
    pub const E2M3: Self = Self { bits: 8, exponent: 2, mantissa: 3, top: Top::Numbers };
    pub const E2M1: Self = Self { bits: 4, exponent: 2, mantissa: 1, top: Top::Numbers };

    fn sign(self) -> u64 {
        1 << (self.exponent + self.mantissa)
    }

    /// The exponent of the smallest normal number.
    fn least_exponent(self) -> i32 {
        2 - (1 << (self.exponent - 1))
    }

    fn largest_finite(self) -> u64 {
        match self.top {
            Top::InfinityAndNans => self.sign() - (1 << self.mantissa) - 1,
            Top::OneNan => self.sign() - 2,
            Top::Numbers => self.sign() - 1,
        }
    }

    /// tf32 lies in the upper bits of an f32.
    fn padding(self) -> u32 {
        if self == Self::TF32 { 13 } else { 0 }
    }

    /// The value of the format's bits at the low end of `code`.
    #[inline]
    pub fn decode(self, code: u64) -> f64 {
        match self {
            Self::F64 => f64::from_bits(code),
            Self::F32 => f32::from_bits(code as u32).into(),
            Self::F16 => widen_f16(code as u16).into(),
            Self::BF16 => f32::from_bits((code as u32) << 16).into(),
            _ => self.decode_fields(code >> self.padding()),
        }
    }

    fn decode_fields(self, code: u64) -> f64 {
        let magnitude = code & (self.sign() - 1);
        let value = if magnitude <= self.largest_finite() {
            let binade = (magnitude >> self.mantissa).saturating_sub(1);
            let steps = magnitude - (binade << self.mantissa);
            steps as f64 * power_of_two(binade as i32 + self.least_exponent() - self.mantissa as i32)
        } else if self.top == Top::InfinityAndNans && magnitude == self.largest_finite() + 1 {
            f64::INFINITY
        } else {
            f64::NAN
        };
        if code & self.sign() == 0 { value } else { -value }
    }

    #[inline]
    pub fn encode(self, value: Exact, rounding: Rounding) -> u64 {
        match self {
            Self::F64 => value.to_f64(rounding).to_bits(),
            _ => self.encode_fields(value.to_odd(), rounding) << self.padding(),
        }
    }

    pub fn nearest(self, value: f64) -> u64 {
        self.encode(value.into(), Rounding::NearestEven)
    }

    #[inline]
    fn encode_fields(self, value: f64, rounding: Rounding) -> u64 {
        if value.is_nan() {
            return self.sign() - 1;
        }
        let sign = if value.is_sign_negative() { self.sign() } else { 0 };
        let overflow = self.largest_finite() + u64::from(self.top != Top::Numbers);
        if value.is_infinite() {
            return sign | overflow;
        }
        let exponent = ((value.abs().to_bits() >> 52) as i32 - 1023).max(self.least_exponent());
        let steps = rounding.to_integer(value * power_of_two(self.mantissa as i32 - exponent)).abs();
        // The leading one of a normal number, and a carry out of its mantissa, both add to the exponent's field.
        let magnitude = (((exponent - self.least_exponent()) as u64) << self.mantissa) + u64::from(steps as u32);
        let rounds_inward = match rounding {
            Rounding::NearestEven | Rounding::NearestAway => false,
            Rounding::TowardZero => true,
            Rounding::Down => sign == 0,
            Rounding::Up => sign != 0,
        };
        sign | magnitude.min(if rounds_inward { self.largest_finite() } else { overflow })
    }

    pub fn greatest(self) -> f64 {
        self.decode(self.largest_finite() << self.padding())
    }

    /// What `.ftz` makes of a value.
    #[inline]
    pub fn flush(self, value: f64) -> f64 {
        if value.abs() < power_of_two(self.least_exponent()) { 0f64.copysign(value) } else { value }
    }
}

/// This has no branch that a compiler cannot turn into a select, so a loop over it vectorises.
#[inline]
pub fn widen_f16(code: u16) -> f32 {
    const REBIAS: u32 = (127 - 15) << 23;
    let (sign, magnitude) = (u32::from(code & 0x8000) << 16, u32::from(code & 0x7fff));
    let widened = if magnitude < 0x0400 {
        (magnitude as f32 / (1 << 24) as f32).to_bits()
    } else if magnitude < 0x7c00 {
        (magnitude << 13) + REBIAS
    } else {
        (magnitude << 13) + 2 * REBIAS
    };
    f32::from_bits(sign | widened)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_narrow_number_survives_a_round_trip() {
        for format in [Format::F16, Format::BF16, Format::E5M2, Format::E4M3, Format::E3M2, Format::E2M1] {
            for code in (0..2 * format.sign()).filter(|&code| !format.decode(code).is_nan()) {
                assert_eq!(format.decode(code), format.decode_fields(code));
                assert_eq!(format.nearest(format.decode(code)), code, "{format:?}");
            }
        }
    }

    #[test]
    fn the_formats_have_their_published_ranges() {
        let greatest = [Format::F16, Format::E5M2, Format::E4M3, Format::E3M2, Format::E2M3, Format::E2M1];
        assert_eq!(greatest.map(Format::greatest), [65504.0, 57344.0, 448.0, 28.0, 7.5, 6.0]);
    }

    #[test]
    fn f32_rounds_as_the_host_does() {
        for value in [0.1, -1e-40, 1e-46, 3.402_823_6e38, 1e300, 1.0 + 2f64.powi(-24), 1.0 + 3.0 * 2f64.powi(-24)] {
            assert_eq!(Format::F32.nearest(value), u64::from((value as f32).to_bits()), "{value}");
        }
    }

    #[test]
    fn a_term_too_small_for_f64_still_directs_the_rounding() {
        let round = |term, rounding| f32::from_bits(Format::F32.encode(Exact::sum(1.0, term), rounding) as u32);
        assert_eq!(round(1e-30, Rounding::Up), 1f32.next_up());
        assert_eq!(round(1e-30, Rounding::Down), 1.0);
        assert_eq!(round(-1e-30, Rounding::TowardZero), 1f32.next_down());
        assert_eq!(Exact::multiply_add(1e-200, -1e-100, 1.0).to_f64(Rounding::Down), 1f64.next_down());
    }
}
