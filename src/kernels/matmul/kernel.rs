use cubecl::prelude::*;

use crate::tile::{
    Arithmetic, Factors, FragmentTile, IS_NATIVE, Instruction, Job, Load, Mma, MmaTile, MultiplyAdd, Optional, Output,
    Partitioning, Planes, ProductTile, QuantizedFactors, RegisterTile, Ring, Schedule, Scratch, Sink, Stage, Staged,
    Stretch, direct_mainloop, staged_mainloop,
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
    if schedule.is_idle() {
        terminate!();
    }
    for nth in 0..schedule.jobs() {
        let job = schedule.job(nth);
        let has_steps = if schedule.is_ragged() { job.first < job.end } else { true.runtime() };
        if comptime![blueprint.ring.load == Load::Direct] {
            let mut tile = RegisterTile::zeroed(comptime![blueprint.partitioning]);
            if has_steps {
                direct_mainloop::<F, Direct>(&mut tile, factors, &job);
            }
            RegisterTile::store::<K>(&mut tile, output, &job);
        } else {
            multiply_staged::<K, S, L, R, F>(output, factors, scratch, &job, has_steps, blueprint);
        }
        output.close(schedule, &job);
    }
}

#[cube]
pub fn multiply_staged<K: Sink, S: Numeric, L: Size, R: Size, F: Staged<S, L, R>>(
    output: &mut Output<K>,
    factors: &F,
    scratch: &mut Optional<Scratch<S>>,
    job: &Job,
    has_steps: bool,
    #[comptime] blueprint: Blueprint,
) {
    let (p, ring) = (comptime![blueprint.partitioning], comptime![blueprint.ring]);
    if comptime![IS_NATIVE && blueprint.instruction == Instruction::Mma] {
        let shapes = F::shapes(factors);
        let mut tile = MmaTile::zeroed(p, comptime![shapes.0], comptime![scratch.is_some]);
        sum_and_store::<K, S, L, R, F, MmaTile>(&mut tile, output, factors, scratch, job, has_steps, ring);
    } else if comptime![IS_NATIVE && blueprint.instruction == Instruction::Matrix] {
        let mut tile = FragmentTile::zeroed(p, comptime![blueprint.planes]);
        sum_and_store::<K, S, L, R, F, FragmentTile>(&mut tile, output, factors, scratch, job, has_steps, ring);
    } else {
        let mut tile = RegisterTile::zeroed(p);
        sum_and_store::<K, S, L, R, F, RegisterTile>(&mut tile, output, factors, scratch, job, has_steps, ring);
    }
}

#[cube]
fn sum_and_store<
    K: Sink,
    S: Numeric,
    L: Size,
    R: Size,
    F: Staged<S, L, R>,
    T: ProductTile + Mma<(), Stage<S, L>, Stage<S, R>>,
>(
    tile: &mut T,
    output: &mut Output<K>,
    factors: &F,
    scratch: &mut Optional<Scratch<S>>,
    job: &Job,
    has_steps: bool,
    #[comptime] ring: Ring,
) {
    let stretch = Stretch::of(job);
    if has_steps {
        staged_mainloop::<S, L, R, F, (), T>(factors, tile, &mut (), &stretch, &mut scratch.value, ring);
    }
    T::store::<K>(tile, output, job);
}
