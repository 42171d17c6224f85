//! Keeps from Burn's trace engine the layouts that it misreads, in tile kernels and in its own.

mod inputs;
mod lines;

use burn_ir::{BaseOperationIr, OperationIr};
pub use inputs::{densify_indices, with_mended_inputs};
pub use lines::{Lines, choose_lines, unify, widest_line};

/// The operation on a tensor's layout that this is, whatever the tensor holds.
pub fn as_base(operation: &OperationIr) -> Option<&BaseOperationIr> {
    match operation {
        OperationIr::BaseFloat(base) | OperationIr::BaseInt(base) | OperationIr::BaseBool(base) => Some(base),
        _ => None,
    }
}

/// Whether this view, if traced, would read an input a second time in another layout. The engine then forgets that
/// the input is broadcast, and finds it only if the trace is the kernel's first argument.
pub fn is_second_layout(operation: &OperationIr) -> bool {
    match as_base(operation) {
        Some(BaseOperationIr::Reshape(reshape)) => reshape.input.shape != reshape.out.shape,
        other => matches!(other, Some(BaseOperationIr::SwapDims(_))),
    }
}

/// Whether one of Burn's fusers may be given `operation` after `earlier`. Besides a [second layout](is_second_layout),
/// that rules out a tensor that was indexed, whose reduction panics the fuser.
pub fn may_follow(operation: &OperationIr, earlier: &[OperationIr]) -> bool {
    let indexes =
        |it: &OperationIr| matches!(as_base(it), Some(BaseOperationIr::Select(_) | BaseOperationIr::Gather(_)));
    let shares_an_input =
        |other: &OperationIr| other.inputs().any(|read| operation.inputs().any(|it| it.id == read.id));
    if is_second_layout(operation) {
        return !earlier.iter().any(shares_an_input);
    }
    let is_harmless = indexes(operation) || matches!(operation, OperationIr::Drop(_));
    is_harmless || !earlier.iter().any(|other| indexes(other) && shares_an_input(other))
}
