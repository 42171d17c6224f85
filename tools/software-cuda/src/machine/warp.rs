//! A warp: its registers, its local memory, and the asynchronous work that it has begun.

use std::collections::VecDeque;
use std::ops::Range;

use super::clock::Clock;
use super::wgmma::WgmmaPipeline;
use super::{ALL_LANES, Access, Accessor, Agent, Fallible, Fault, GlobalMemory, LANES, Lanes, Manner, Mask};
use super::{CHUNK, Outcome, Reduction, Registers, Stop, Wait};
use crate::finding::Kind;
use crate::ptx::Type;

/// Asynchronous operations, which are committed in groups and complete in order. Groups count from 1.
pub struct Groups<T> {
    pub committed: u32,
    pending: VecDeque<(u32, T)>,
}

impl<T> Default for Groups<T> {
    fn default() -> Self {
        Self { committed: 0, pending: VecDeque::new() }
    }
}

impl<T> Groups<T> {
    pub fn open_group(&self) -> u32 {
        self.committed + 1
    }

    pub fn push(&mut self, operation: T) {
        self.pending.push_back((self.open_group(), operation));
    }

    pub fn latest_group(&self) -> Option<u32> {
        self.pending.back().map(|&(group, _)| group)
    }

    /// Takes out the operations of the groups up to `last`.
    pub fn retire(&mut self, last: u32) -> impl Iterator<Item = T> {
        let count = self.pending.partition_point(|&(group, _)| group <= last);
        self.pending.drain(..count).map(|(_, operation)| operation)
    }
}

/// A chunk on its way from shared to global memory.
pub struct BulkStore {
    pub address: u64,
    pub bytes: [u8; CHUNK],
    /// The edge of a tensor may cut the chunk short.
    pub length: usize,
    pub reduction: Option<(Reduction, Type)>,
}

impl BulkStore {
    pub fn land(&self, global: &mut GlobalMemory, card: usize) -> Fallible<()> {
        let (target, bytes) = (global.bytes(card, self.address, self.length)?, &self.bytes[..self.length]);
        match self.reduction {
            Some((reduction, ty)) => reduction.apply(ty, target, bytes),
            None => target.copy_from_slice(bytes),
        }
        Ok(())
    }
}

#[derive(Default)]
pub struct Warp {
    pub index: usize,
    /// The lanes that exist and have not exited.
    pub live: Mask,
    /// The line of PTX that is being executed.
    pub line: u32,
    pub registers: Registers,
    local: Vec<u8>,
    epoch: u32,
    pub clock: Clock,
    /// The generation of the barrier at which the warp has arrived and waits.
    pub awaited_generation: Option<u64>,
    /// The addresses in shared memory that each lane's `cp.async` have yet to fill.
    pub copies: Lanes<Groups<Range<usize>>>,
    pub bulk_stores: Groups<BulkStore>,
    pub wgmma: WgmmaPipeline,
}

impl Warp {
    pub fn new(index: usize, registers: Registers, local_bytes: usize) -> Self {
        Self { index, registers, local: vec![0xff; LANES * local_bytes], ..Self::default() }
    }

    /// Readies the warp for another block. Its registers and local memory keep their stale values, as on a card.
    pub fn restart(&mut self, live: Mask) {
        let (registers, local) = (std::mem::take(&mut self.registers), std::mem::take(&mut self.local));
        *self = Self { index: self.index, live, registers, local, epoch: 1, ..Self::default() };
    }

    #[inline(always)]
    pub fn accessor(&self, lane: usize, manner: Manner) -> Accessor<'_> {
        let (epoch, line, agent) = (self.epoch, self.line, Agent::warp(self.index));
        Accessor { access: Access { epoch, line, agent, lane: lane as u8, manner }, clock: &self.clock }
    }

    /// A read that lasts until `agent` has completed `group`.
    pub fn asynchronous_reader(&self, lane: usize, agent: Agent, group: u32) -> Accessor<'_> {
        let Accessor { access, clock } = self.accessor(lane, Manner::Plain);
        Accessor { access: Access { epoch: group, agent, ..access }, clock }
    }

    /// Tells `clock` of all that the warp has done or seen so far.
    pub fn release(&mut self, clock: &mut Clock) {
        clock.join(&self.clock);
        clock.raise(Agent::warp(self.index), self.epoch);
        self.epoch += 1;
    }

    /// Orders the accesses of the warp's own lanes, as `bar.warp.sync` does.
    pub fn synchronise(&mut self) {
        self.clock.raise(Agent::warp(self.index), self.epoch);
        self.epoch += 1;
    }

    /// Waits until all of `members` that have not exited are among the `active` lanes.
    #[inline]
    pub fn gather(&self, active: Mask, members: Mask) -> Outcome {
        match members & self.live & !active {
            0 => Ok(()),
            missing => Err(Stop::Wait(Wait::Lanes(missing))),
        }
    }

    /// Waits for all 32 lanes, which an `.aligned` matrix instruction needs.
    #[inline]
    pub fn gather_all(&self, active: Mask) -> Outcome {
        if self.live != ALL_LANES {
            let detail = format!("the instruction needs a whole warp, and only the lanes {:#010x} live", self.live);
            return Err(Fault::new(Kind::PartialWarp, detail).into());
        }
        self.gather(active, ALL_LANES)
    }

    #[inline(always)]
    pub fn local(&mut self, lane: usize, address: u64, length: usize) -> Fallible<&mut [u8]> {
        let (size, offset) = (self.local.len() / LANES, address as usize);
        if offset.saturating_add(length) > size {
            let detail = format!("{length} bytes of local memory lie at byte {} of {size}", address as i64);
            return Err(Fault::new(Kind::OutOfBounds, detail));
        }
        Ok(&mut self.local[lane * size + offset..][..length])
    }
}
