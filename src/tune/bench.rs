//! What a search asks of a device, so that its policy can be tried on a simulated one.

use super::rank::Candidate;
use crate::tile::{Plan, Space};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Contender {
    Plan(Plan),
    Burn,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Setback {
    /// The contender does not run, or its result is wrong.
    Broken(String),
    /// Nothing was learnt: a timing came back empty, memory is short, or the operands would hide a mistake.
    Inconclusive,
    /// The device has been asked, and the host may not wait. The same step finds the answer in a later call.
    Pending,
}

/// One call's problem, on its own operands.
pub trait Bench {
    fn space(&self) -> Space;

    /// The bucket's plans that these operands exercise, best first.
    fn ranking(&mut self) -> Vec<Candidate>;

    /// Whether these operands exercise `plan`, and its self-checks pass. Those may have to run.
    fn admits(&mut self, plan: &Plan) -> Result<bool, Setback>;

    /// Runs a contender once, which compiles it. Burn's kernel tunes itself then.
    fn prepare(&mut self, contender: Contender) -> Result<(), Setback>;

    /// Whether the result of `plan` matches that of each of the `others`, which are compiled.
    fn compare(&mut self, plan: Plan, others: &[Plan]) -> Result<Vec<bool>, Setback>;

    /// The device's seconds for one run.
    fn time(&mut self, contender: Contender) -> Result<f64, Setback>;

    /// Whether answers come in a later call, so that contenders have to [race](Self::race).
    fn answers_later(&self) -> bool;

    /// The challenger's time over the champion's, both on one call's operands.
    fn race(&mut self, champion: Plan, challenger: Contender) -> Result<f64, Setback>;

    /// Waits until the device has run all that was launched, where the host may wait.
    fn drain(&mut self);
}
