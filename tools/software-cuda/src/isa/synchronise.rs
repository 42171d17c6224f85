//! Barriers and fences, and the instructions that only steer the hardware.

use super::collective::gather_members;
use super::decoder::{operation, unknown};
use super::{Decoded, Decoder, Operation};
use crate::finding::Kind;
use crate::machine::{ALL_LANES, BARRIERS, Block, Fault, LANES, Mask, Predicate, Register, Stop, Votes, Wait, Warp};
use crate::ptx::Type;

/// A numbered barrier, as an instruction names it.
#[derive(Clone, Copy)]
struct Meeting {
    number: Register,
    /// Without a count, the barrier is for all warps that have not exited.
    threads: Option<Register>,
    ballot: Predicate,
    waits: bool,
}

impl Meeting {
    fn attend(self, warp: &mut Warp, block: &mut Block<'_>, active: Mask) -> Result<Votes, Stop> {
        warp.gather(active, ALL_LANES)?;
        let value = |register| warp.registers.row(register)[active.trailing_zeros() as usize] as usize;
        let (number, threads) = (value(self.number), self.threads.map_or(block.live_warps * LANES, value));
        if number >= BARRIERS || threads == 0 || !threads.is_multiple_of(LANES) {
            let detail = format!("there is no barrier {number} for {threads} threads");
            return Err(Fault::new(Kind::IllegalInstruction, detail).into());
        }

        let (barrier, ayes) = (&mut block.barriers[number], warp.registers.test(self.ballot));
        let votes = Votes { ayes: (active & ayes).count_ones(), noes: (active & !ayes).count_ones() };
        let generation = warp.awaited_generation.take().unwrap_or_else(|| barrier.arrive(warp, votes));
        barrier.open_if_reached_by(threads / LANES, generation);
        if !self.waits {
            return Ok(votes);
        }
        barrier.pass(warp, generation).ok_or_else(|| {
            warp.awaited_generation = Some(generation);
            Stop::Wait(Wait::Barrier(number))
        })
    }
}

pub fn barrier(d: &mut Decoder<'_>) -> Decoded<Operation> {
    d.allow(&["cta", "aligned"]);
    d.cost = 4;
    match (d.has("warp"), d.one_of(&["sync", "arrive", "red"])) {
        (true, Some("sync")) => warp_barrier(d),
        (false, Some("red")) => reducing_barrier(d),
        (false, Some(manner)) => {
            let (number, threads) = (d.source(0, Type::U32)?, d.optional_source(1, Type::U32)?);
            let meeting = Meeting { number, threads, ballot: Predicate::FALSE, waits: manner == "sync" };
            operation(move |warp, block, active| meeting.attend(warp, block, active).map(|_| ()))
        }
        _ => unknown(),
    }
}

fn warp_barrier(d: &mut Decoder<'_>) -> Decoded<Operation> {
    let members = d.source(0, Type::U32)?;
    operation(move |warp, _, active| {
        gather_members(warp, active, members)?;
        warp.synchronise();
        Ok(())
    })
}

fn reducing_barrier(d: &mut Decoder<'_>) -> Decoded<Operation> {
    let (number, last) = (d.source(1, Type::U32)?, d.operands.len() - 1);
    let threads = if last == 3 { Some(d.source(2, Type::U32)?) } else { None };
    let meeting = Meeting { number, threads, ballot: d.predicate(last)?, waits: true };
    if d.has("popc") {
        let target = d.target(0)?;
        return operation(move |warp, block, active| {
            let votes = meeting.attend(warp, block, active)?;
            warp.registers.write(target, active, [votes.ayes; LANES]);
            Ok(())
        });
    }
    let (Some(needs_all), target) = (d.choice(&[("and", true), ("or", false)]), d.predicate(0)?) else {
        return unknown();
    };
    operation(move |warp, block, active| {
        let votes = meeting.attend(warp, block, active)?;
        let passes = if needs_all { votes.noes == 0 } else { votes.ayes > 0 };
        warp.registers.set(target, active, if passes { ALL_LANES } else { 0 });
        Ok(())
    })
}

/// Only a fence towards the async proxy has an effect, since all else is sequentially consistent here.
pub fn fence(d: &mut Decoder<'_>) -> Decoded<Operation> {
    d.memory_order();
    d.allow(&["gl"]);
    let is_proxy_fence = d.has("proxy") && d.has("async");
    if is_proxy_fence || d.has("mbarrier_init") {
        d.needs(90)?;
    }
    let covers_shared = is_proxy_fence && !d.has("global");
    d.space();
    operation(move |warp, block, _| {
        if covers_shared {
            warp.release(&mut block.shared.shadow.fenced);
        }
        Ok(())
    })
}

pub fn set_register_count(d: &mut Decoder<'_>) -> Decoded<Operation> {
    d.needs_specific_target()?;
    d.allow(&["inc", "dec", "sync", "aligned"]);
    match d.integer(0)? {
        count @ 24..=256 if count % 8 == 0 => operation(|warp, _, active| warp.gather_all(active)),
        _ => Err("the count must be a multiple of 8 from 24 to 256".into()),
    }
}

/// For instructions that affect nothing but speed.
pub fn hint(d: &mut Decoder<'_>) -> Decoded<Operation> {
    d.allow_any();
    operation(|_, _, _| Ok(()))
}

pub fn trap() -> Decoded<Operation> {
    operation(|_, _, _| Err(Fault::new(Kind::Trap, "the kernel has aborted").into()))
}
