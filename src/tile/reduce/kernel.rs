use cubecl::prelude::*;

use super::{Combiner, Finish, PartialState, Parts, Spot, TermFormat};
use crate::tile::layout::{AxisMap, Optional, ReadOnly};
use crate::tile::plan::{Partitioning, Place};
use crate::tile::split_k::{Job, Schedule};

/// What is compiled into a row reduction.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Blueprint {
    /// Its width is that of every line, and a unit's registers along `n` are one line's rows.
    pub partitioning: Partitioning,
    pub combiner: Combiner,
    pub along_k: bool,
    pub sweeps: bool,
    pub by_position: bool,
}

impl Blueprint {
    /// How many coordinates of `k` a line covers.
    fn depth(&self) -> usize {
        self.partitioning.width / self.partitioning.n.registers
    }

    pub fn units(&self) -> usize {
        self.partitioning.planes() * self.partitioning.units_per_plane()
    }

    pub fn shared_words(&self) -> usize {
        if self.partitioning.k.workers() == 1 {
            return 0;
        }
        self.units() * self.partitioning.n.registers * self.combiner.words()
    }
}

/// One trip along a row: it adds terms to the partial state, or uses the finished partial state to write results.
#[cube]
pub trait Pass: LaunchArg + CubeType + Sized + Send + Sync {
    fn visit(pass: &mut Self, spots: &Sequence<Spot>, state: &mut PartialState);
}

#[cube]
impl Pass for () {
    fn visit(_pass: &mut Self, _spots: &Sequence<Spot>, _state: &mut PartialState) {}
}

#[derive(CubeType, CubeLaunch)]
pub struct Layout {
    free: AxisMap,
    k: AxisMap,
    live_rows: Optional<ReadOnly<Box<[u32]>>>,
}

/// Reduces its rows from `terms`, or from `parts` if there are any; gives each partial state to `finish`;
/// and has `sweep` pass over its own stretch of the rows with it.
#[cube(launch, launch_unchecked, create_dummy_kernel, address_type = "dynamic")]
#[allow(clippy::too_many_arguments)]
pub fn tile_reduce<T: Pass, F: Finish, S: Pass>(
    _format: &TermFormat,
    finish: &mut F,
    terms: &mut T,
    sweep: &mut S,
    parts: &mut Optional<Parts>,
    layout: &Layout,
    schedule: &Schedule,
    #[comptime] blueprint: Blueprint,
) {
    if CUBE_POS >= schedule.cubes {
        terminate!();
    }
    let p = comptime![blueprint.partitioning];
    let cells = comptime![p.n.registers];
    let (job, place) = (schedule.job(0), Place::of_unit(p));
    let row = job.n + place.owner * cells;
    let inside = row < layout.free.extent;
    let mut is_live = inside;
    #[comptime]
    if let ComptimeOption::Some(starts) = &layout.live_rows.value {
        is_live &= row < starts.inner[1] as usize;
    }

    let mut state = PartialState::empty(comptime![blueprint.combiner]);
    if comptime![blueprint.combiner.words() > 0] {
        if is_live {
            #[comptime]
            match &mut parts.value {
                ComptimeOption::Some(parts) => {
                    parts.gather(&mut state, row, place.sharer, comptime![p.k.workers()].runtime(), cells);
                }
                ComptimeOption::None => {
                    row_mainloop::<T>(terms, &mut state, layout, &job, row, place.sharer, blueprint);
                    if comptime![blueprint.along_k] {
                        state.join_lanes(p.width);
                    }
                }
            }
        }
        if comptime![p.k.workers() > 1] {
            join_units(&mut state, place, blueprint);
        }
    }
    if inside {
        // Every split of a sweep has the whole partial state, and only the first hands it on.
        let leads = if comptime![blueprint.sweeps] { place.sharer + job.part == 0 } else { place.sharer == 0 };
        if leads {
            F::finish(finish, row, job.part, state, cells);
        }
        if comptime![blueprint.sweeps] {
            row_mainloop::<S>(sweep, &mut state, layout, &job, row, place.sharer, blueprint);
        }
    }
}

/// The workers that share rows take their lines in turn: whole steps unrolled, then what is left
/// of a ragged row line by line. So nothing is masked, and no spot is visited twice.
///
/// The loops test last, since lavapipe runs the rest of a body after its exit, shared loads included.
#[cube]
fn row_mainloop<P: Pass>(
    pass: &mut P,
    state: &mut PartialState,
    layout: &Layout,
    job: &Job,
    row: usize,
    worker: usize,
    #[comptime] blueprint: Blueprint,
) {
    let p = comptime![blueprint.partitioning];
    let turn = comptime![p.k.workers() * blueprint.depth()];
    let origin = layout.free.offset(row);
    let mut k = job.first * comptime![p.k.tile()] + worker * comptime![blueprint.depth()];
    #[unroll]
    for stage in 0..2usize {
        let lines = comptime![if stage == 0 { p.k.tile() / turn } else { 1 }];
        let steps = if comptime![stage == 0] { min(job.end, job.edge) } else { job.end };
        let end = min(steps * comptime![p.k.tile()], layout.k.extent);
        if k < end {
            loop {
                // A pass combines the spots of one visit before it adds them to the state.
                let together = comptime![if blueprint.by_position { 1 } else { lines }];
                #[unroll]
                for visit in 0..comptime![lines / together] {
                    let mut spots = Sequence::<Spot>::new();
                    #[unroll]
                    for nth in 0..together {
                        let at = k + (visit * together + nth) * turn;
                        let line = (origin + layout.k.offset(at)) / p.width;
                        spots.push(Spot { row, k: at, line, along_k: comptime![blueprint.along_k] });
                    }
                    P::visit(pass, &spots, state);
                }
                k += lines * turn;
                if k >= end {
                    break;
                }
            }
        }
    }
}

/// Gives each of the units that share rows the partial state of all of them, merged as a fixed tree.
#[cube]
fn join_units(state: &mut PartialState, place: Place, #[comptime] blueprint: Blueprint) {
    let p = comptime![blueprint.partitioning];
    let cells = comptime![p.n.registers];
    let mut shared = Shared::<[u32]>::new_slice(comptime![blueprint.shared_words()]);
    let steps = (comptime![blueprint.units()].runtime(), comptime![blueprint.units() * cells].runtime());
    let leader = place.owner * comptime![p.k.workers()];
    let mine = leader + place.sharer;
    state.store(&mut shared, mine, steps, cells);
    #[unroll]
    for level in 0..comptime![p.k.workers().ilog2() as usize] {
        let distance = comptime![p.k.workers() >> (level + 1)];
        sync_cube();
        if place.sharer < distance {
            let other = state.load(&shared, mine + distance, steps, cells);
            state.merge(other);
            state.store(&mut shared, mine, steps, cells);
        }
    }
    if comptime![blueprint.sweeps] {
        sync_cube();
        let whole = state.load(&shared, leader, steps, cells);
        state.replace(whole);
    }
}
