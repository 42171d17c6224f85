use cubecl::prelude::*;

use crate::tile::{
    Factors, FragmentTile, Instruction, Load, MmaTile, MultiplyAdd, Optional, Output, Partitioning, Planes,
    RegisterTile, Ring, Schedule, Scratch, Sink, StagedLoader, Stretch, direct_mainloop,
};

/// What is compiled into the kernel. Extents, strides and split counts are not.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Blueprint {
    pub partitioning: Partitioning,
    pub instruction: Instruction,
    pub ring: Ring,
    pub planes: Planes,
}

#[cube(launch, launch_unchecked, address_type = "dynamic")]
pub fn tile_product<K: Sink, A: Numeric, B: Numeric, S: Numeric, L: Size, R: Size>(
    output: &mut Output<K>,
    factors: &Factors<A, B, S, L, R>,
    scratch: &mut Optional<Scratch<S>>,
    schedule: &Schedule,
    #[comptime] blueprint: Blueprint,
    #[define(A, B, S)] _types: [ElemType; 3],
) {
    if CUBE_POS >= schedule.cubes {
        terminate!();
    }
    let (p, ring) = (comptime![blueprint.partitioning], comptime![blueprint.ring]);

    for nth in 0..schedule.jobs() {
        let job = schedule.job(nth);
        let stretch = Stretch::of(&job);
        if comptime![blueprint.instruction == Instruction::Mma] {
            let mut tile = MmaTile::zeroed(p, comptime![factors.lhs.shape], comptime![scratch.is_some]);
            factors.mainloop::<(), MmaTile>(&mut tile, &mut (), &stretch, &mut scratch.value, ring);
            tile.store::<K>(output, &job);
        } else if comptime![blueprint.instruction == Instruction::Matrix] {
            let mut tile = FragmentTile::zeroed(p, comptime![blueprint.planes]);
            factors.staged_mainloop::<(), FragmentTile, StagedLoader<A, L>, StagedLoader<B, R>>(
                &mut tile,
                &mut (),
                &stretch,
                &mut scratch.value,
                ring,
            );
            tile.store::<K>(output, &job);
        } else {
            let mut tile = RegisterTile::zeroed(p);
            if comptime![ring.load == Load::Direct] {
                direct_mainloop::<Factors<A, B, S, L, R>, MultiplyAdd>(&mut tile, factors, &job);
            } else {
                factors.staged_mainloop::<(), RegisterTile, StagedLoader<A, L>, StagedLoader<B, R>>(
                    &mut tile,
                    &mut (),
                    &stretch,
                    &mut scratch.value,
                    ring,
                );
            }
            tile.store::<K>(output, &job);
        }
        output.close(schedule, &job);
    }
}
