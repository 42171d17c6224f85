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

/// Whether a trace would read an input a second time, in another layout. The engine then forgets that
/// the input is broadcast, and finds it only if the trace is the kernel's first argument.
pub fn is_second_layout(operation: &OperationIr) -> bool {
    match as_base(operation) {
        Some(BaseOperationIr::Reshape(reshape)) => reshape.input.shape != reshape.out.shape,
        other => matches!(other, Some(BaseOperationIr::SwapDims(_))),
    }
}
