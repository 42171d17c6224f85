//! Makes an operation from a function of one lane's values. The function runs for all 32 lanes, so that it vectorises,
//! and must therefore not panic on any value.

use super::decoder::operation;
use super::{Decoded, Decoder, Operation};
use crate::machine::{Register, Word, per_lane};
use crate::ptx::Type;

/// Evaluates `$body` with `$alias` as the Rust type of an integer type.
macro_rules! with_integer {
    ($ty:expr, $alias:ident => $body:expr) => {
        with_integer!($ty, $alias => $body, Unsigned 16 u16, Unsigned 32 u32, Unsigned 64 u64,
            Signed 16 i16, Signed 32 i32, Signed 64 i64)
    };
    ($ty:expr, $alias:ident => $body:expr, $($kind:ident $bits:literal $rust:ty),*) => {
        match $ty {
            $($crate::ptx::Type::$kind($bits) => {
                type $alias = $rust;
                $body
            })*
            _ => $crate::isa::decoder::unknown(),
        }
    };
}
pub(super) use with_integer;

/// The instruction's last type is that of its sources, or a narrower one if they differ.
fn source<T>(d: &mut Decoder<'_>, index: usize) -> Decoded<Register> {
    let (last, bits) = (d.types().last().copied(), 8 * size_of::<T>() as u32);
    d.source(index, last.filter(|ty| ty.floats().is_some()).unwrap_or(Type::Unsigned(bits)))
}

pub fn unary<A: Word, R: Word>(d: &mut Decoder<'_>, f: impl Fn(A) -> R + Send + Sync + 'static) -> Decoded<Operation> {
    let (target, a) = (d.target(0)?, source::<A>(d, 1)?);
    operation(move |warp, _, active| {
        let a = warp.registers.read(a);
        warp.registers.write(target, active, per_lane(|lane| f(a[lane])));
        Ok(())
    })
}

pub fn binary<A: Word, B: Word, R: Word>(
    d: &mut Decoder<'_>,
    f: impl Fn(A, B) -> R + Send + Sync + 'static,
) -> Decoded<Operation> {
    let (target, a, b) = (d.target(0)?, source::<A>(d, 1)?, source::<B>(d, 2)?);
    operation(move |warp, _, active| {
        let (a, b) = (warp.registers.read(a), warp.registers.read(b));
        warp.registers.write(target, active, per_lane(|lane| f(a[lane], b[lane])));
        Ok(())
    })
}

pub fn ternary<A: Word, B: Word, C: Word, R: Word>(
    d: &mut Decoder<'_>,
    f: impl Fn(A, B, C) -> R + Send + Sync + 'static,
) -> Decoded<Operation> {
    let (target, a, b, c) = (d.target(0)?, source::<A>(d, 1)?, source::<B>(d, 2)?, source::<C>(d, 3)?);
    operation(move |warp, _, active| {
        let (a, b, c) = (warp.registers.read(a), warp.registers.read(b), warp.registers.read(c));
        warp.registers.write(target, active, per_lane(|lane| f(a[lane], b[lane], c[lane])));
        Ok(())
    })
}

/// For rare or intricate instructions: `f` takes the bits of `N` sources, and its loop is compiled only once.
pub fn general<const N: usize>(
    d: &mut Decoder<'_>,
    f: impl Fn([u64; N]) -> u64 + Send + Sync + 'static,
) -> Decoded<Operation> {
    let f: Box<dyn Fn([u64; N]) -> u64 + Send + Sync> = Box::new(f);
    general_boxed(d, f)
}

fn general_boxed<const N: usize>(
    d: &mut Decoder<'_>,
    f: Box<dyn Fn([u64; N]) -> u64 + Send + Sync>,
) -> Decoded<Operation> {
    let target = d.target(0)?;
    let mut sources = [target; N];
    for (index, register) in sources.iter_mut().enumerate() {
        *register = source::<u64>(d, 1 + index)?;
    }
    d.cost = 8;
    operation(move |warp, _, active| {
        let values = sources.map(|source| warp.registers.read::<u64>(source));
        let results =
            per_lane(|lane| if active >> lane & 1 == 0 { 0 } else { f(values.each_ref().map(|it| it[lane])) });
        warp.registers.write(target, active, results);
        Ok(())
    })
}
