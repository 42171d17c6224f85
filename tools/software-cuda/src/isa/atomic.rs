//! `atom` and `red`, on single values and on vectors.

use super::decoder::{operation, unknown};
use super::memory::{Vector, access, with_size};
use super::operands::Address;
use super::{Decoded, Decoder, Operation};
use crate::finding::Kind;
use crate::machine::{Fault, LANES, Manner, Reduction, each_lane, locate};
use crate::number::Format;
use crate::ptx::{Space, Type};

struct Atomic {
    ty: Type,
    address: Address,
    reduction: Reduction,
    term: Vector,
    /// `cas` is an exchange that happens only if memory holds this.
    expected: Option<Vector>,
    old: Option<Vector>,
    is_vector: bool,
}

pub fn atomic(d: &mut Decoder<'_>) -> Decoded<Operation> {
    let ty = d.ty(0)?;
    let old = if d.opcode() == "atom" { Some(Vector::target(d, 0, ty)?) } else { None };
    let address_index = usize::from(old.is_some());
    let (reduction, expected) = match d.choice(&Reduction::NAMED) {
        Some(reduction) => (reduction, None),
        None if d.has("cas") => (Reduction::Exchange, Some(Vector::source(d, address_index + 1, ty)?)),
        None => return unknown(),
    };
    let term = Vector::source(d, address_index + 1 + usize::from(expected.is_some()), ty)?;
    let is_vector = term.bytes() > ty.bytes();
    if is_vector || ty.bits() == 128 || ty.floats().is_some_and(|(format, _)| format == Format::BF16) {
        d.needs(90)?;
    }
    d.allow(&["noftz"]);
    let (address, _) = access(d, address_index, &term)?;
    d.cost *= 3;
    with_size!(term.bytes(), sized(Atomic { ty, address, reduction, term, expected, old, is_vector }))
}

fn sized<const N: usize>(atomic: Atomic) -> Decoded<Operation> {
    let Atomic { ty, address, reduction, term, expected, old, is_vector } = atomic;
    operation(move |warp, block, active| {
        let (addresses, terms) = (address.all(warp), term.gather::<N>(&warp.registers));
        let expected = expected.as_ref().map(|expected| expected.gather::<N>(&warp.registers));
        let mut before = [[0; N]; LANES];
        each_lane(active, |lane| {
            let place @ (space, _) = locate(address.space, addresses[lane]);
            if space != Space::Global && (space != Space::Shared || is_vector) {
                return Err(Fault::new(
                    Kind::IllegalInstruction,
                    format!("this atomic cannot act on {space:?} memory"),
                ));
            }
            before[lane] = block.read(warp, (lane, Manner::Strong), place)?;
            let mut after = before[lane];
            if expected.as_ref().is_none_or(|expected| expected[lane] == after) {
                reduction.apply(ty, &mut after, &terms[lane]);
            }
            block.write(warp, (lane, Manner::Strong), place, after)
        })?;
        if let Some(old) = &old {
            old.scatter(&mut warp.registers, active, &before);
        }
        Ok(())
    })
}
