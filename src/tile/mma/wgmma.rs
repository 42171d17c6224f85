//! A plane's sums under `wgmma`.

use cubecl::prelude::*;

use super::{Mma, ProductTile, ShortSums, StepScales, write_line};
use crate::tile::epilogue::{Line, Sink};
use crate::tile::layout::Fp8;
use crate::tile::pipeline::{Stage, Step};
use crate::tile::plan::{
    BANK_ROW_BYTES, GROUP_PLANES, LINE_BYTES, Partitioning, Patch, SWIZZLE_PERIOD_BYTES, StageShape,
};
use crate::tile::ptx::{
    BoxMap, LANES, add_parts, clear_sums, descriptor, lane, publish_to_async_proxy, shared_address, start_step,
    store_patch, wait_for_boxes, wait_for_steps,
};
use crate::tile::split_k::{Job, Output};

/// The sums lie in the registers that [`declare_sums`](crate::tile::ptx::declare_sums) named. Each group of planes has a
/// band of the tile's rows, of which an instruction takes 64.
#[derive(CubeType)]
pub struct WgmmaTile {
    plane: usize,
    #[cube(comptime)]
    partitioning: Partitioning,
}

/// The plane's number, from a shuffle. A compiler then knows that all its units have the same, and keeps the descriptors
/// in the registers that they share.
#[cube]
pub fn uniform_plane() -> usize {
    plane_shuffle(UNIT_POS / LANES as u32, 0u32) as usize
}

#[cube]
impl WgmmaTile {
    pub fn zeroed(plane: usize, #[comptime] p: Partitioning) -> WgmmaTile {
        clear_sums(p);
        WgmmaTile { plane, partitioning: p }
    }

    /// Describes what the plane reads of the slots at these shared addresses.
    pub fn descriptors(&self, slots: (u32, u32), #[comptime] shapes: (StageShape, StageShape)) -> (u64, u64) {
        let p = comptime![self.partitioning];
        let band = comptime![shapes.0.chunks_before(GROUP_PLANES * p.m.units * p.m.registers, 0)];
        let left = descriptor(slots.0, (self.plane / GROUP_PLANES * band) as u32, comptime![shapes.0]);
        (left, descriptor(slots.1, 0u32, comptime![shapes.1]))
    }

    /// Returns once the step that is due has been multiplied.
    fn multiply<S: Numeric, L: Size, R: Size>(
        &self,
        lhs: &Stage<S, L>,
        rhs: &Stage<S, R>,
        #[comptime] fp8: Option<Fp8>,
    ) {
        let shapes = comptime![(lhs.shape, rhs.shape)];
        let slots = self.descriptors((lhs.start() + lhs.reading() as u32, rhs.start() + rhs.reading() as u32), shapes);
        start_step(slots.0, slots.1, comptime![self.partitioning], shapes, fp8);
        wait_for_steps(0usize);
    }

    /// Adds a finished step of FP8 to the sums.
    pub fn add_scaled(&self, scales: &StepScales) {
        #[unroll]
        for fragment in 0..comptime![self.partitioning.m.registers * self.partitioning.n.registers] {
            add_parts(fragment, scales.of_fragment(fragment));
        }
    }

    /// The row in the cube's tile at which the plane's `nth` fragment down starts.
    fn top(&self, nth: usize) -> usize {
        let p = comptime![self.partitioning];
        let band = self.plane / GROUP_PLANES * p.m.registers + nth;
        (band * GROUP_PLANES + self.plane % GROUP_PLANES) * p.m.units
    }

    fn corner(&self, nth: usize, #[comptime] patch: Patch) -> (usize, usize) {
        let across = comptime![self.partitioning.n.tile() / patch.columns];
        (self.top(nth / across / 2) + nth / across % 2 * patch.rows, nth % across * patch.columns)
    }

