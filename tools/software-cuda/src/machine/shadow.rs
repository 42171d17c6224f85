//! The latest accesses to each part of shared memory, from which hazards are found.

use std::iter::repeat_n;
use std::ops::Range;

use super::clock::Clock;
use super::{Access, Accessor, Fault, Manner, WHOLE_WARP};
use crate::finding::Kind;
use crate::ptx::SHARED_BASE;

/// Cells start at 16 bytes, the size of the accesses in a product's mainloop.
const COARSEST_SHIFT: u32 = 4;

#[derive(Clone, Copy, Default)]
struct Cell {
    write: Access,
    /// The latest read, and the latest by another agent. Older readers are forgotten.
    reads: [Access; 2],
}

#[derive(Default)]
pub struct Shadow {
    cells: Vec<Cell>,
    /// A cell stands for `1 << shift` bytes. All are split when a narrower access comes.
    shift: u32,
    /// The first hazard since the scheduler last took one.
    pub hazard: Option<Box<Fault>>,
    /// The writes that `fence.proxy.async` has made visible to TMA and `wgmma`.
    pub fenced: Clock,
}

#[cold]
fn note(hazard: &mut Option<Box<Fault>>, kind: Kind, by: &Accessor<'_>, offset: usize, what: &str, other: &Access) {
    hazard.get_or_insert_with(|| {
        let other = if other.manner == Manner::Never { "nobody".into() } else { other.to_string() };
        let fault = Fault::new(kind, format!("shared memory at {:#x} {what} {other}", SHARED_BASE + offset));
        fault.in_lane(usize::from(by.access.lane) % WHOLE_WARP)
    });
}

fn kind_of_conflict(earlier: &Access) -> Kind {
    if earlier.manner == Manner::InFlight || earlier.agent.is_asynchronous() { Kind::MissingWait } else { Kind::Race }
}

impl Shadow {
    pub fn reset(&mut self, bytes: usize) {
        self.shift = COARSEST_SHIFT;
        self.cells.clear();
        self.cells.resize(bytes.div_ceil(1 << COARSEST_SHIFT), Cell::default());
        self.fenced = Clock::default();
    }

    #[inline(always)]
    fn cells_of(&mut self, offset: usize, length: usize) -> Range<usize> {
        let shift = (offset | length).trailing_zeros();
        if shift < self.shift {
            self.split_cells(shift);
        }
        offset >> self.shift..(offset + length) >> self.shift
    }

    #[cold]
    fn split_cells(&mut self, shift: u32) {
        let parts = 1 << (self.shift - shift);
        let mut cells = Vec::with_capacity(self.cells.len() * parts);
        self.cells.iter().for_each(|&cell| cells.extend(repeat_n(cell, parts)));
        (self.cells, self.shift) = (cells, shift);
    }

    #[inline(always)]
    pub fn read(&mut self, by: &Accessor<'_>, offset: usize, length: usize) {
        let cells = self.cells_of(offset, length);
        for Cell { write, reads } in &mut self.cells[cells] {
            let mut note = |kind, what| note(&mut self.hazard, kind, by, offset, what, write);
            match write.manner {
                Manner::Never => note(Kind::UnwrittenRead, "is read, and was written by"),
                Manner::InFlight => note(Kind::MissingWait, "is read before any wait for the copy by"),
                _ if !by.may_follow(write) => note(kind_of_conflict(write), "is read in no order with the write by"),
                _ => {}
            }
            if reads[0].agent != by.access.agent {
                reads[1] = reads[0];
            }
            reads[0] = by.access;
        }
    }

    /// Threads may store the same value side by side, as they do when each holds a copy of one result. One
    /// instruction may also copy the same bytes twice, as it does when spare threads repeat the last thread's line.
    #[inline(always)]
    pub fn write(&mut self, by: &Accessor<'_>, offset: usize, length: usize, changes_nothing: bool) {
        let cells = self.cells_of(offset, length);
        for Cell { write, reads } in &mut self.cells[cells] {
            let mut note = |what, other| note(&mut self.hazard, kind_of_conflict(other), by, offset, what, other);
            let mut access = by.access;
            let is_twin_copy = changes_nothing && write.line == access.line;
            if write.manner == Manner::InFlight {
                if !is_twin_copy {
                    note("is written before any wait for the copy by", write);
                }
            } else if by.may_follow(write) {
                if let Some(read) = reads.iter().find(|read| !by.may_follow(read)) {
                    note("is written in no order with the read by", read);
                }
            } else if !(is_twin_copy || changes_nothing && access.manner != Manner::InFlight) {
                note("is written in no order with the write by", write);
            } else if write.agent == access.agent {
                access.lane = WHOLE_WARP as u8;
            }
            *write = access;
        }
    }

    /// Completes a copy as an access by `finisher`, at the line that issued it.
    pub fn land(&mut self, finisher: Access, offset: usize, length: usize) {
        let cells = self.cells_of(offset, length);
        for Cell { write, reads } in &mut self.cells[cells] {
            *write = Access { line: write.line, manner: Manner::Copied, ..finisher };
            *reads = Default::default();
        }
    }

    /// TMA and `wgmma` go through the async proxy, which sees ordinary stores only after a fence.
    #[inline]
    pub fn enter_async_proxy(&mut self, by: &Accessor<'_>, offset: usize, length: usize) {
        let cells = self.cells_of(offset, length);
        for Cell { write, .. } in &self.cells[cells] {
            if matches!(write.manner, Manner::Plain | Manner::Strong) && !self.fenced.covers(write) {
                let what = "is used asynchronously with no fence.proxy.async after the write by";
                note(&mut self.hazard, Kind::MissingFence, by, offset, what, write);
            }
        }
    }
}
