//! From a problem to a plan: a generated space, a cost model, timing, and a stored choice.

mod bucket;
mod cost;
mod digest;
mod pick;
mod rank;
mod space;
mod store;
#[cfg(test)]
mod tests;
mod trial;
mod tuner;

pub use rank::Candidate;
pub use tuner::{Attempt, Declined, Tuner};
#[cfg(test)]
pub use {bucket::bucket, rank::is_trusted, rank::rank};

use cubecl::client::Client;

use crate::kernels::matmul::{Launch, Product};
use crate::report::Signature;
use crate::tile::{Destination, Hardware, Plan, Refusal, Rows, merge_into_rows};

/// A problem of any kernel family, as the tuner needs it.
pub trait Tunable: Sync {
    fn signature(&self) -> Signature;

    /// Every kernel that might suit the problems of a bucket, with its cost apart from the merge.
    fn kernels(bucket: &Signature, hardware: &Hardware) -> Vec<(Plan, cost::Demand)>;

    /// Whether these operands take `plan`'s own path, so that running it says something of the plan.
    fn exercises(&self, plan: &Plan) -> bool;

    /// Replaces `result` with the bare result, and touches nothing else.
    fn run(&self, client: &Client, hardware: &Hardware, plan: Plan, result: &Rows) -> Result<(), Refusal>;
}

impl Tunable for Product {
    fn signature(&self) -> Signature {
        Signature {
            operation: "matmul",
            element: self.element(),
            space: self.space,
            along_k: [&self.lhs, &self.rhs].map(|it| it.projection.runs_along_k()),
        }
    }

    fn kernels(bucket: &Signature, hardware: &Hardware) -> Vec<(Plan, cost::Demand)> {
        let kernels = space::product_kernels(bucket, hardware).into_iter();
        kernels.filter_map(|plan| Some((plan, cost::product_step(bucket, &plan, hardware)?))).collect()
    }

    fn exercises(&self, plan: &Plan) -> bool {
        self.suits(plan.load)
    }

    fn run(&self, client: &Client, hardware: &Hardware, plan: Plan, result: &Rows) -> Result<(), Refusal> {
        merge_into_rows(&Launch::new(client, hardware, self, plan)?, result, Destination::Replace)
    }
}