    /// Each plane passes its sums through its own patch of shared memory, so that it writes whole rows of the cache. The
    /// loop stays rolled, so that a fused epilogue is compiled for one patch only.
    fn write_lines<K: Sink>(&self, output: &mut Output<K>, job: &Job) {
        let (p, width) = (comptime![self.partitioning], comptime![output.format.width]);
        let patch = comptime![Patch::of_wgmma(&p)];
        let (count, size) =
            (comptime![2 * p.m.registers * p.n.tile() / patch.columns], comptime![patch.cells() / width]);
        let lines = comptime![patch.rows * patch.columns / width];
        let patches = Shared::<[Line]>::new_aligned_slice(comptime![size * p.planes()], 16usize);
        let own = &patches[self.plane * size..(self.plane + 1) * size];
        let first = shared_address::<Line>(own) + first_pair(patch) as u32;
        for turn in 0..count {
            #[unroll]
            for nth in 0..count {
                if turn == nth {
                    store_patch(first, nth, p, patch, false);
                }
            }
            sync_plane();
            let corner = self.corner(turn, patch);
            #[unroll(width > 1)]
            for nth in 0..comptime![lines.div_ceil(LANES)] {
                let line = nth * LANES + lane();
                if comptime![lines >= LANES] || line < lines {
                    write_line::<K>(output, job, own, corner, line, patch);
                }
            }
            sync_plane();
        }
    }

    /// Each plane fills one box while TMA adds its other one to the accumulator.
    fn add_boxes(&self, accumulator: &BoxMap<f32>, job: &Job) {
        let p = comptime![self.partitioning];
        let patch = comptime![Patch::of_box(&p)];
        let boxes = Shared::<[u32]>::new_aligned_slice(
            comptime![2 * p.planes() * SWIZZLE_PERIOD_BYTES / 4],
            SWIZZLE_PERIOD_BYTES,
        );
        let own = shared_address::<u32>(boxes.inner_ref()) + (self.plane * 2 * SWIZZLE_PERIOD_BYTES) as u32;
        let (plain, chunks) = (first_pair(patch), comptime![patch.columns * 4 / LINE_BYTES]);
        let first = (plain ^ (plain / BANK_ROW_BYTES % chunks * LINE_BYTES)) as u32;
        #[unroll]
        for nth in 0..comptime![2 * p.m.registers * p.n.tile() / patch.columns] {
            let (source, corner) =
                (own + comptime![(nth % 2 * SWIZZLE_PERIOD_BYTES) as u32], self.corner(nth.runtime(), patch));
            store_patch(source + first, nth, p, patch, true);
            publish_to_async_proxy();
            wait_for_boxes(0usize);
            sync_plane();
            if lane() == 0 {
                accumulator.add(job.matrix, (job.m + corner.0, job.n + corner.1), source);
            }
            sync_plane();
        }
        wait_for_boxes(0usize);
        sync_plane();
    }
}

/// The bytes of a patch before a lane's first two sums.
#[cube]
fn first_pair(#[comptime] patch: Patch) -> usize {
    (lane() / 4 * patch.pitch + lane() % 4 * 2) * 4
}

#[cube]
impl<S: Numeric, L: Size, R: Size> Mma<(), Stage<S, L>, Stage<S, R>> for WgmmaTile {
    fn add_step(tile: &mut Self, _context: &mut (), lhs: &Stage<S, L>, rhs: &Stage<S, R>, _step: &Step) {
        tile.multiply::<S, L, R>(lhs, rhs, comptime![None]);
    }
}

#[cube]
impl ShortSums for WgmmaTile {
    fn corner_of_fragment(tile: &Self, down: usize) -> (usize, usize) {
        (tile.top(down), 0usize.runtime())
    }

    fn add_scaled_step<S: Numeric, L: Size, R: Size>(
        tile: &mut Self,
        lhs: &Stage<S, L>,
        rhs: &Stage<S, R>,
        scales: &StepScales,
    ) {
        tile.multiply::<S, L, R>(lhs, rhs, comptime![Some(scales.fp8)]);
        tile.add_scaled(scales);
    }
}

#[cube]
impl ProductTile for WgmmaTile {
    fn store<K: Sink>(tile: &mut Self, output: &mut Output<K>, job: &Job) {
        if comptime![output.boxes.is_some] {
            tile.add_boxes(output.boxes.value.as_ref().unwrap(), job);
        } else {
            tile.write_lines::<K>(output, job);
        }
    }
}
