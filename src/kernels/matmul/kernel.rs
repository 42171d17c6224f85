use cubecl::prelude::*;

use crate::tile::{
    Arithmetic, Factors, FragmentTile, IS_NATIVE, Instruction, Job, Load, Mma, MmaTile, MultiplyAdd, Output,
    Overlapping, Partitioning, Planes, ProductTile, QuantizedFactors, RegisterTile, Ring, Schedule, Sink, Stage,
    Staged, Stretch, WgmmaTile, declare_sums, direct_mainloop, producer_mainloop, staged_mainloop, uniform_plane,
};

/// What is compiled into the kernel. Extents, strides and split counts are not.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Blueprint {
    pub partitioning: Partitioning,
    pub instruction: Instruction,
    pub ring: Ring,
    pub planes: Planes,
    pub has_producer: bool,
}

/// What a kernel that may be staged does before anything else.
#[cube]
pub fn prepare(#[comptime] blueprint: Blueprint) {
    if comptime![IS_NATIVE && blueprint.instruction == Instruction::Wgmma] {
        declare_sums(comptime![blueprint.partitioning]);
    }
}

#[cube(launch, launch_unchecked, address_type = "dynamic")]
pub fn tile_product<K: Sink, A: Numeric, B: Numeric, S: Numeric, L: Size, R: Size>(
    output: &mut Output<K>,
    factors: &Factors<A, B, S, L, R>,
    schedule: &Schedule,
    #[comptime] blueprint: Blueprint,
    #[define(A, B, S)] _types: [ElemType; 3],
) {
    prepare(blueprint);
    if comptime![IS_NATIVE && blueprint.has_producer] {
        let (p, load) = (comptime![blueprint.partitioning], comptime![blueprint.ring.load]);
        producer_mainloop::<K, A, B, S, L, R, Overlapping>(output, factors, &Overlapping {}, schedule, p, load);
    } else {
        multiply::<K, S, L, R, Factors<A, B, S, L, R>, MultiplyAdd>(output, factors, schedule, blueprint);
    }
}

#[cube(launch, launch_unchecked, address_type = "dynamic")]
pub fn tile_quantized_product<K: Sink, A: Numeric, S: Numeric, L: Size, R: Size>(
    output: &mut Output<K>,
    factors: &QuantizedFactors<A, S, L>,
    schedule: &Schedule,
    #[comptime] blueprint: Blueprint,
    #[define(A, S)] _types: [ElemType; 2],
) {
    prepare(blueprint);
    multiply::<K, S, L, R, QuantizedFactors<A, S, L>, MultiplyAdd>(output, factors, schedule, blueprint);
}

#[cube]
fn multiply<K: Sink, S: Numeric, L: Size, R: Size, F: Staged<S, L, R>, Direct: Arithmetic<F>>(
    output: &mut Output<K>,
    factors: &F,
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
            multiply_staged::<K, S, L, R, F>(output, factors, &job, has_steps, blueprint);
        }
        output.close(schedule, &job);
    }
}

#[cube]
pub fn multiply_staged<K: Sink, S: Numeric, L: Size, R: Size, F: Staged<S, L, R>>(
    output: &mut Output<K>,
    factors: &F,
    job: &Job,
    has_steps: bool,
    #[comptime] blueprint: Blueprint,
) {
    let (p, ring) = (comptime![blueprint.partitioning], comptime![blueprint.ring]);
    if comptime![IS_NATIVE && blueprint.instruction == Instruction::Wgmma] {
        let mut tile = WgmmaTile::zeroed(uniform_plane(), p);
        sum_and_store::<K, S, L, R, F, WgmmaTile>(&mut tile, output, factors, job, has_steps, ring);
    } else if comptime![IS_NATIVE && blueprint.instruction == Instruction::Mma] {
        let shapes = F::shapes(factors);
        let mut tile = MmaTile::zeroed(p, comptime![shapes.0]);
        sum_and_store::<K, S, L, R, F, MmaTile>(&mut tile, output, factors, job, has_steps, ring);
    } else if comptime![IS_NATIVE && blueprint.instruction == Instruction::Matrix] {
        let mut tile = FragmentTile::zeroed(p, comptime![blueprint.planes]);
        sum_and_store::<K, S, L, R, F, FragmentTile>(&mut tile, output, factors, job, has_steps, ring);
    } else {
        let mut tile = RegisterTile::zeroed(p);
        sum_and_store::<K, S, L, R, F, RegisterTile>(&mut tile, output, factors, job, has_steps, ring);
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
    job: &Job,
    has_steps: bool,
    #[comptime] ring: Ring,
) {
    let stretch = Stretch::of(job);
    if has_steps {
        staged_mainloop::<S, L, R, F, (), T>(factors, tile, &mut (), &stretch, ring);
    }
    T::store::<K>(tile, output, job);
}
