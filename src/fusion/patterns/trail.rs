//! Which of the operations since a pattern's start are its own, and when the others may run.

use burn_ir::{BaseOperationIr, OperationIr, TensorId, TensorIr, TensorStatus};

use crate::fusion::segment::Turn;
use crate::fusion::trace::as_base;

/// A pattern spans no more operations, which bounds its kernel and the queue's wait.
const LONGEST: usize = 64;

#[derive(Clone, Default)]
pub struct Trail {
    turns: Vec<Turn>,
    pub own: Vec<OperationIr>,
    after: Vec<OperationIr>,
    /// How many operations make something whole.
    found: usize,
}

impl Trail {
    pub fn found(&self) -> &[Turn] {
        &self.turns[..self.found]
    }

    /// Notes that the operations up to its last own one are whole.
    pub fn mark(&mut self) {
        self.found = self.turns.iter().rposition(|it| *it == Turn::Own).map_or(0, |last| last + 1);
    }

    /// Takes back any mark that came after the own operation that made `tensor`.
    pub fn forget_from(&mut self, tensor: TensorId) {
        let nth = self.own.iter().position(|it| makes(it, tensor)).unwrap_or(0);
        let owns = self.turns.iter().enumerate().filter(|it| *it.1 == Turn::Own).take(nth);
        self.found = self.found.min(owns.last().map_or(0, |(position, _)| position + 1));
    }

    pub fn forget(&mut self) {
        self.found = 0;
    }

    /// The own operation that gave `tensor`.
    pub fn maker(&self, tensor: &TensorIr) -> Option<&OperationIr> {
        self.own.iter().find(|it| makes(it, tensor.id))
    }

    pub fn reads_a_result(&self, operation: &OperationIr) -> bool {
        operation.inputs().any(|it| self.maker(it).is_some())
    }

    /// Whether `operation` could be taken as its own. It cannot if it has to follow one that runs afterwards.
    pub fn adopt(&mut self, operation: &OperationIr) -> bool {
        let can = self.turns.len() < LONGEST && !must_follow(operation, &self.after);
        if can {
            self.turns.push(Turn::Own);
            self.own.push(operation.clone());
        }
        can
    }

    /// Whether `operation`, which is no step of the pattern, leaves it open. One that needs its results or ends its
    /// operands has to wait, which it does only if `may_wait`.
    pub fn pass(&mut self, operation: &OperationIr, may_wait: bool) -> bool {
        let follows_own = must_follow(operation, &self.own);
        let turn = match operation {
            _ if must_follow(operation, &self.after) => Turn::After,
            OperationIr::Drop(_) if follows_own => return self.adopt(operation),
            _ if follows_own => Turn::After,
            _ if costs_no_fusion(operation) => Turn::Before,
            _ => return false,
        };
        let goes_on = self.turns.len() < LONGEST && (turn == Turn::Before || may_wait);
        if goes_on {
            self.turns.push(turn);
            self.after.extend((turn == Turn::After).then(|| operation.clone()));
        }
        goes_on
    }
}

/// The results of `operations` that outlive them.
pub fn survivors(operations: &[OperationIr]) -> impl Iterator<Item = &TensorIr> {
    let is_ended = |result: &&TensorIr| operations.iter().any(|it| ended(it).any(|input| input.id == result.id));
    operations.iter().flat_map(OperationIr::outputs).filter(move |it| !is_ended(it))
}

fn makes(operation: &OperationIr, tensor: TensorId) -> bool {
    operation.outputs().any(|it| it.id == tensor)
}

fn ended(operation: &OperationIr) -> impl Iterator<Item = &TensorIr> {
    operation
        .inputs()
        .filter(move |it| it.status == TensorStatus::ReadWrite || matches!(operation, OperationIr::Drop(_)))
}

fn must_follow(operation: &OperationIr, earlier: &[OperationIr]) -> bool {
    earlier.iter().any(|other| {
        operation.inputs().any(|it| makes(other, it.id))
            || ended(operation).any(|it| other.inputs().any(|read| read.id == it.id))
    })
}

/// Whether it loses nothing by running apart from its neighbours. A cast of a vector is how half-precision models
/// prepare a norm's weight.
fn costs_no_fusion(operation: &OperationIr) -> bool {
    use BaseOperationIr::{Cast, Expand, Permute, Reshape, Slice, SwapDims};
    match as_base(operation) {
        Some(Reshape(_) | SwapDims(_) | Permute(_) | Expand(_) | Slice(_)) => true,
        Some(Cast(it)) => it.input.shape.rank() == 1,
        _ => matches!(operation, OperationIr::Init(_) | OperationIr::Drop(_)),
    }
}
