//! Decodes each instruction once, into a closure that executes it for the active lanes of a warp.

mod async_copy;
mod atomic;
mod bits;
mod bulk_copy;
mod collective;
mod compare;
mod convert;
mod decoder;
mod elementwise;
mod float;
mod integer;
mod layout;
mod matrix;
mod mbarrier;
mod memory;
mod moves;
mod operands;
mod synchronise;

pub use decoder::{Decoded, Decoder, Operation};
pub use layout::Layout;
pub use matrix::WgmmaRegisters;

use crate::ptx::Type;

/// Every modifier must be one that the instruction's decoder asked about, so nothing is ignored by accident.
pub fn decode(d: &mut Decoder<'_>) -> Decoded<Operation> {
    let is_float = d.types().last().is_some_and(|ty| ty.floats().is_some());
    let operation = match d.opcode() {
        "mov" | "and" | "or" | "xor" | "not" if d.types() == [Type::Predicate] => compare::logic(d),
        "setp" | "set" => compare::compare(d),
        "testp" => compare::classify(d),
        "selp" => moves::select(d),
        "mov" => moves::copy(d),
        "cvta" => moves::convert_address(d),
        "isspacep" => moves::is_in_space(d),
        "cvt" => convert::convert(d),
        "ld" | "ldu" => memory::load(d),
        "st" => memory::store(d),
        "atom" | "red" => atomic::atomic(d),
        "shfl" => collective::shuffle(d),
        "vote" => collective::vote(d),
        "redux" => collective::reduce(d),
        "elect" => collective::elect(d),
        "activemask" => collective::active_mask(d),
        "bar" | "barrier" => synchronise::barrier(d),
        "fence" | "membar" => synchronise::fence(d),
        "setmaxnreg" => synchronise::set_register_count(d),
        "nanosleep" | "prefetch" => synchronise::hint(d),
        "trap" => synchronise::trap(),
        "mbarrier" => mbarrier::mbarrier(d),
        "cp" if d.has("bulk") => bulk_copy::bulk_copy(d),
        "cp" => async_copy::async_copy(d),
        "ldmatrix" | "stmatrix" => matrix::transfer(d),
        "movmatrix" => matrix::transpose(d),
        "mma" => matrix::mma(d),
        "wmma" => matrix::wmma(d),
        "wgmma" => matrix::wgmma(d),
        "and" | "or" | "xor" | "not" | "shl" | "shr" | "shf" | "lop3" | "prmt" => bits::logic(d),
        "popc" | "clz" | "brev" | "bfind" | "bfe" | "bfi" | "bmsk" | "szext" => bits::field(d),
        _ if is_float => float::arithmetic(d),
        _ => integer::arithmetic(d),
    }?;
    d.finish()?;
    Ok(operation)
}
