//! From a problem to a plan: a generated space, a cost model, timing, and a stored choice.

mod bucket;
mod cost;
mod digest;
mod folds;
mod pick;
mod rank;
mod space;
mod store;
#[cfg(test)]
mod tests;
mod trial;
mod tuner;

pub use rank::Candidate;
pub use tuner::{Attempt, Declined, Rival, Tuner};
#[cfg(test)]
pub use {bucket::bucket, rank::is_trusted, rank::rank};

use cubecl::client::Client;

use crate::kernels::matmul::{Launch, Product};
use crate::report::{Family, Signature};
use crate::tile::{Destination, Element, Hardware, Plan, Refusal, Rows, merge_into_rows};

/// A problem of any kernel family, as the tuner needs it.
pub trait Tunable: Sync {
    fn signature(&self) -> Signature;

    /// The rows, columns and type of the result that [`Self::run`] writes.
    fn result(&self) -> ([usize; 2], Element);

    /// Whether these operands take `plan`'s own path, so that running it says something of the plan.
    fn exercises(&self, plan: &Plan) -> bool;

    /// Replaces `result` with the bare result, and touches nothing else.
    fn run(&self, client: &Client, hardware: &Hardware, plan: Plan, result: &Rows) -> Result<(), Refusal>;
}

impl Tunable for Product {
    fn signature(&self) -> Signature {
        Signature {
            operation: "matmul",
            family: Family::Product,
            element: self.element(),
            space: self.space,
            along_k: [&self.lhs, &self.rhs].map(|it| it.projection.runs_along_k()),
        }
    }

    fn result(&self) -> ([usize; 2], Element) {
        ([self.space.batch * self.space.m, self.space.n], self.element())
    }

    fn exercises(&self, plan: &Plan) -> bool {
        self.suits(plan.load)
    }

    fn run(&self, client: &Client, hardware: &Hardware, plan: Plan, result: &Rows) -> Result<(), Refusal> {
        merge_into_rows(&Launch::new(client, hardware, self, plan)?, result, Destination::Replace)
    }
}
