use std::collections::BTreeSet;
use std::time::Duration;

use super::Family;
use super::cost::{self, Demand};
use crate::Determinism;
use crate::signature::Signature;
use crate::tile::{Class, Grid, Hardware, Instruction, Merge, Plan, Refusal};

/// A plan that a device can run, with the cost model's guess at its time.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Candidate {
    /// The plan.
    pub plan: Plan,
    /// An estimate for the largest problem of the bucket. It orders plans, and is no measurement.
    pub estimate: Duration,
    /// Whether it may run before its result has been compared with that of another plan on this device.
    pub runs_untimed: bool,
}

/// The plans for a bucket, best first. It is a pure function, so under `determinism` neither
/// timing nor history can choose the order of a sum.
pub fn rank(family: &dyn Family, bucket: &Signature, hardware: &Hardware, determinism: Determinism) -> Vec<Candidate> {
    let mut ranked = Vec::new();
    let mut consider = |plan: Plan, demand: &Demand| {
        let is_ordered = determinism == Determinism::Off || !plan.merge.is_atomic();
        if is_ordered && check_merge(family, &plan, bucket, hardware).is_ok() {
            let estimate = Duration::from_secs_f64(cost::seconds(bucket, &plan, demand, hardware).min(1e9));
            // Batch invariance gives up splitting, which is its price.
            let is_spread = determinism == Determinism::BatchInvariant || !leaves_device_idle(&plan, bucket, hardware);
            ranked.push(Candidate { plan, estimate, runs_untimed: is_spread && family.runs_untimed(&plan) });
        }
    };
    if determinism == Determinism::BatchInvariant {
        family.batch_invariant(bucket, hardware).iter().for_each(|(plan, demand)| consider(*plan, demand));
    } else if family.names_merges() {
        family.kernels(bucket, hardware).iter().for_each(|(plan, demand)| consider(*plan, demand));
    } else {
        for (kernel, demand) in family.kernels(bucket, hardware) {
            merges(&kernel, bucket, hardware).into_iter().for_each(|it| consider(kernel.with_merge(it), &demand));
        }
    }
    ranked.sort_by_key(|candidate| candidate.estimate);
    ranked
}

/// Whether each unit walks a long sum while half of the device or more has nothing to do. Such a plan is far off if the
/// cost model errs at all.
fn leaves_device_idle(plan: &Plan, bucket: &Signature, hardware: &Hardware) -> bool {
    // A shorter one is over in about the time of the launch that would merge its parts.
    let long = if hardware.class == Class::Gpu { 1 << 12 } else { 1 << 17 };
    let (grid, k) = (Grid::new(&bucket.space, plan), plan.partitioning.k);
    let workers = if plan.instruction == Instruction::Fma { k.workers() } else { 1 };
    2 * grid.cubes <= hardware.processors && grid.share * k.tile() / workers > long
}

/// Whether a bucket can take a plan whose tiles are known to fit the device.
pub fn check_merge(family: &dyn Family, plan: &Plan, bucket: &Signature, hardware: &Hardware) -> Result<(), Refusal> {
    family.check(plan, hardware)?;
    plan.check_grid(&bucket.space, bucket.element, hardware)
}

/// The merges to try with a kernel: none, those that give each processor a whole number of cubes,
/// and on a CPU those whose stretch of both operands stays in a cache from one tile to the next.
fn merges(kernel: &Plan, bucket: &Signature, hardware: &Hardware) -> Vec<Merge> {
    let (space, partitioning) = (&bucket.space, &kernel.partitioning);
    let (tiles, steps) = (partitioning.tiles(space), partitioning.steps(space));
    let fills = [1, 2, 4, 8, 16].map(|each| each * hardware.processors);
    let mut splits = fills.map(|cubes| cubes / tiles).to_vec();
    if hardware.class == Class::Cpu && tiles > space.batch {
        let operands = (space.m + space.n).saturating_mul(space.k).saturating_mul(bucket.element.bytes());
        splits.extend([128 << 10, 512 << 10, 2 << 20].map(|cache| operands / cache));
    }
    let splits: BTreeSet<usize> = splits.into_iter().map(|count| count.min(steps)).filter(|it| *it > 1).collect();
    let split = splits.into_iter().flat_map(|count| {
        [Merge::Atomic(count), Merge::Workspace(count)]
            .into_iter()
            .chain(kernel.has_producer().then_some(Merge::TmaAtomic(count)))
    });
    // Cubes that stream can share a tile only between its steps.
    let is_evened = |cubes: &usize| steps > 1 && !tiles.is_multiple_of(*cubes) && *cubes < tiles.saturating_mul(steps);
    let streamed = fills.into_iter().take(3).filter(is_evened);
    [Merge::Whole].into_iter().chain(split).chain(streamed.map(Merge::StreamK)).collect()
}
