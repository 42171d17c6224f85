//! The mainloop in which one plane only loads, by TMA, and the others only multiply, by `wgmma`.
//!
//! They meet at no barrier of the cube. Each slot has a barrier that says that it is full, and one that says that it is
//! empty. A cube takes one job after another, so the producer loads the next tile while the last one is stored.

use cubecl::prelude::*;

use super::{Factors, Fp8Scales, ProductTile, WgmmaTile, uniform_plane};
use crate::tile::epilogue::Sink;
use crate::tile::layout::Fp8;
use crate::tile::pipeline::Stage;
use crate::tile::plan::{Load, Partitioning, StageShape};
use crate::tile::ptx::{Barriers, Corner, in_slot, lane, start_step, wait_for_steps};
use crate::tile::split_k::{Job, Output, Schedule};

/// The ring, and where one side has got to in it.
#[derive(CubeType)]
pub struct Pipe {
    /// The shared address of each operand's first slot.
    left: u32,
    right: u32,
    full: Barriers,
    empty: Barriers,
    slot: RuntimeCell<usize>,
    /// Whether this side has been all round an odd number of times.
    parity: RuntimeCell<u32>,
    #[cube(comptime)]
    slots: usize,
    #[cube(comptime)]
    shapes: (StageShape, StageShape),
    #[cube(comptime)]
    partitioning: Partitioning,
}

/// What the planes that multiply do with the steps of a job.
#[cube]
pub trait Consumer: CubeType {
    fn consume(consumer: &Self, tile: &WgmmaTile, pipe: &Pipe, job: &Job);
}

#[cube]
pub fn producer_mainloop<K: Sink, A: Numeric, B: Numeric, S: Numeric, L: Size, R: Size, C: Consumer>(
    output: &mut Output<K>,
    factors: &Factors<A, B, S, L, R>,
    consumer: &C,
    schedule: &Schedule,
    #[comptime] p: Partitioning,
    #[comptime] load: Load,
) {
    let (shapes, slots) = (comptime![(factors.lhs.shape, factors.rhs.shape)], comptime![load.stages()]);
    let pipe = Pipe {
        left: Stage::<S, L>::new(comptime![shapes.0], load).start(),
        right: Stage::<S, R>::new(comptime![shapes.1], load).start(),
        full: Barriers::new(slots, 1usize),
        empty: Barriers::new(slots, comptime![p.planes()]),
        slot: RuntimeCell::<usize>::new(0usize),
        parity: RuntimeCell::<u32>::new(0u32),
        slots,
        shapes,
        partitioning: p,
    };
    let plane = uniform_plane();
    sync_cube();

    if plane < comptime![p.planes()] {
        for nth in range_stepped(CUBE_POS, schedule.cubes, CUBE_COUNT) {
            let (job, mut tile) = (schedule.job_of_cube(nth), WgmmaTile::zeroed(plane, p));
            C::consume(consumer, &tile, &pipe, &job);
            WgmmaTile::store::<K>(&mut tile, output, &job);
        }
    } else if lane() == 0 {
        let (lhs, rhs) = (factors.lhs.box_map(), factors.rhs.box_map());
        for nth in range_stepped(CUBE_POS, schedule.cubes, CUBE_COUNT) {
            let job = schedule.job_of_cube(nth);
            for step in job.first..job.end {
                let (slot, targets, k) = (pipe.slot.read(), pipe.addresses(), step * comptime![p.k.tile()]);
                pipe.empty.wait(slot, pipe.parity.read() ^ 1);
                pipe.full.expect(slot, comptime![shapes.0.bytes() + shapes.1.bytes()]);
                let rows = Corner { slab: lhs.slab(job.batch), free: job.m, k };
                let columns = Corner { slab: rhs.slab(job.batch), free: job.n, k };
                lhs.copy(&rows, targets.0, pipe.full.address(slot), comptime![shapes.0]);
                rhs.copy(&columns, targets.1, pipe.full.address(slot), comptime![shapes.1]);
                pipe.advance();
            }
        }
    }
}

#[cube]
impl Pipe {
    fn addresses(&self) -> (u32, u32) {
        let (slot, bytes) = (self.slot.read(), comptime![(self.shapes.0.bytes(), self.shapes.1.bytes())]);
        (self.left + (slot * bytes.0) as u32, self.right + (slot * bytes.1) as u32)
    }

    fn first_slots(&self, tile: &WgmmaTile) -> (u64, u64) {
        tile.descriptors((self.left, self.right), comptime![self.shapes])
    }

    /// Waits for the next step to arrive, and starts to multiply it.
    fn start_step(&self, first_slots: (u64, u64), #[comptime] fp8: Option<Fp8>) {
        let (slot, shapes) = (self.slot.read(), comptime![self.shapes]);
        self.full.wait(slot, self.parity.read());
        let (left, right) =
            (in_slot(first_slots.0, slot, comptime![shapes.0]), in_slot(first_slots.1, slot, comptime![shapes.1]));
        start_step(left, right, comptime![self.partitioning], shapes, fp8);
    }

    /// If `is_due`, tells the producer that this plane is done with a slot.
    fn release(&self, slot: usize, is_due: bool) {
        if is_due && lane() == 0 {
            self.empty.arrive(slot);
        }
        sync_plane();
    }

    fn advance(&self) {
        let is_last = self.slot.read() == self.slots - 1;
        self.parity.store(self.parity.read() ^ u32::cast_from(is_last));
        self.slot.store(select(is_last, 0usize, self.slot.read() + 1));
    }
}

/// Starts each step before the last one has ended, so that the tensor cores never wait.
#[derive(CubeType)]
pub struct Overlapping {}

#[cube]
impl Consumer for Overlapping {
    fn consume(_consumer: &Self, tile: &WgmmaTile, pipe: &Pipe, job: &Job) {
        let first_slots = pipe.first_slots(tile);
        let mut last = 0usize;
        for step in job.first..job.end {
            pipe.start_step(first_slots, comptime![None]);
            wait_for_steps(1usize);
            pipe.release(last, step > job.first);
            last = pipe.slot.read();
            pipe.advance();
        }
        wait_for_steps(0usize);
        pipe.release(last, true);
    }
}

/// A group of planes waits for each step and scales it, while another group's step keeps the tensor cores busy.
#[cube]
impl Consumer for Fp8Scales {
    fn consume(consumer: &Self, tile: &WgmmaTile, pipe: &Pipe, job: &Job) {
        let p = comptime![pipe.partitioning];
        let (origins, first_slots) = (consumer.origins::<WgmmaTile>(tile, job, p), pipe.first_slots(tile));
        for step in job.first..job.end {
            let scales = consumer.of_step(&origins, step * comptime![p.k.tile()]);
            pipe.start_step(first_slots, comptime![Some(consumer.fp8)]);
            wait_for_steps(0usize);
            pipe.release(pipe.slot.read(), true);
            tile.add_scaled(&scales);
            pipe.advance();
        }
    }
}
