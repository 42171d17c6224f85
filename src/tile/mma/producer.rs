//! The mainloop in which one plane only loads, by TMA, and the others only multiply, by `wgmma`.
//!
//! They meet at no barrier of the cube. Each slot has a barrier that says that it is full, and one that says that it is
//! empty. A cube takes one job after another, so the producer loads the next tile while the last one is stored.

use cubecl::prelude::*;

use super::{Factors, Fp8Scales, ProductTile, WgmmaTile, uniform_plane};
use crate::tile::epilogue::Sink;
use crate::tile::pipeline::Stage;
use crate::tile::plan::{Load, Partitioning, StageShape};
use crate::tile::ptx::{Barriers, Corner, lane, wait_for_steps};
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

    /// Waits for the next step, and gives the addresses of its slots.
    fn arrival(&self) -> (u32, u32) {
        self.full.wait(self.slot.read(), self.parity.read());
        self.addresses()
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
        let mut last = 0usize;
        for step in job.first..job.end {
            tile.start_step(pipe.arrival(), comptime![pipe.shapes], comptime![None]);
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
        let origins = consumer.origins::<WgmmaTile>(tile, job, p);
        for step in job.first..job.end {
            let scales = consumer.of_step(&origins, step * comptime![p.k.tile()]);
            tile.start_step(pipe.arrival(), comptime![pipe.shapes], comptime![Some(consumer.fp8)]);
            wait_for_steps(0usize);
            pipe.release(pipe.slot.read(), true);
            tile.add_scaled(&scales);
            pipe.advance();
        }
    }
}
