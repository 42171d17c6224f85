//! Moves and selections between registers, and the conversion of addresses.

use super::decoder::{operation, unknown};
use super::elementwise::unary;
use super::{Decoded, Decoder, Operation};
use crate::machine::{Register, Word, locate, mask_of, per_lane, window};
use crate::ptx::{Space, Type};

pub fn copy(d: &mut Decoder<'_>) -> Decoded<Operation> {
    let ty = d.ty(0)?;
    let parts = d.operand(0)?.items().len().max(d.operand(1)?.items().len()) as u32;
    let part = if parts == 1 { ty } else { Type::Unsigned(ty.bits() / parts) };
    let (targets, sources) = (d.targets(0)?, d.sources(1, part)?);
    match (&targets[..], &sources[..]) {
        (&[target], &[source]) if ty.bits() <= 32 => copy_one::<u32>(target, source),
        (&[target], &[source]) if ty.bits() == 64 => copy_one::<u64>(target, source),
        _ if ty.bits() == 128 => copy_words(&targets, &sources),
        (&[target], _) => pack(target, sources, part),
        (_, &[source]) => unpack(targets, source, part),
        _ => unknown(),
    }
}

fn copy_one<T: Word>(target: Register, source: Register) -> Decoded<Operation> {
    operation(move |warp, _, active| {
        warp.registers.write(target, active, warp.registers.read::<T>(source));
        Ok(())
    })
}

fn copy_words(targets: &[Register], sources: &[Register]) -> Decoded<Operation> {
    let words = |registers: &[Register]| registers.iter().flat_map(|register| register.words()).collect::<Vec<_>>();
    let (targets, sources) = (words(targets), words(sources));
    if targets.len() != sources.len() {
        return unknown();
    }
    operation(move |warp, _, active| {
        for (&target, &source) in targets.iter().zip(&sources) {
            warp.registers.write(target, active, warp.registers.read::<u32>(source));
        }
        Ok(())
    })
}

fn pack(target: Register, sources: Vec<Register>, part: Type) -> Decoded<Operation> {
    operation(move |warp, _, active| {
        let packed = sources.iter().rev().fold(per_lane(|_| 0), |packed, &source| {
            let values = warp.registers.read::<u32>(source);
            per_lane(|lane| packed[lane] << part.bits() | part.extend(values[lane].into()))
        });
        warp.registers.write(target, active, packed);
        Ok(())
    })
}

fn unpack(targets: Vec<Register>, source: Register, part: Type) -> Decoded<Operation> {
    operation(move |warp, _, active| {
        let packed = warp.registers.read::<u64>(source);
        for (&target, nth) in targets.iter().zip(0..) {
            warp.registers.write(target, active, per_lane(|lane| (packed[lane] >> (nth * part.bits())) as u32));
        }
        Ok(())
    })
}

pub fn select(d: &mut Decoder<'_>) -> Decoded<Operation> {
    if d.ty(0)?.bits() == 64 { select_as::<u64>(d) } else { select_as::<u32>(d) }
}

fn select_as<T: Word>(d: &mut Decoder<'_>) -> Decoded<Operation> {
    let ty = d.ty(0)?;
    let (target, a, b, condition) = (d.target(0)?, d.source(1, ty)?, d.source(2, ty)?, d.predicate(3)?);
    operation(move |warp, _, active| {
        let (a, b) = (warp.registers.read::<T>(a), warp.registers.read::<T>(b));
        let takes_a = warp.registers.test(condition);
        warp.registers.write(target, active, b);
        warp.registers.write(target, active & takes_a, a);
        Ok(())
    })
}

pub fn convert_address(d: &mut Decoder<'_>) -> Decoded<Operation> {
    let start = window(d.space());
    let distance = if d.has("to") { start.wrapping_neg() } else { start };
    unary(d, move |address: u64| address.wrapping_add(distance))
}

pub fn is_in_space(d: &mut Decoder<'_>) -> Decoded<Operation> {
    let (space, target, source) = (d.space(), d.predicate(0)?, d.source(1, Type::U64)?);
    operation(move |warp, _, active| {
        let addresses = warp.registers.read::<u64>(source);
        warp.registers.set(target, active, mask_of(|lane| locate(Space::Generic, addresses[lane]).0 == space));
        Ok(())
    })
}
