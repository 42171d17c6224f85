//! The product of two operands of FP8 codes, on the matrix instructions that take them.

mod codes;
mod family;
#[cfg(all(test, feature = "cuda-cpp"))]
mod tests;

pub use codes::Codes;
use cubecl::prelude::*;
pub use family::Fp8Family;
use half::f16;

use super::Product;
use super::kernel::{Blueprint, prepare};
use crate::tile::{
    Executor, Factors, Fp8, Fp8Scales, Fp8ScalesLaunch, Hardware, IS_NATIVE, Instruction, Job, MmaTile, Output,
    ReadOnly, Refusal, ScaledTile, Schedule, ShortSums, Sink, Stretch, WgmmaTile, producer_mainloop, staged_mainloop,
    uniform_plane,
};

impl Product {
    pub const FP8: &str = "fp8-matmul";

    /// Both have the same batch and the same terms, and schemes that [`Fp8::of`] accepts.
    pub fn of_codes(executor: &Executor, [lhs, rhs]: [Codes; 2]) -> Result<Self, Refusal> {
        let operands = [lhs.pairs(executor)?, rhs.pairs(executor)?];
        let (fp8_scales, [lhs, rhs]) = (Some(Box::new([lhs.quantization, rhs.quantization])), operands);
        Ok(Self { fp8_scales, ..Self::of_operands(Self::FP8, lhs, rhs) })
    }

    pub(super) fn fp8(&self) -> Option<Fp8> {
        self.fp8_scales.as_ref().map(|it| Fp8([it[0].scheme, it[1].scheme]))
    }

    pub(super) fn scales_argument(&self, hardware: &Hardware) -> Option<Fp8ScalesLaunch> {
        let ([lhs, rhs], space) = (self.fp8_scales.as_deref().filter(|_| IS_NATIVE)?, self.space);
        let [left, right] =
            [(lhs, space.m), (rhs, space.n)].map(|(it, free)| it.scales_argument([free, 2 * space.k], hardware));
        Some(Fp8ScalesLaunch::new((lhs.scales_stored(hardware), 1), left, right, self.fp8()?))
    }
}

type Pairs<L, R> = Factors<f16, f16, f16, L, R>;

#[cube(launch, launch_unchecked, address_type = "dynamic")]
pub fn tile_fp8_product<K: Sink, L: Size, R: Size>(
    output: &mut Output<K>,
    factors: &Factors<f16, f16, f16, L, R>,
    scales: &mut ReadOnly<Fp8Scales>,
    schedule: &Schedule,
    #[comptime] blueprint: Blueprint,
) {
    let (p, load) = (comptime![blueprint.partitioning], comptime![blueprint.ring.load]);
    prepare(blueprint);
    if comptime![blueprint.has_producer] {
        producer_mainloop::<K, f16, f16, f16, L, R, Fp8Scales>(output, factors, &scales.inner, schedule, p, load);
    } else if !schedule.is_idle() {
        let job = schedule.job(0);
        if comptime![blueprint.instruction == Instruction::Wgmma] {
            multiply::<K, L, R, WgmmaTile>(
                WgmmaTile::zeroed(uniform_plane(), p),
                output,
                factors,
                scales,
                &job,
                blueprint,
            );
        } else {
            multiply::<K, L, R, MmaTile>(
                MmaTile::zeroed(p, comptime![factors.lhs.shape]),
                output,
                factors,
                scales,
                &job,
                blueprint,
            );
        }
    }
}

#[cube]
fn multiply<K: Sink, L: Size, R: Size, T: ShortSums>(
    sums: T,
    output: &mut Output<K>,
    factors: &Pairs<L, R>,
    scales: &mut ReadOnly<Fp8Scales>,
    job: &Job,
    #[comptime] blueprint: Blueprint,
) {
    let origins = scales.inner.origins::<T>(&sums, job, comptime![blueprint.partitioning]);
    let (mut tile, ring) = (ScaledTile::<T> { sums, origins }, comptime![blueprint.ring]);
    staged_mainloop::<f16, L, R, Pairs<L, R>, ReadOnly<Fp8Scales>, ScaledTile<T>>(
        factors,
        &mut tile,
        scales,
        &Stretch::of(job),
        ring,
    );
    T::store::<K>(&mut tile.sums, output, job);
}
