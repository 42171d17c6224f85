//! The mainloop in which one plane only loads, by TMA, and the others only multiply, by `wgmma`.
//!
//! They meet at no barrier of the cube. Each slot has a barrier that says that it is full, and one that says that it is
//! empty. A cube takes one job after another, so the producer loads the next tile while the last one is stored.

use cubecl::prelude::*;

use super::{Factors, ProductTile, WgmmaTile, uniform_plane};
use crate::tile::epilogue::Sink;
use crate::tile::pipeline::Stage;
use crate::tile::plan::{Load, Partitioning};
use crate::tile::ptx::{Barriers, Corner, lane, wait_for_steps};
use crate::tile::split_k::{Output, Schedule};

/// Where one side has got to in the ring.
#[derive(CubeType)]
struct Turn {
    slot: RuntimeCell<usize>,
    /// Whether it has been all round an odd number of times.
    parity: RuntimeCell<u32>,
    #[cube(comptime)]
    slots: usize,
}

#[cube]
impl Turn {
    fn first(#[comptime] slots: usize) -> Turn {
        Turn { slot: RuntimeCell::<usize>::new(0usize), parity: RuntimeCell::<u32>::new(0u32), slots }
    }

    fn advance(&self) {
        let is_last = self.slot.read() == self.slots - 1;
        self.parity.store(self.parity.read() ^ u32::cast_from(is_last));
        self.slot.store(select(is_last, 0usize, self.slot.read() + 1));
    }
}

#[cube]
pub fn producer_mainloop<K: Sink, A: Numeric, B: Numeric, S: Numeric, L: Size, R: Size>(
    output: &mut Output<K>,
    factors: &Factors<A, B, S, L, R>,
    schedule: &Schedule,
    #[comptime] p: Partitioning,
    #[comptime] load: Load,
) {
    let (shapes, slots) = (comptime![(factors.lhs.shape, factors.rhs.shape)], comptime![load.stages()]);
    let left = Stage::<S, L>::new(comptime![shapes.0], load).start();
    let right = Stage::<S, R>::new(comptime![shapes.1], load).start();
    let bytes = comptime![(shapes.0.bytes(), shapes.1.bytes())];
    let (full, empty) = (Barriers::new(slots, 1usize), Barriers::new(slots, comptime![p.planes()]));
    let (plane, turn) = (uniform_plane(), Turn::first(slots));
    sync_cube();

    if plane < comptime![p.planes()] {
        for nth in range_stepped(CUBE_POS, schedule.cubes, CUBE_COUNT) {
            let (job, mut tile) = (schedule.job_of_cube(nth), WgmmaTile::zeroed(plane, p));
            let mut last = 0usize;
            for step in job.first..job.end {
                let slot = turn.slot.read();
                full.wait(slot, turn.parity.read());
                tile.start_step((left + (slot * bytes.0) as u32, right + (slot * bytes.1) as u32), shapes);
                wait_for_steps(1usize);
                if step > job.first && lane() == 0 {
                    empty.arrive(last);
                }
                sync_plane();
                last = slot;
                turn.advance();
            }
            wait_for_steps(0usize);
            if lane() == 0 {
                empty.arrive(last);
            }
            sync_plane();
            WgmmaTile::store::<K>(&mut tile, output, &job);
        }
    } else if lane() == 0 {
        let (lhs, rhs) = (factors.lhs.box_map(), factors.rhs.box_map());
        for nth in range_stepped(CUBE_POS, schedule.cubes, CUBE_COUNT) {
            let job = schedule.job_of_cube(nth);
            for step in job.first..job.end {
                let (slot, k) = (turn.slot.read(), step * comptime![p.k.tile()]);
                empty.wait(slot, turn.parity.read() ^ 1);
                full.expect(slot, comptime![bytes.0 + bytes.1]);
                let rows = Corner { slab: lhs.slab(job.batch), free: job.m, k };
                let columns = Corner { slab: rhs.slab(job.batch), free: job.n, k };
                lhs.copy(&rows, left + (slot * bytes.0) as u32, full.address(slot), comptime![shapes.0]);
                rhs.copy(&columns, right + (slot * bytes.1) as u32, full.address(slot), comptime![shapes.1]);
                turn.advance();
            }
        }
    }
}
