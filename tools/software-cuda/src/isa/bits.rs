//! Logic, shifts and bit fields.

use super::decoder::unknown;
use super::elementwise::{binary, general, ternary, unary, with_integer};
use super::{Decoded, Decoder, Operation};
use crate::ptx::Type;

pub fn logic(d: &mut Decoder<'_>) -> Decoded<Operation> {
    let ty = d.ty(0)?;
    match d.opcode() {
        "and" => with_integer!(ty, T => binary(d, |a: T, b: T| a & b)),
        "or" => with_integer!(ty, T => binary(d, |a: T, b: T| a | b)),
        "xor" => with_integer!(ty, T => binary(d, |a: T, b: T| a ^ b)),
        "not" => with_integer!(ty, T => unary(d, |a: T| !a)),
        "shl" => with_integer!(ty, T => binary(d, T::unbounded_shl)),
        "shr" => with_integer!(ty, T => binary(d, T::unbounded_shr)),
        "shf" => funnel_shift(d),
        "prmt" => ternary(d, permute),
        "lop3" => {
            let table = d.integer(4)? as u8;
            ternary(d, move |a, b, c| look_up(table, [c, b, a]))
        }
        _ => unknown(),
    }
}

pub fn field(d: &mut Decoder<'_>) -> Decoded<Operation> {
    let ty = d.ty(0)?;
    let spare = 64 - ty.bits().min(64);
    match d.opcode() {
        "popc" => general(d, move |[a]| ty.extend(a).count_ones().into()),
        "clz" => general(d, move |[a]| (ty.extend(a).leading_zeros() - spare).into()),
        "brev" => general(d, move |[a]| a.reverse_bits() >> spare),
        "bfind" => {
            let gives_shift = d.has("shiftamt");
            general(d, move |[a]| match highest_unlike_sign(ty.integer(a)) {
                None => u32::MAX.into(),
                Some(position) if gives_shift => (ty.bits() - 1 - position).into(),
                Some(position) => position.into(),
            })
        }
        "bfe" => ternary(d, move |a, start, length| extract(ty, a, start, length)),
        "bfi" => general(d, |[field, base, start, length]| {
            let (start, length) = (start as u32 & 0xff, length as u32 & 0xff);
            let chosen = low_bits(length).unbounded_shl(start);
            field.unbounded_shl(start) & chosen | base & !chosen
        }),
        "bmsk" => {
            let limit = shift_limit(d)?;
            general(d, move |[start, length]| low_bits(limit(length as u32)) << limit(start as u32))
        }
        "szext" => {
            let limit = shift_limit(d)?;
            general(d, move |[a, length]| extract(ty, a, 0, limit(length as u32)))
        }
        _ => unknown(),
    }
}

fn low_bits(count: u32) -> u64 {
    !u64::MAX.unbounded_shl(count)
}

fn highest_unlike_sign(value: i128) -> Option<u32> {
    value.max(!value).checked_ilog2()
}

#[inline]
fn extract(ty: Type, value: u64, start: u32, length: u32) -> u64 {
    let (value, start, spare) = (ty.extend(value), start & 0xff, 64u32.saturating_sub(length & 0xff));
    if ty.is_signed() {
        (value as i64).unbounded_shr(start).unbounded_shl(spare).unbounded_shr(spare) as u64
    } else {
        value.unbounded_shr(start).unbounded_shl(spare).unbounded_shr(spare)
    }
}

fn shift_limit(d: &mut Decoder<'_>) -> Decoded<impl Fn(u32) -> u32 + use<>> {
    let Some(wraps) = d.choice(&[("wrap", true), ("clamp", false)]) else { return unknown() };
    Ok(move |amount: u32| if wraps { amount % 32 } else { amount.min(32) })
}

fn funnel_shift(d: &mut Decoder<'_>) -> Decoded<Operation> {
    let Some(goes_left) = d.choice(&[("l", true), ("r", false)]) else { return unknown() };
    let limit = shift_limit(d)?;
    ternary(d, move |low: u32, high: u32, amount| {
        let both = u64::from(high) << 32 | u64::from(low);
        (both >> if goes_left { 32 - limit(amount) } else { limit(amount) }) as u32
    })
}

/// Each nibble of `selectors` picks a byte, or with its top bit set that byte's sign.
#[inline]
fn permute(low: u32, high: u32, selectors: u32) -> u32 {
    (0..4).fold(0, |result, nth| {
        let selector = selectors >> (4 * nth);
        let byte = (if selector & 4 == 0 { low } else { high }) >> (8 * (selector & 3)) & 0xff;
        result | (if selector & 8 == 0 { byte } else { (byte >> 7) * 0xff }) << (8 * nth)
    })
}

/// The bits of the inputs, from the first, make the index into `table`.
#[inline]
fn look_up(table: u8, inputs: [u32; 3]) -> u32 {
    (0..8).filter(|row| table >> row & 1 == 1).fold(0, |result, row| {
        result | (0..3).fold(!0, |term, nth| term & if row >> nth & 1 == 1 { inputs[nth] } else { !inputs[nth] })
    })
}
