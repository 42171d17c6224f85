//! Which of the ranked plans runs before any has been timed.

use std::mem::discriminant;

use super::cost;
use super::rank::Candidate;
use crate::signature::Signature;
use crate::tile::{Hardware, Plan};
use crate::{Config, Determinism, Mode, Tune};

/// K is long from this multiple of the batch times the longer side of the result.
const LONG_K: usize = 32;
/// The model errs by about this much, so a smaller lead is not worth a compile. Neither is one of a few launches.
const WORTHWHILE_LEAD: f64 = 1.1;
const WORTHWHILE_LAUNCHES: u32 = 2;

/// `failed` did not run for this bucket, and `compiled` have run for those that [may drift to](may_drift_to) it.
pub fn untimed(
    ranked: &[Candidate],
    bucket: &Signature,
    hardware: &Hardware,
    config: &Config,
    failed: &[Plan],
    compiled: &[Plan],
) -> Option<Candidate> {
    // What stopped one plan is most likely in its instruction or its load path.
    let is_new = |plan: &Plan| failed.iter().all(|it| (it.instruction, it.load) != (plan.instruction, plan.load));
    let mut ranked: Vec<Candidate> = ranked.iter().copied().filter(|it| it.runs_untimed && is_new(&it.plan)).collect();

    // `force` is how a model is tried on split-K, even on a device that fills without it.
    let space = bucket.space;
    let is_long = space.k / LONG_K >= space.batch.saturating_mul(space.m.max(space.n));
    let is_atomic = |it: &Candidate| it.plan.merge.is_atomic();
    if config.mode == Mode::Force && is_long && ranked.iter().any(is_atomic) {
        ranked.retain(is_atomic);
    }

    let best = ranked.first()?;
    // History must not choose the order of a sum, nor a plan that no timing will replace.
    let may_reuse = config.determinism == Determinism::Off && config.tune == Tune::Lazy;
    let slowest = best.estimate.mul_f64(WORTHWHILE_LEAD) + WORTHWHILE_LAUNCHES * cost::launch(hardware);
    let mut close = ranked.iter().take_while(|it| may_reuse && it.estimate <= slowest);
    Some(*close.find(|it| compiled.iter().any(|other| share_kernels(&it.plan, other))).unwrap_or(best))
}

/// Whether two buckets could be one operation of a model at two lengths, and so share an epilogue.
pub fn may_drift_to(from: &Signature, to: &Signature) -> bool {
    let (a, b) = (from.space, to.space);
    Signature { space: b, ..*from } == *to && (a.m == b.m || a.n == b.n || a.k == b.k)
}

/// Split counts are run-time values.
pub fn share_kernels(plan: &Plan, other: &Plan) -> bool {
    Plan { merge: other.merge, ..*plan } == *other && discriminant(&plan.merge) == discriminant(&other.merge)
}
