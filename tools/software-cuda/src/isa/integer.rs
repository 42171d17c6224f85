//! Integer arithmetic.

use super::decoder::{operation, unknown};
use super::elementwise::{binary, general, ternary, unary, with_integer};
use super::{Decoded, Decoder, Operation};
use crate::machine::{Predicate, mask_of, per_lane};
use crate::ptx::Type;

pub fn arithmetic(d: &mut Decoder<'_>) -> Decoded<Operation> {
    let ty = d.ty(0)?;
    let sets_carry = d.has("cc");
    match d.opcode() {
        _ if matches!(ty, Type::ShortPair { .. }) => on_short_pairs(d, ty),
        "addc" | "subc" | "madc" => with_carry(d, ty, sets_carry),
        "add" | "sub" | "mad" if sets_carry => with_carry(d, ty, sets_carry),
        "add" if d.has("sat") => binary(d, i32::saturating_add),
        "sub" if d.has("sat") => binary(d, i32::saturating_sub),
        "add" => with_integer!(ty, T => binary(d, T::wrapping_add)),
        "sub" => with_integer!(ty, T => binary(d, T::wrapping_sub)),
        "neg" => with_integer!(ty, T => unary(d, T::wrapping_neg)),
        "abs" => general(d, move |[a]| ty.integer(a).unsigned_abs() as u64),
        "min" | "max" => extreme(d, ty),
        "mul" | "mad" => multiply(d, ty),
        // The hardware's result for a divisor of 0 is unspecified, and is no fault.
        "div" => with_integer!(ty, T => binary(d, |a: T, b: T| if b == 0 { !0 } else { a.wrapping_div(b) })),
        "rem" => with_integer!(ty, T => binary(d, |a: T, b: T| if b == 0 { !0 } else { a.wrapping_rem(b) })),
        "sad" => general(d, move |[a, b, c]| c.wrapping_add(ty.integer(a).abs_diff(ty.integer(b)) as u64)),
        "dp4a" | "dp2a" => dot_product(d),
        _ => unknown(),
    }
}

fn extreme(d: &mut Decoder<'_>, ty: Type) -> Decoded<Operation> {
    match (d.opcode(), d.has("relu")) {
        ("min", true) => binary(d, |a: i32, b: i32| a.min(b).max(0)),
        (_, true) => binary(d, |a: i32, b: i32| a.max(b).max(0)),
        ("min", false) => with_integer!(ty, T => binary(d, T::min)),
        (_, false) => with_integer!(ty, T => binary(d, T::max)),
    }
}

fn high_half(ty: Type, a: u64, b: u64) -> u64 {
    (ty.integer(a).wrapping_mul(ty.integer(b)) >> ty.bits()) as u64
}

fn multiply(d: &mut Decoder<'_>, ty: Type) -> Decoded<Operation> {
    let whole = move |a, b| ty.extend(a).wrapping_mul(ty.extend(b));
    match (d.opcode(), d.one_of(&["lo", "hi", "wide"]), ty) {
        ("mul", Some("lo"), _) => with_integer!(ty, T => binary(d, T::wrapping_mul)),
        ("mad", Some("lo"), _) => with_integer!(ty, T => ternary(d, |a: T, b, c| a.wrapping_mul(b).wrapping_add(c))),
        ("mul", Some("hi"), Type::U32) => binary(d, |a: u32, b: u32| (u64::from(a) * u64::from(b)) >> 32),
        ("mul", Some("hi"), _) => general(d, move |[a, b]| high_half(ty, a, b)),
        ("mad", Some("hi"), _) => general(d, move |[a, b, c]| high_half(ty, a, b).wrapping_add(c)),
        ("mul", Some("wide"), _) => binary(d, move |a: u32, b: u32| whole(a.into(), b.into())),
        ("mad", Some("wide"), _) => ternary(d, move |a: u32, b: u32, c| whole(a.into(), b.into()).wrapping_add(c)),
        _ => unknown(),
    }
}

/// `add.cc`, `addc` and their kin, from which wider integers are built.
fn with_carry(d: &mut Decoder<'_>, ty: Type, sets_carry: bool) -> Decoded<Operation> {
    let carry_in = if d.opcode().ends_with('c') { Predicate::CARRY } else { Predicate::FALSE };
    let carry_out = if sets_carry { Predicate::CARRY } else { Predicate::SINK };
    let (sign, half) = (if d.opcode().starts_with("sub") { -1 } else { 1 }, d.one_of(&["lo", "hi"]));
    let (target, a, b) = (d.target(0)?, d.source(1, ty)?, d.source(2, ty)?);
    let (c, unsigned) = (d.optional_source(3, ty)?.unwrap_or(b), Type::Unsigned(ty.bits()));
    operation(move |warp, _, active| {
        let [a, b, c] = [a, b, c].map(|source| warp.registers.read::<u64>(source));
        let carries = warp.registers.test(carry_in);
        let sums = per_lane(|lane| {
            let first = match half {
                None => a[lane],
                Some("lo") => a[lane].wrapping_mul(b[lane]),
                Some(_) => high_half(ty, a[lane], b[lane]),
            };
            unsigned.integer(first) + sign * (unsigned.integer(c[lane]) + i128::from(carries >> lane & 1))
        });
        warp.registers.write(target, active, per_lane(|lane| sums[lane] as u64));
        warp.registers.set(carry_out, active, mask_of(|lane| sums[lane] >> ty.bits() != 0));
        Ok(())
    })
}

fn narrow(is_signed: bool, bits: u32) -> Type {
    if is_signed { Type::Signed(bits) } else { Type::Unsigned(bits) }
}

fn on_short_pairs(d: &mut Decoder<'_>, ty: Type) -> Decoded<Operation> {
    let short = narrow(ty == Type::ShortPair { is_signed: true }, 16);
    let floor = if d.has("relu") { 0 } else { i128::MIN };
    let combine: fn(i128, i128) -> i128 = match d.opcode() {
        "add" => i128::wrapping_add,
        "min" => i128::min,
        "max" => i128::max,
        _ => return unknown(),
    };
    let half = move |a, b| u64::from(combine(short.integer(a), short.integer(b)).max(floor) as u16);
    general(d, move |[a, b]| half(a >> 16, b >> 16) << 16 | half(a, b))
}

fn dot_product(d: &mut Decoder<'_>) -> Decoded<Operation> {
    let terms = if d.opcode() == "dp4a" { 4 } else { 2 };
    let (left, right) = (narrow(d.ty(0)?.is_signed(), 32 / terms), narrow(d.ty(1)?.is_signed(), 8));
    let skipped = d.choice(&[("lo", 0), ("hi", 16)]).unwrap_or(0);
    general(d, move |[a, b, c]| {
        let product = |nth| left.integer(a >> (nth * left.bits())) * right.integer(b >> (skipped + 8 * nth));
        c.wrapping_add((0..terms).map(product).sum::<i128>() as u64)
    })
}
