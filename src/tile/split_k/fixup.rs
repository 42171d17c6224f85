//! The stream-K merge: cubes leave unfinished sums in slots, and the last to arrive adds them.

use cubecl::prelude::*;

use super::Schedule;
use crate::tile::epilogue::Line;
use crate::tile::executor::Executor;
use crate::tile::layout::Element;
use crate::tile::plan::{Grid, Refusal};

/// Scratch memory of one launch. No launch shares it, so streams cannot disturb each other.
#[derive(CubeType, CubeLaunch)]
pub struct Fixup {
    /// The bits of f32 sums. Vulkan orders only atomic and specially marked accesses between cubes,
    /// and CubeCL marks none.
    slots: Box<[Atomic<u32>]>,
    /// Arrivals at each shared tile, indexed by the tile's first cube: a cube begins at most one
    /// tile that it does not finish.
    arrivals: Box<[Atomic<u32>]>,
    #[cube(comptime)]
    slot_lines: usize,
    #[cube(comptime)]
    width: usize,
}

impl Fixup {
    pub fn argument(executor: &Executor, grid: &Grid, width: usize) -> Result<FixupLaunch, Refusal> {
        let cells = grid.partitioning.m.tile() * grid.partitioning.n.tile();
        let [slots, arrivals] = [2 * cells, 1].map(|words| executor.rows(grid.cubes, words, Element::F32));
        executor.fill(&arrivals.buffer, 0)?;
        Ok(FixupLaunch::new(slots.argument(), arrivals.argument(), cells / width, width))
    }
}

#[cube]
impl Fixup {
    pub fn leave(&mut self, slot: usize, index: usize, line: Line) {
        #[unroll]
        for lane in 0..self.width {
            self.slots[self.word(slot, index, lane)].store(u32::reinterpret(line.extract(lane)));
        }
    }

    /// Each lane has a stretch of its own, so that neighbouring units touch neighbouring words.
    fn word(&self, slot: usize, index: usize, #[comptime] lane: usize) -> usize {
        (slot * comptime![self.width] + lane) * comptime![self.slot_lines] + index
    }

    /// Publishes this cube's part of `tile`, and tells whether all others were there already.
    /// Every unit must call it. No cube waits for another.
    pub fn arrive(&self, schedule: &Schedule, tile: usize) -> bool {
        let (first, last) = schedule.sharers(tile);
        let mut earlier = Shared::<[u32]>::new_slice(1usize);
        sync_storage();
        if UNIT_POS == 0 {
            earlier[0] = self.arrivals[first].fetch_add(1u32);
        }
        sync_storage();
        earlier[0] as usize == last - first
    }

    /// The sum of one line's parts, in the order of `k` whichever cube came last.
    pub fn total(&self, schedule: &Schedule, tile: usize, index: usize) -> Line {
        let (first, last) = schedule.sharers(tile);
        let mut sum = Line::new(0.0f32);
        for cube in first..last + 1 {
            let slot = schedule.slot(cube, tile);
            #[unroll]
            for lane in 0..self.width {
                let part = f32::reinterpret(self.slots[self.word(slot, index, lane)].load());
                sum.insert(lane, sum.extract(lane) + part);
            }
        }
        sum
    }
}
