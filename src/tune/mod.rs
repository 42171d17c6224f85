//! From a problem to a plan, for any family of kernels: ranking, timing, and a stored choice.

mod attempt;
mod bench;
mod budget;
mod challengers;
mod checks;
pub mod cost;
mod deferred;
#[cfg(test)]
mod device_tests;
mod digest;
mod duel;
mod entry;
pub mod graphs;
mod pick;
mod probe;
mod process;
mod rank;
#[cfg(not(target_family = "wasm"))]
mod recovery;
mod search;
#[cfg(test)]
mod simulated;
mod store;
mod survey;
#[cfg(test)]
mod tests;
mod trial;
mod tuner;
mod turn;
mod usage;

use std::sync::Arc;

pub use attempt::{Attempt, confirm};
pub use budget::Tuning;
pub use process::{Request, is_requested, tuning};
pub use rank::Candidate;
#[cfg(test)]
pub use rank::{check_merge, rank};
#[cfg(not(target_family = "wasm"))]
pub use recovery::recover_store;
pub use tuner::Tuner;

use self::cost::Demand;
use crate::signature::Signature;
use crate::tile::{Element, Executor, Hardware, IS_NATIVE, Path, Plan, Readback, Refusal, Rows};

/// Runs Burn's own kernel into a result.
pub type Rival<'a> = &'a (dyn Fn(&Rows) -> Result<(), Refusal> + Sync);

/// None in a browser, where Burn runs any kernel until its own tuning ends, and does not tell when that is. A page then
/// carries Burn's kernel only if its own code needs it.
pub fn rival(on_burn: &(impl Fn(&Rows) -> Result<(), Refusal> + Sync)) -> Option<Rival<'_>> {
    if IS_NATIVE { Some(on_burn) } else { None }
}

/// The plans of a kernel, and what they cost. The rest of this module knows kernels only through it.
pub trait Family: Send + Sync {
    /// Every unsplit plan worth ranking, with what one step of it asks. The tuner tries each with every merge.
    fn kernels(&self, bucket: &Signature, hardware: &Hardware) -> Vec<(Plan, Demand)>;

    /// Whether those plans come with their own merges, so that no other is tried.
    fn names_merges(&self) -> bool {
        false
    }

    /// The plans, with their merges, under which a row's bits do not depend on its batch.
    fn batch_invariant(&self, bucket: &Signature, hardware: &Hardware) -> Vec<(Plan, Demand)>;

    /// What the kernel asks of a plan beyond [`Plan::check`].
    fn check(&self, plan: &Plan, hardware: &Hardware) -> Result<(), Refusal>;

    /// Lists the load paths and merges that may run once their self-check has passed, so that a new one has to win a
    /// timing first.
    fn runs_untimed(&self, plan: &Plan) -> bool;

    /// The [name](Path::kernel) of its self-checks, if the product's do not vouch for it.
    fn checked_as(&self) -> &'static str {
        ""
    }

    /// All that its picks may take on this device.
    fn paths(&self, hardware: &Hardware) -> Vec<Path> {
        hardware.paths()
    }

    /// Launches `path` on a small problem whose exact result the host knows.
    fn self_check(&self, _executor: &Executor, path: Path) -> Result<Readback<()>, Refusal> {
        Err(Refusal::Missing(format!("self-check for `{path}`")))
    }
}

/// A problem of any family, as the tuner needs it.
pub trait Tunable: Sync {
    fn signature(&self) -> Signature;

    /// The same for all problems of one signature.
    fn family(&self) -> Arc<dyn Family>;

    /// The rows, columns and type of the result that [`Self::run`] writes.
    fn result(&self) -> ([usize; 2], Element);

    /// Whether these operands take `plan`'s own path, so that running it says something of the plan.
    fn exercises(&self, _plan: &Plan) -> bool {
        true
    }

    /// How many additions lie behind one cell, whose order two plans may take differently.
    fn additions(&self) -> usize {
        self.signature().space.k
    }

    /// Whether programs usually run it on an operand that has left the caches since the last call.
    fn has_cold_operand(&self) -> bool {
        false
    }

    /// Replaces `result` with the bare result, and touches nothing else.
    fn run(&self, executor: &Executor, plan: Plan, result: &Rows) -> Result<(), Refusal>;
}
