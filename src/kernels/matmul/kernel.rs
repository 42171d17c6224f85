use cubecl::prelude::*;

use crate::tile::{
    Arithmetic, Factors, FragmentTile, Instruction, Load, MmaTile, MultiplyAdd, Optional, Output, Partitioning, Planes,
    QuantizedFactors, RegisterTile, Ring, Schedule, Scratch, Sink, Staged, Stretch, direct_mainloop,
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
    multiply::<K, S, L, R, Factors<A, B, S, L, R>, MultiplyAdd>(output, factors, scratch, schedule, blueprint);
}

#[cube(launch, launch_unchecked, address_type = "dynamic")]
pub fn tile_quantized_product<K: Sink, A: Numeric, S: Numeric, L: Size, R: Size>(
    output: &mut Output<K>,
    factors: &QuantizedFactors<A, S, L>,
    scratch: &mut Optional<Scratch<S>>,
    schedule: &Schedule,
    #[comptime] blueprint: Blueprint,
    #[define(A, S)] _types: [ElemType; 2],
) {
    multiply::<K, S, L, R, QuantizedFactors<A, S, L>, MultiplyAdd>(output, factors, scratch, schedule, blueprint);
}

#[cube]
fn multiply<K: Sink, S: Numeric, L: Size, R: Size, F: Staged<S, L, R>, Direct: Arithmetic<F>>(
    output: &mut Output<K>,
    factors: &F,
    scratch: &mut Optional<Scratch<S>>,
    schedule: &Schedule,
    #[comptime] blueprint: Blueprint,
) {
    if CUBE_POS >= schedule.cubes {
        terminate!();
    }
    let (p, ring) = (comptime![blueprint.partitioning], comptime![blueprint.ring]);
    for nth in 0..schedule.jobs() {
        let job = schedule.job(nth);
        let stretch = Stretch::of(&job);
        if comptime![blueprint.instruction == Instruction::Mma] {
            let mut tile = MmaTile::zeroed(p, F::lhs_shape(factors), comptime![scratch.is_some]);
            F::mainloop::<(), MmaTile>(factors, &mut tile, &mut (), &stretch, &mut scratch.value, ring);
            tile.store::<K>(output, &job);
        } else if comptime![blueprint.instruction == Instruction::Matrix] {
            let mut tile = FragmentTile::zeroed(p, comptime![blueprint.planes]);
            F::mainloop::<(), FragmentTile>(factors, &mut tile, &mut (), &stretch, &mut scratch.value, ring);
            tile.store::<K>(output, &job);
        } else {
            let mut tile = RegisterTile::zeroed(p);
            if comptime![ring.load == Load::Direct] {
                direct_mainloop::<F, Direct>(&mut tile, factors, &job);
            } else {
                F::mainloop::<(), RegisterTile>(factors, &mut tile, &mut (), &stretch, &mut scratch.value, ring);
            }
            tile.store::<K>(output, &job);
        }
        output.close(schedule, &job);
    }
}
