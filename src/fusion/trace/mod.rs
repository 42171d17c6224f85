//! Keeps from Burn's trace engine the layouts that it misreads, in tile kernels and in its own.

mod binder;
mod gelu;
mod inputs;

pub use binder::{Bound, bind};
use burn::backend::DType;
use burn_ir::{BaseOperationIr, CatOpIr, FloatOperationIr, IntOperationIr, NumericOperationIr, OperationIr, ShapeOpIr};
pub use gelu::{Constants, halved_first};
pub use inputs::{densify_indices, with_mended_inputs};

use super::mends::is_mended;

/// In a queue's relative shapes, this id stands for an extent of 1.
pub const ONE: usize = 0;

/// The operation on a tensor's layout that this is, whatever the tensor holds.
pub fn as_base(operation: &OperationIr) -> Option<&BaseOperationIr> {
    match operation {
        OperationIr::BaseFloat(base) | OperationIr::BaseInt(base) | OperationIr::BaseBool(base) => Some(base),
        _ => None,
    }
}

pub fn is_product(operation: &OperationIr) -> bool {
    matches!(
        operation,
        OperationIr::Float(_, FloatOperationIr::Matmul(_)) | OperationIr::Int(IntOperationIr::Matmul(_))
    )
}

/// A reshape to the same shape.
pub fn is_alias(operation: &OperationIr) -> bool {
    matches!(operation, OperationIr::BaseFloat(BaseOperationIr::Reshape(it)) if it.input.shape == it.out.shape)
}

/// A sum or a mean of single values as an [alias](is_alias), which launches nothing and breaks no fusion. Autodiff makes
/// one for the gradient of each sum along a dimension.
pub fn simplified(operation: &OperationIr) -> OperationIr {
    use NumericOperationIr::{Mean, MeanDim, Sum, SumDim, SumDims};
    let is_sum =
        matches!(operation, OperationIr::NumericFloat(_, Sum(_) | SumDim(_) | SumDims(_) | Mean(_) | MeanDim(_)));
    match operation.inputs().next().zip(operation.outputs().next()) {
        Some((input, out)) if is_sum && input.shape == out.shape && input.dtype == out.dtype => {
            OperationIr::BaseFloat(BaseOperationIr::Reshape(ShapeOpIr { input: input.clone(), out: out.clone() }))
        }
        _ => operation.clone(),
    }
}

/// A `cat` of one more position onto several.
pub fn as_append(operation: &OperationIr) -> Option<&CatOpIr> {
    let OperationIr::BaseFloat(BaseOperationIr::Cat(it)) = operation else { return None };
    let [cache, new] = &it.tensors[..] else { return None };
    let grows = cache.shape[it.dim] != ONE && new.shape[it.dim] == ONE && it.dim + 1 < cache.shape.rank();
    (grows && cache.dtype.is_float() && cache.dtype == new.dtype).then_some(it)
}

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
pub fn may_follow(operation: &OperationIr, earlier: &[OperationIr]) -> bool {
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
