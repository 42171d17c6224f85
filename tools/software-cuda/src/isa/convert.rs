//! `cvt`, between any two types.

use super::decoder::unknown;
use super::elementwise::{general, unary};
use super::float::Finish;
use super::{Decoded, Decoder, Operation};
use crate::number::{Exact, Format, Rounding, widen_f16};
use crate::ptx::Type;

pub fn convert(d: &mut Decoder<'_>) -> Decoded<Operation> {
    let (to, from) = (d.ty(0)?, d.ty(1)?);
    if [to, from].iter().any(|ty| ty.floats().is_some_and(|(format, _)| format.bits <= 8)) {
        d.needs(89)?;
    }
    match (to.floats(), from.floats()) {
        (None, None) if d.has("sat") => general(d, move |[a]| to.saturate(from.integer(a))),
        (None, None) => unary(d, move |a| to.extend(from.extend(a))),
        (None, Some((format, 1))) => float_to_integer(d, to, format),
        (Some((format, 1)), None) => integer_to_float(d, format, from),
        (Some(to), Some(from)) => between_floats(d, to, from),
        _ => unknown(),
    }
}

fn integer_rounding(d: &mut Decoder<'_>) -> Option<Rounding> {
    use Rounding::*;
    d.choice(&[("rni", NearestEven), ("rzi", TowardZero), ("rmi", Down), ("rpi", Up)])
}

fn float_to_integer(d: &mut Decoder<'_>, to: Type, from: Format) -> Decoded<Operation> {
    let (Some(rounding), finish) = (integer_rounding(d), Finish::of(d, from)) else { return unknown() };
    // The manual gives this for a NaN whenever either type has 64 bits.
    let of_nan = if from == Format::F64 || to.bits() == 64 { to.extend(1 << (to.bits() - 1)) } else { 0 };
    general(d, move |[a]| match finish.input(from, a) {
        value if value.is_nan() => of_nan,
        value => to.saturate(rounding.to_integer(value) as i128),
    })
}

fn integer_to_float(d: &mut Decoder<'_>, to: Format, from: Type) -> Decoded<Operation> {
    let finish = Finish::of(d, to);
    match from {
        Type::Signed(32) if to == Format::F32 && finish.is_plain() => unary(d, |a: i32| a as f32),
        Type::U32 if to == Format::F32 && finish.is_plain() => unary(d, |a: u32| a as f32),
        _ if from.bits() < 64 => general(d, move |[a]| finish.output(to, (from.extend(a) as i64 as f64).into())),
        _ => general(d, move |[a]| finish.output(to, Exact::integer(from.integer(a)))),
    }
}

fn between_floats(d: &mut Decoder<'_>, (to, results): (Format, u32), from: (Format, u32)) -> Decoded<Operation> {
    let (whole, finish, (from, inputs)) = (integer_rounding(d), Finish::of(d, to), from);
    let one = move |code| {
        let value = finish.input(from, code);
        finish.output(to, whole.map_or(value, |rounding| rounding.to_integer(value)).into())
    };
    match (results, inputs) {
        (1, 1) if (to, from) == (Format::F32, Format::F16) && finish.is_plain() => unary(d, widen_f16),
        (1, 1) if (to, from) == (Format::F32, Format::BF16) && finish.is_plain() => unary(d, |a: u32| a << 16),
        (1, 1) => general(d, move |[a]| one(a)),
        (2, 1) => general(d, move |[high, low]| one(high) << to.bits | one(low)),
        (2, 2) => general(d, move |[pair]| one(pair >> from.bits) << to.bits | one(pair)),
        _ => unknown(),
    }
}
