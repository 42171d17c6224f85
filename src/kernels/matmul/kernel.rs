use cubecl::prelude::*;

use crate::tile::{
    Factors, FragmentTile, Instruction, Load, MultiplyAdd, Output, Partitioning, RegisterTile, Schedule, Sink,
    StagedLoader, TmaLoader, direct_mainloop,
};

/// What is compiled into the kernel. Extents, strides and split counts are not.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Blueprint {
    pub partitioning: Partitioning,
    pub instruction: Instruction,
    pub load: Load,
    pub units: usize,
}

#[cube(launch, launch_unchecked, create_dummy_kernel, address_type = "dynamic")]
pub fn tile_product<K: Sink, A: Numeric, B: Numeric, S: Numeric, L: Size, R: Size>(
    output: &mut Output<K>,
    factors: &Factors<A, B, S, L, R>,
    schedule: &Schedule,
    #[comptime] blueprint: Blueprint,
    #[define(A, B, S)] _types: [ElemType; 3],
) {
    if CUBE_POS >= schedule.cubes {
        terminate!();
    }
    let (p, load, units) = (comptime![blueprint.partitioning], comptime![blueprint.load], comptime![blueprint.units]);
    let depth = comptime![p.k.tile()];

    for nth in 0..schedule.jobs() {
        let job = schedule.job(nth);
        if comptime![blueprint.instruction == Instruction::Matrix] {
            let mut tile = FragmentTile::zeroed(p, comptime![units / p.planes()]);
            if comptime![matches!(load, Load::Tma(_))] {
                factors.staged_mainloop::<FragmentTile, TmaLoader, TmaLoader>(&mut tile, &job, load, depth, units);
            } else {
                factors.staged_mainloop::<FragmentTile, StagedLoader<A, L>, StagedLoader<B, R>>(
                    &mut tile, &job, load, depth, units,
                );
            }
            tile.store::<K>(output, &job);
        } else {
            let mut tile = RegisterTile::zeroed(p);
            if comptime![load == Load::Direct] {
                direct_mainloop::<Factors<A, B, S, L, R>, MultiplyAdd>(&mut tile, factors, &job);
            } else {
                factors.staged_mainloop::<RegisterTile, StagedLoader<A, L>, StagedLoader<B, R>>(
                    &mut tile, &job, load, depth, units,
                );
            }
            tile.store::<K>(output, &job);
        }
        output.close(schedule, &job);
    }
}
