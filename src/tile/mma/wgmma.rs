//! A plane's sums under `wgmma`.

use cubecl::prelude::*;

use super::{Mma, ProductTile, write_line};
use crate::tile::epilogue::{Line, Sink};
use crate::tile::pipeline::{Stage, Step};
use crate::tile::plan::{GROUP_PLANES, Partitioning, Patch, StageShape};
use crate::tile::ptx::{LANES, clear_sums, descriptor, lane, shared_address, start_step, store_patch, wait_for_steps};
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

    /// Starts to add the step in the slots at these shared addresses.
    pub fn start_step(&self, slots: (u32, u32), #[comptime] shapes: (StageShape, StageShape)) {
        let p = comptime![self.partitioning];
        let band = comptime![shapes.0.chunks_before(GROUP_PLANES * p.m.units * p.m.registers, 0)];
        let left = descriptor(slots.0, (self.plane / GROUP_PLANES * band) as u32, comptime![shapes.0]);
        start_step(left, descriptor(slots.1, 0u32, comptime![shapes.1]), p, shapes);
    }
}

#[cube]
impl<S: Numeric, L: Size, R: Size> Mma<(), Stage<S, L>, Stage<S, R>> for WgmmaTile {
    fn add_step(tile: &mut Self, _context: &mut (), lhs: &Stage<S, L>, rhs: &Stage<S, R>, _step: &Step) {
        let slots = (lhs.start() + lhs.reading() as u32, rhs.start() + rhs.reading() as u32);
        tile.start_step(slots, comptime![(lhs.shape, rhs.shape)]);
        wait_for_steps(0usize);
    }
}

#[cube]
impl ProductTile for WgmmaTile {
    /// Each plane passes its sums through its own patch of shared memory, so that it writes whole rows of the cache. The
    /// loop stays rolled, so that a fused epilogue is compiled for one patch only.
    fn store<K: Sink>(tile: &mut Self, output: &mut Output<K>, job: &Job) {
        let (p, width) = (comptime![tile.partitioning], comptime![output.format.width]);
        let patch = comptime![Patch::of_wgmma(&p)];
        let (across, size) = (comptime![p.n.tile() / patch.columns], comptime![patch.cells() / width]);
        let (count, lines) = (comptime![2 * p.m.registers * across], comptime![patch.rows * patch.columns / width]);
        let patches = Shared::<[Line]>::new_aligned_slice(comptime![size * p.planes()], 16usize);
        let own = &patches[tile.plane * size..(tile.plane + 1) * size];
        let first = shared_address::<Line>(own) + ((lane() / 4 * patch.pitch + lane() % 4 * 2) * 4) as u32;
        let band = comptime![GROUP_PLANES * p.m.units];
        let top = tile.plane / GROUP_PLANES * comptime![band * p.m.registers] + tile.plane % GROUP_PLANES * p.m.units;
        for turn in 0..count {
            #[unroll]
            for nth in 0..count {
                if turn == nth {
                    store_patch(first, nth, p);
                }
            }
            sync_plane();
            let down = turn / across;
            let corner = (top + down / 2 * band + down % 2 * patch.rows, turn % across * patch.columns);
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
}
