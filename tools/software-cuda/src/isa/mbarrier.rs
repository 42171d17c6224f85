//! The instructions on an mbarrier. The state that an arrival gives is the number of its phase.

use super::decoder::{operation, unknown};
use super::operands::Address;
use super::{Decoded, Decoder, Operation};
use crate::finding::Kind;
use crate::machine::{ALL_LANES, Block, Fallible, Fault, LANES, Manner, Stop, Wait, Warp, each_lane, lanes_of};
use crate::ptx::Type;

/// What an mbarrier's bytes hold. A kernel that stores anything else there has destroyed it.
const SEAL: [u8; 8] = *b"mbarrier";

/// A lane's address of an mbarrier, whose `init` must be ordered before this use.
pub fn reach(address: Address, warp: &Warp, block: &mut Block<'_>, lane: usize) -> Fallible<usize> {
    let address = address.shared(warp, lane)?;
    if block.shared.read(&warp.accessor(lane, Manner::Strong), address)? != SEAL {
        return Err(Fault::new(Kind::IllegalInstruction, format!("the bytes at {address:#x} hold no mbarrier")));
    }
    Ok(address)
}

pub fn mbarrier(d: &mut Decoder<'_>) -> Decoded<Operation> {
    d.needs(80)?;
    d.memory_order();
    d.cost = 12;
    match d.one_of(&["init", "inval", "arrive", "expect_tx", "test_wait", "try_wait"]) {
        Some("init") => initialise(d),
        Some("inval") => invalidate(d),
        Some("arrive") => arrive(d),
        Some("expect_tx") => expect_bytes(d),
        Some(_) => wait(d),
        None => unknown(),
    }
}

fn address(d: &mut Decoder<'_>, index: usize) -> Decoded<Address> {
    let space = d.space();
    d.address(index, space)
}

fn initialise(d: &mut Decoder<'_>) -> Decoded<Operation> {
    let (address, arrivals) = (address(d, 0)?, d.source(1, Type::U32)?);
    operation(move |warp, block, active| {
        each_lane(active, |lane| {
            let address = address.shared(warp, lane)?;
            block.shared.write(&warp.accessor(lane, Manner::Plain), address, SEAL)?;
            block.mbarriers.initialise(address, warp.registers.row(arrivals)[lane])
        })
    })
}

fn invalidate(d: &mut Decoder<'_>) -> Decoded<Operation> {
    let address = address(d, 0)?;
    operation(move |warp, block, active| {
        each_lane(active, |lane| {
            let address = reach(address, warp, block, lane)?;
            block.mbarriers.invalidate(address)
        })
    })
}

fn expect_bytes(d: &mut Decoder<'_>) -> Decoded<Operation> {
    d.needs(90)?;
    let (address, bytes) = (address(d, 0)?, d.source(1, Type::U32)?);
    operation(move |warp, block, active| {
        each_lane(active, |lane| {
            let address = reach(address, warp, block, lane)?;
            block.mbarriers.at(address)?.expect_bytes(warp.registers.row(bytes)[lane])
        })
    })
}

fn arrive(d: &mut Decoder<'_>) -> Decoded<Operation> {
    d.allow(&["noComplete"]);
    let (state, address, operand) = (d.target(0)?, address(d, 1)?, d.optional_source(2, Type::U32)?);
    let (zero, one) = (d.layout.literal(0), d.layout.literal(1));
    let (bytes, arrivals) = match (d.has("expect_tx"), operand) {
        (true, Some(bytes)) => d.needs(90).map(|()| (bytes, one))?,
        (false, arrivals) => (zero, arrivals.unwrap_or(one)),
        (true, None) => return unknown(),
    };
    operation(move |warp, block, active| {
        let mut phases = [0; LANES];
        each_lane(active, |lane| {
            let address = reach(address, warp, block, lane)?;
            let [bytes, arrivals] = [bytes, arrivals].map(|source| warp.registers.row(source)[lane]);
            let mbarrier = block.mbarriers.at(address)?;
            mbarrier.expect_bytes(bytes)?;
            phases[lane] = mbarrier.arrive(warp, arrivals)?;
            Ok(())
        })?;
        warp.registers.write(state, active, phases);
        Ok(())
    })
}

/// A wait never gives false, but blocks. So a phase that cannot end is a deadlock, and not an endless loop.
fn wait(d: &mut Decoder<'_>) -> Decoded<Operation> {
    d.allow(&["parity"]);
    let (has_passed, address, phase) = (d.predicate(0)?, address(d, 1)?, d.source(2, Type::U32)?);
    operation(move |warp, block, active| {
        let (addresses, phases) = (address.all(warp), *warp.registers.row(phase));
        let mut previous = None;
        for lane in lanes_of(active) {
            if previous.replace((addresses[lane], phases[lane])) != previous {
                let address = reach(address, warp, block, lane).map_err(|fault| fault.in_lane(lane))?;
                let mbarrier = block.mbarriers.at(address)?;
                if !mbarrier.has_passed(u64::from(phases[lane] % 2), &mut block.shared)? {
                    return Err(Stop::Wait(Wait::Mbarrier(address)));
                }
                mbarrier.acquire(warp);
            }
        }
        warp.registers.set(has_passed, active, ALL_LANES);
        Ok(())
    })
}
