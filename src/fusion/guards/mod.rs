//! The one place that keeps Burn's kernels from what they get wrong. No operation reaches one of them but through here.

mod fusers;
mod gelu;
mod inputs;
mod mends;
mod unfused;
mod views;

use burn::backend::DType;
use burn_ir::{BaseOperationIr, IntOperationIr, NumericOperationIr, OperationIr};
pub use fusers::OnBurn;
pub use gelu::{Constants, halved_first};
pub use inputs::densify_indices;

use self::mends::is_mended;
use super::graph::{ONE, as_append, as_base};

/// Whether this view, if traced, would read an input a second time in another layout. The engine then forgets that
/// the input is broadcast, and finds it only if the trace is the kernel's first argument.
pub fn is_second_layout(operation: &OperationIr) -> bool {
    match as_base(operation) {
        Some(BaseOperationIr::Reshape(reshape)) => reshape.input.shape != reshape.out.shape,
        other => matches!(other, Some(BaseOperationIr::SwapDims(_))),
    }
}

/// Whether a device computes this in its operands' own type.
pub fn is_arithmetic(operation: &OperationIr) -> bool {
    use NumericOperationIr::{Add, AddScalar, Div, DivScalar, Mul, MulScalar, Sub, SubScalar};
    let OperationIr::NumericFloat(_, numeric) = operation else { return false };
    matches!(numeric, Add(_) | AddScalar(_) | Sub(_) | SubScalar(_) | Mul(_) | MulScalar(_) | Div(_) | DivScalar(_))
}

/// Whether tracing `operation` after `earlier` could lose a rounding to a half type. Shader compilers drop a
/// conversion to one that is followed by a conversion back, and they compute all but plain arithmetic in f32.
fn loses_a_rounding(operation: &OperationIr, earlier: &[OperationIr]) -> bool {
    let converts = |it: &OperationIr| {
        matches!(as_base(it), Some(BaseOperationIr::Cast(_)))
            || matches!(it, OperationIr::Int(IntOperationIr::IntoFloat(_)))
    };
    let mut halves = operation.inputs().filter(|it| matches!(it.dtype, DType::F16 | DType::BF16));
    !is_arithmetic(operation)
        && !matches!(operation, OperationIr::Drop(_))
        && halves.any(|input| {
            let maker = earlier.iter().find(|other| other.outputs().any(|it| it.id == input.id));
            maker.is_some_and(|maker| !is_arithmetic(maker) && (converts(maker) || converts(operation)))
        })
}

/// Whether any trace may hold `operation` after `earlier`.
pub fn is_traceable(operation: &OperationIr, earlier: &[OperationIr]) -> bool {
    !loses_a_rounding(operation, earlier) && as_append(operation).is_none() && !is_mended(operation)
}

/// Whether one of Burn's fusers may be given `operation` after `earlier`. Besides a [second layout](is_second_layout)
/// and what is not [traceable](is_traceable), that rules out a tensor that was indexed, whose reduction panics the fuser.
fn may_follow(operation: &OperationIr, earlier: &[OperationIr]) -> bool {
    let indexes =
        |it: &OperationIr| matches!(as_base(it), Some(BaseOperationIr::Select(_) | BaseOperationIr::Gather(_)));
    let shares_an_input =
        |other: &OperationIr| other.inputs().any(|read| operation.inputs().any(|it| it.id == read.id));
    // A product may read a matrix's codes itself, and a reshape of codes has a check of its own.
    let takes_codes =
        operation.inputs().any(|it| matches!(it.dtype, DType::QFloat(_)) && !matches!(operation, OperationIr::Drop(_)));
    let is_matrix = operation.inputs().any(|it| it.shape.iter().filter(|extent| **extent != ONE).count() > 1);
    if !is_traceable(operation, earlier)
        || (takes_codes && (as_base(operation).is_some() || (is_matrix && !earlier.is_empty())))
    {
        return false;
    }
    if is_second_layout(operation) {
        return !earlier.iter().any(shares_an_input);
    }
    let is_harmless = indexes(operation) || matches!(operation, OperationIr::Drop(_));
    is_harmless || !earlier.iter().any(|other| indexes(other) && shares_an_input(other))
}
