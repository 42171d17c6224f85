//! Barriers in shared memory, which count arrivals and the bytes of copies.

use std::collections::VecDeque;
use std::fmt::{self, Display};
use std::ops::Range;

use super::clock::Clock;
use super::shared::SharedMemory;
use super::{Access, Agent, Fallible, Fault, Manner, Warp};
use crate::finding::Kind;

/// The hardware has 20 bits for each count.
const MOST: i64 = (1 << 20) - 1;

/// Copies into shared memory, and what their completion gives to an mbarrier.
pub struct Transfer {
    pub targets: Vec<Range<usize>>,
    pub bytes: usize,
    pub arrivals: u32,
}

pub struct Mbarrier {
    address: usize,
    agent: Agent,
    expected_arrivals: i64,
    pending_arrivals: i64,
    pending_bytes: i64,
    phase: u64,
    in_flight: VecDeque<Transfer>,
    landed: u32,
    gathered: Clock,
    published: Clock,
}

#[derive(Default)]
pub struct Mbarriers {
    live: Vec<Mbarrier>,
    made: usize,
}

impl Mbarriers {
    pub fn initialise(&mut self, address: usize, arrivals: u32) -> Fallible<()> {
        if !(1..=MOST).contains(&arrivals.into()) {
            return Err(Fault::new(Kind::IllegalInstruction, format!("an mbarrier cannot expect {arrivals} arrivals")));
        }
        self.invalidate(address)?;
        self.live.push(Mbarrier {
            address,
            agent: Agent::mbarrier(self.made),
            expected_arrivals: arrivals.into(),
            pending_arrivals: arrivals.into(),
            pending_bytes: 0,
            phase: 0,
            in_flight: VecDeque::new(),
            landed: 0,
            gathered: Clock::default(),
            published: Clock::default(),
        });
        self.made += 1;
        Ok(())
    }

    pub fn invalidate(&mut self, address: usize) -> Fallible<()> {
        let index = self.live.iter().position(|it| it.address == address);
        index.map_or(Ok(()), |index| self.live.swap_remove(index).check_idle())
    }

    pub fn at(&mut self, address: usize) -> Fallible<&mut Mbarrier> {
        let missing = || Fault::new(Kind::IllegalInstruction, format!("no mbarrier has been made at {address:#x}"));
        self.live.iter_mut().find(|it| it.address == address).ok_or_else(missing)
    }

    pub fn check_idle(&self) -> Fallible<()> {
        self.live.iter().try_for_each(Mbarrier::check_idle)
    }
}

impl Mbarrier {
    /// A bulk copy that outlives its mbarrier writes into memory that has another owner by then.
    fn check_idle(&self) -> Fallible<()> {
        if self.in_flight.iter().any(|transfer| transfer.bytes > 0) {
            return Err(Fault::new(Kind::MissingWait, format!("nobody has waited for a bulk copy at {self}")));
        }
        Ok(())
    }

    pub fn expect_bytes(&mut self, bytes: u32) -> Fallible<()> {
        self.count(0, bytes.into())
    }

    pub fn expect_arrival(&mut self) -> Fallible<()> {
        self.count(1, 0)
    }

    /// Gives the phase in which the thread arrived.
    pub fn arrive(&mut self, warp: &mut Warp, arrivals: u32) -> Fallible<u64> {
        let phase = self.phase;
        warp.release(&mut self.gathered);
        self.count(-i64::from(arrivals), 0)?;
        Ok(phase)
    }

    pub fn track(&mut self, transfer: Transfer) {
        self.in_flight.push_back(transfer);
    }

    /// Whether the phase of this parity is over. Only as many copies land as it takes to end it.
    pub fn has_passed(&mut self, parity: u64, shared: &mut SharedMemory) -> Fallible<bool> {
        while self.phase % 2 == parity {
            let Some(transfer) = self.in_flight.pop_front() else { return Ok(false) };
            self.landed += 1;
            let finisher =
                Access { epoch: self.landed, agent: self.agent, manner: Manner::Copied, ..Access::default() };
            transfer.targets.iter().for_each(|target| shared.land(finisher, target));
            self.gathered.raise(self.agent, self.landed);
            self.count(-i64::from(transfer.arrivals), -(transfer.bytes as i64))?;
        }
        Ok(true)
    }

    pub fn acquire(&self, warp: &mut Warp) {
        warp.clock.join(&self.published);
    }

    fn count(&mut self, arrivals: i64, bytes: i64) -> Fallible<()> {
        self.pending_arrivals += arrivals;
        self.pending_bytes += bytes;
        if !(0..=MOST).contains(&self.pending_arrivals) || self.pending_bytes.abs() > MOST {
            return Err(Fault::new(Kind::IllegalInstruction, format!("a count has left its range at {self}")));
        }
        if self.pending_arrivals == 0 && self.pending_bytes == 0 {
            self.phase += 1;
            self.pending_arrivals = self.expected_arrivals;
            self.published.join(&self.gathered);
        }
        Ok(())
    }
}

impl Display for Mbarrier {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { address, phase, pending_arrivals, pending_bytes, .. } = self;
        write!(f, "the mbarrier at {address:#x}, whose phase {phase} lacks {pending_arrivals} arrivals")?;
        write!(f, " and {pending_bytes} bytes")
    }
}
