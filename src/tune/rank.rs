use std::time::Duration;

use super::cost::{self, Demand};
use super::{reductions, space};
use crate::Determinism;
use crate::kernels::custom;
use crate::signature::{Family, Signature};
use crate::tile::{Hardware, Instruction, Load, Merge, Plan, Refusal};

/// A plan that a device can run, with the cost model's guess at its time.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Candidate {
    /// The plan.
    pub plan: Plan,
    /// An estimate for the largest problem of the bucket. It orders plans, and is no measurement.
    pub estimate: Duration,
}

/// The plans for a bucket, best first. It is a pure function, so under `determinism` neither
/// timing nor history can choose the order of a sum.
pub fn rank(bucket: &Signature, hardware: &Hardware, determinism: Determinism) -> Vec<Candidate> {
    let candidate = |plan: Plan, demand: &Demand| {
        let estimate = Duration::from_secs_f64(cost::seconds(bucket, &plan, demand, hardware).min(1e9));
        Candidate { plan, estimate }
    };
    let kernels = match bucket.family {
        Family::RowReduction { .. } if determinism == Determinism::BatchInvariant => {
            let (plan, demand) = reductions::invariant(bucket, hardware);
            return vec![candidate(plan, &demand)];
        }
        Family::RowReduction { .. } => reductions::kernels(bucket, hardware),
        Family::Product | Family::Custom => {
            let kernels = space::product_kernels(bucket, hardware).into_iter();
            kernels.filter_map(|plan| Some((plan, cost::product_step(bucket, &plan, hardware)?))).collect()
        }
    };
    let mut ranked = Vec::new();
    for (kernel, demand) in kernels {
        for merge in space::merges(&kernel.partitioning, bucket, hardware) {
            let plan = Plan { merge, ..kernel };
            if keeps(determinism, &plan, bucket, hardware) && check_merge(&plan, bucket, hardware).is_ok() {
                ranked.push(candidate(plan, &demand));
            }
        }
    }
    ranked.sort_by_key(|candidate| candidate.estimate);
    ranked
}

/// Whether a bucket can take a plan whose tiles are known to fit the device.
pub fn check_merge(plan: &Plan, bucket: &Signature, hardware: &Hardware) -> Result<(), Refusal> {
    if let Family::RowReduction { combiner, adds, .. } = bucket.family {
        plan.check_reduction(combiner, hardware)?;
        Refusal::unless(adds || !matches!(plan.merge, Merge::Atomic(_)), "only a plain sum is merged atomically")?;
    }
    if bucket.family == Family::Custom {
        custom::check_plan(plan)?;
    }
    plan.check_grid(&bucket.space, bucket.element, hardware)
}

/// Whether a plan may run before its result has been compared with another's on this device. TMA
/// has never run, and stream-K's ordering between cubes only on a CPU's coherent memory.
pub fn is_trusted(plan: &Plan) -> bool {
    !matches!(plan.load, Load::Tma(_)) && !matches!(plan.merge, Merge::StreamK(_))
}

fn keeps(determinism: Determinism, plan: &Plan, bucket: &Signature, hardware: &Hardware) -> bool {
    match determinism {
        Determinism::Off => true,
        Determinism::Repeatable => !matches!(plan.merge, Merge::Atomic(_)),
        // One worker takes a cell's terms from first to last, with an instruction that only the
        // type selects. The tiles are then free to follow the batch, since they change no sum.
        Determinism::BatchInvariant => {
            let on_fragments = bucket.family == Family::Product && cost::favours_fragments(bucket.element, hardware);
            plan.merge == Merge::Whole
                && match plan.instruction {
                    Instruction::Matrix => on_fragments,
                    Instruction::Fma => !on_fragments && plan.partitioning.k.workers() == 1,
                }
        }
    }
}
