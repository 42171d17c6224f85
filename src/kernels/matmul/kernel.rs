use cubecl::prelude::*;

use crate::tile::{
    FragmentTile, Input, Instruction, Load, Output, Partitioning, RegisterTile, Schedule, Sink, cube_index,
    direct_mainloop, staged_mainloop,
};

/// What is compiled into the kernel. Extents, strides and split counts are not.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Blueprint {
    pub partitioning: Partitioning,
    pub instruction: Instruction,
    pub load: Load,
    pub units: usize,
}

/// Operands are stored as `E`, staged as `S`, and read in lines of `L` and `R`.
#[cube(launch, launch_unchecked, create_dummy_kernel, address_type = "dynamic")]
pub fn tile_product<K: Sink, E: Numeric, S: Numeric, L: Size, R: Size>(
    output: &mut Output<K>,
    lhs: &Input<E, S, L>,
    rhs: &Input<E, S, R>,
    schedule: &Schedule,
    #[comptime] blueprint: Blueprint,
    #[define(E, S)] _types: [ElemType; 2],
) {
    if cube_index() >= schedule.cubes {
        terminate!();
    }
    let p = comptime![blueprint.partitioning];
    let load = comptime![blueprint.load];
    let units = comptime![blueprint.units];

    for nth in 0..schedule.jobs() {
        let job = schedule.job(nth);
        if comptime![blueprint.instruction == Instruction::Matrix] {
            let mut tile = FragmentTile::zeroed(p, comptime![units / p.planes()]);
            staged_mainloop::<FragmentTile, E, S, L, R>(&mut tile, lhs, rhs, &job, p, load, units);
            tile.store::<K>(output, &job);
        } else {
            let mut tile = RegisterTile::zeroed(p);
            if comptime![load == Load::Direct] {
                direct_mainloop::<E, S, L, R>(&mut tile, lhs, rhs, &job);
            } else {
                staged_mainloop::<RegisterTile, E, S, L, R>(&mut tile, lhs, rhs, &job, p, load, units);
            }
            tile.store::<K>(output, &job);
        }
        output.close(schedule, &job);
    }
}
