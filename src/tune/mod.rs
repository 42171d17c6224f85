//! From a problem to a plan: a generated space, a cost model, timing, and a stored choice.

mod attempt;
mod bucket;
mod cost;
mod digest;
mod pick;
mod problems;
mod rank;
mod recovery;
mod reductions;
mod space;
mod store;
#[cfg(test)]
mod tests;
mod trial;
mod tuner;

pub use attempt::{Attempt, Declined, confirm};
pub use rank::Candidate;
pub use tuner::{Rival, Tuner};
#[cfg(test)]
pub use {bucket::bucket, rank::check_merge, rank::is_trusted, rank::rank};

use cubecl::client::Client;

use crate::signature::Signature;
use crate::tile::{Element, Hardware, Plan, Refusal, Rows};

/// A problem of any kernel family, as the tuner needs it.
pub trait Tunable: Sync {
    fn signature(&self) -> Signature;

    /// The rows, columns and type of the result that [`Self::run`] writes.
    fn result(&self) -> ([usize; 2], Element);

    /// Whether these operands take `plan`'s own path, so that running it says something of the plan.
    fn exercises(&self, _plan: &Plan) -> bool {
        true
    }

    /// Why Burn's kernel is taken to be the faster until the two have been timed, if it is.
    fn defers(&self, _hardware: &Hardware) -> Option<&'static str> {
        None
    }

    /// Replaces `result` with the bare result, and touches nothing else.
    fn run(&self, client: &Client, hardware: &Hardware, plan: Plan, result: &Rows) -> Result<(), Refusal>;
}
