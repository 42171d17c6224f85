//! `ldmatrix`, `stmatrix` and `movmatrix`.

use super::product::{SIDE, chunks_of_core, core_of_chunks, transposed};
use crate::isa::decoder::{operation, unknown};
use crate::isa::{Decoded, Decoder, Operation};
use crate::machine::{CHUNK, Manner, WHOLE_WARP, each_lane};
use crate::ptx::Type;

/// Each eight lanes give the addresses of one core matrix's rows.
pub fn transfer(d: &mut Decoder<'_>) -> Decoded<Operation> {
    d.allow(&["sync", "aligned"]);
    let (is_load, transposes, space) = (d.opcode() == "ldmatrix", d.has("trans"), d.space());
    d.needs(if is_load { 75 } else { 90 })?;
    let (cores, address) =
        if is_load { (d.targets(0)?, d.address(1, space)?) } else { (d.sources(1, Type::U32)?, d.address(0, space)?) };
    let count = d.choice(&[("x1", 1), ("x2", 2), ("x4", 4)]);
    if !d.has("m8n8") || d.ty(0)?.bits() != 16 || count != Some(cores.len()) {
        return unknown();
    }
    d.cost = 6 * cores.len() as u32;
    let addressing_lanes = u32::MAX >> (32 - SIDE * cores.len());
    let turn = move |core: &_| if transposes { transposed(core) } else { *core };

    operation(move |warp, block, active| {
        warp.gather_all(active)?;
        let mut chunks = [[[0; CHUNK]; SIDE]; 4];
        if !is_load {
            (cores.iter().zip(&mut chunks))
                .for_each(|(&core, to)| *to = chunks_of_core(&turn(warp.registers.row(core))));
        }
        let accessor = warp.accessor(WHOLE_WARP, Manner::Plain);
        each_lane(addressing_lanes, |lane| {
            let (address, chunk) = (address.shared(warp, lane)?, &mut chunks[lane / SIDE][lane % SIDE]);
            if is_load {
                block.shared.read(&accessor, address).map(|bytes| *chunk = bytes)
            } else {
                block.shared.write(&accessor, address, *chunk)
            }
        })?;
        if is_load {
            (cores.iter().zip(&chunks))
                .for_each(|(&core, from)| *warp.registers.row_mut(core) = turn(&core_of_chunks(from)));
        }
        Ok(())
    })
}

pub fn transpose(d: &mut Decoder<'_>) -> Decoded<Operation> {
    d.needs(75)?;
    d.allow(&["sync", "aligned", "m8n8", "trans"]);
    let (target, source) = (d.target(0)?, d.source(1, Type::U32)?);
    operation(move |warp, _, active| {
        warp.gather_all(active)?;
        *warp.registers.row_mut(target) = transposed(warp.registers.row(source));
        Ok(())
    })
}
