//! The loops over a job's steps, one for each way of loading.

use cubecl::prelude::barrier::Barrier;
use cubecl::prelude::*;

use super::RegisterTile;
use crate::tile::pipeline::{Input, Reader, Stage, StagedLoader};
use crate::tile::plan::{Load, Partitioning};
use crate::tile::split_k::Job;

/// Sums that take their terms from stages.
#[cube]
pub trait Sums: CubeType + Sized {
    fn add_step<S: Numeric, L: Size, R: Size>(tile: &mut Self, lhs: &Stage<S, L>, rhs: &Stage<S, R>, slot: usize);
}

/// Each unit reads its own values. No memory is shared and no unit waits, which suits an operand
/// that is read once.
#[cube]
pub fn direct_mainloop<E: Numeric, S: Numeric, L: Size, R: Size>(
    tile: &mut RegisterTile,
    lhs: &Input<E, S, L>,
    rhs: &Input<E, S, R>,
    job: &Job,
) {
    let p = comptime![tile.partitioning];
    let depth = comptime![p.k.tile()];
    let readers = (
        Reader::new::<E, S, L>(lhs, job, job.m + tile.place.m, p.m, p),
        Reader::new::<E, S, R>(rhs, job, job.n + tile.place.n, p.n, p),
    );
    // The test comes last because lavapipe runs the rest of a loop's body after its exit, with every
    // lane off, and still makes the loads that all lanes share. Those would pass the end of `k`.
    let end = min(job.end, job.edge);
    let mut step = job.first;
    if step < end {
        loop {
            tile.add_direct::<E, S, L, R>(lhs, rhs, &readers, step * depth, false);
            step += 1;
            if step == end {
                break;
            }
        }
    }
    if job.end > job.edge {
        tile.add_direct::<E, S, L, R>(lhs, rhs, &readers, job.edge * depth, true);
    }
}

/// The cube loads each step once, into shared memory. A job has at least one step.
#[cube]
pub fn staged_mainloop<T: Sums, E: Numeric, S: Numeric, L: Size, R: Size>(
    tile: &mut T,
    lhs: &Input<E, S, L>,
    rhs: &Input<E, S, R>,
    job: &Job,
    #[comptime] p: Partitioning,
    #[comptime] load: Load,
    #[comptime] units: usize,
) {
    let slots = comptime![load.stages()];
    let mut left = Stage::<S, L>::new(comptime![lhs.shape], slots);
    let mut right = Stage::<S, R>::new(comptime![rhs.shape], slots);
    let depth = comptime![p.k.tile()];

    if comptime![matches!(load, Load::Tma(_))] {
        tma_mainloop::<T, E, S, L, R>(tile, lhs, rhs, &mut left, &mut right, job, depth, slots);
    } else {
        let mut to_left = StagedLoader::<E, L>::new::<S>(lhs, job, job.m, units);
        let mut to_right = StagedLoader::<E, R>::new::<S>(rhs, job, job.n, units);
        // Turn `step` loads that step while it computes the one before.
        for step in job.first..job.end + 1 {
            let more = step < job.end;
            if step < min(job.end, job.edge) {
                to_left.issue::<S>(lhs, step * depth, false);
                to_right.issue::<S>(rhs, step * depth, false);
            } else if more {
                to_left.issue::<S>(lhs, step * depth, true);
                to_right.issue::<S>(rhs, step * depth, true);
            }
            if step > job.first {
                T::add_step::<S, L, R>(tile, &left, &right, (step - 1) % slots);
            }
            if comptime![slots == 1] {
                sync_cube();
            }
            if more {
                to_left.commit::<S>(&mut left, step % slots);
                to_right.commit::<S>(&mut right, step % slots);
            }
            sync_cube();
        }
    }
}

/// One unit keeps the accelerator `slots - 1` steps ahead. Each slot's barrier completes a phase
/// when its bytes have landed, and the cube meets before a slot is asked for again.
#[cube]
#[allow(clippy::too_many_arguments)]
fn tma_mainloop<T: Sums, E: Numeric, S: Numeric, L: Size, R: Size>(
    tile: &mut T,
    lhs: &Input<E, S, L>,
    rhs: &Input<E, S, R>,
    left: &mut Stage<S, L>,
    right: &mut Stage<S, R>,
    job: &Job,
    #[comptime] depth: usize,
    #[comptime] slots: usize,
) {
    let element_bytes = S::size();
    let bytes = comptime![((lhs.shape.elements() + rhs.shape.elements()) * element_bytes) as u32];
    let landed = Shared::<[Barrier]>::new_slice(slots);
    if UNIT_POS == 0 {
        #[unroll]
        for slot in 0..slots {
            landed[slot].init_manual(1u32);
        }
        sync_async_proxy_shared();
    }
    let steps = job.end - job.first;
    let ahead = comptime![slots - 1];
    for turn in 0..steps + ahead {
        sync_cube();
        if UNIT_POS == 0 && turn < steps {
            let slot = turn % slots;
            let k = (job.first + turn) * depth;
            landed[slot].arrive_and_expect_tx(1u32, bytes);
            left.request::<E>(lhs, &landed[slot], slot, job.batch, job.m, k);
            right.request::<E>(rhs, &landed[slot], slot, job.batch, job.n, k);
        }
        if turn >= ahead {
            let due = turn - ahead;
            landed[due % slots].wait_parity((due / slots % 2) as u32);
            T::add_step::<S, L, R>(tile, &*left, &*right, due % slots);
        }
    }
}
