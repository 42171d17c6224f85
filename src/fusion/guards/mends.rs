//! Single operations that Burn's GPU kernels get wrong in any layout. None of them joins a fused trace.

use burn::backend::DType;
use burn::backend::ops::FloatTensorOps;
use burn_cubecl::CubeBackend;
use burn_cubecl::kernel::untile;
use burn_ir::{BaseOperationIr, InterpolateModeIr, ModuleOperationIr, NumericOperationIr, OperationIr};

use crate::bridge::max_pool::max_pool;
use crate::bridge::quantized::flipped;
use crate::bridge::resizing::resizing_gradient;
use crate::bridge::top_k::top_k;
use crate::bridge::{element, element_wise};
use crate::fusion::context::{Context, Outcome, peek, scalar, shape};
use crate::fusion::graph::{self, Op, Operand};
use crate::kernels::element_wise::Function;
use crate::kernels::formula::Binary;
use crate::kernels::max_pool::Windows;
use crate::kernels::resizing::Filter;
use crate::tune::Tuner;

/// Whether it is computed here, or in f32.
pub fn is_mended(operation: &OperationIr) -> bool {
    Mend::of(operation).is_some() || accumulates_in_half(operation)
}

/// Whether Burn's kernel keeps a running sum or product in a half type, where it stalls or overflows.
pub fn accumulates_in_half(operation: &OperationIr) -> bool {
    use {ModuleOperationIr::*, NumericOperationIr::*};
    let accumulates = match operation {
        OperationIr::NumericFloat(_, numeric) => matches!(numeric, CumSum(_) | CumProd(_)),
        OperationIr::Module(module) => matches!(
            module,
            AvgPool1d(_)
                | AvgPool2d(_)
                | AvgPool1dBackward(_)
                | AvgPool2dBackward(_)
                | AdaptiveAvgPool1d(_)
                | AdaptiveAvgPool2d(_)
                | AdaptiveAvgPool3d(_)
                | AdaptiveAvgPool1dBackward(_)
                | AdaptiveAvgPool2dBackward(_)
                | AdaptiveAvgPool3dBackward(_)
                | MaxPool1dWithIndicesBackward(_)
                | MaxPool2dWithIndicesBackward(_)
                | InterpolateBackward(_)
                | CtcLoss(_)
                | CtcLossBackward(_)
        ),
        _ => false,
    };
    accumulates && operation.outputs().any(|it| matches!(it.dtype, DType::F16 | DType::BF16))
}

enum Mend<'a> {
    /// Burn's top-k misplaces results along any axis but the last, skips NaN, and gives −inf the index −1.
    TopK { dim: usize, has_values: bool, index_type: Option<DType> },
    /// Burn's pooling skips NaN, and gives a window of −inf the least finite number and an index outside it.
    MaxPool([Windows; 2]),
    /// Burn's function is wrong for some arguments. This holds its second operand.
    ElementWise(Function, Operand),
    /// Burn cannot flip a quantized tensor.
    FlipCodes(&'a [usize]),
    /// Burn has the gradient of only nearest-neighbour resizing. This holds whether the corners are aligned.
    ResizingGradient(Filter, bool),
}

impl<'a> Mend<'a> {
    fn of(operation: &'a OperationIr) -> Option<Self> {
        use {ModuleOperationIr::*, NumericOperationIr::*, OperationIr as Ir};
        macro_rules! side {
            ($it:ident $([$nth:expr])?) => {
                Windows {
                    taps: $it.kernel_size$([$nth])?,
                    stride: $it.stride$([$nth])?,
                    padding: $it.padding$([$nth])?,
                    dilation: $it.dilation$([$nth])?,
                }
            };
        }
        if let Op::ElementWise(graph::Function::Binary(Binary::Mended(function)), operands) = Op::of(operation) {
            return Some(Self::ElementWise(function, operands[1]));
        }
        Some(match operation {
            Ir::NumericFloat(_, numeric) | Ir::NumericInt(_, numeric) => match numeric {
                TopK(it) => Self::TopK { dim: it.axis, has_values: true, index_type: None },
                ArgTopK(it) => Self::TopK { dim: it.axis, has_values: false, index_type: Some(it.out.dtype) },
                TopKWithIndices(it) => {
                    Self::TopK { dim: it.dim, has_values: true, index_type: Some(it.out_indices.dtype) }
                }
                _ => return None,
            },
            Ir::Module(MaxPool1d(it)) => Self::MaxPool([Windows::SINGLE, side!(it)]),
            Ir::Module(MaxPool1dWithIndices(it)) => Self::MaxPool([Windows::SINGLE, side!(it)]),
            Ir::Module(MaxPool2d(it)) => Self::MaxPool([side!(it[0]), side!(it[1])]),
            Ir::Module(MaxPool2dWithIndices(it)) => Self::MaxPool([side!(it[0]), side!(it[1])]),
            Ir::Module(InterpolateBackward(it)) => match it.options.mode {
                InterpolateModeIr::Bilinear => Self::ResizingGradient(Filter::Linear, it.options.align_corners),
                InterpolateModeIr::Bicubic => Self::ResizingGradient(Filter::Cubic, it.options.align_corners),
                _ => return None,
            },
            Ir::BaseFloat(BaseOperationIr::Flip(it)) if matches!(it.input.dtype, DType::QFloat(_)) => {
                Self::FlipCodes(&it.axes)
            }
            _ => return None,
        })
    }
}

/// `None` leaves the operation to Burn.
pub fn compute(operation: &OperationIr, context: &Context) -> Option<Outcome> {
    let mend = Mend::of(operation)?;
    let operand = |nth: usize| peek(context, operation.inputs().nth(nth)?).map(untile);
    let (input, extents) = (operand(0)?, shape(context, operation.outputs().next()?));
    let tuner = Tuner::of(&input.client);
    let results = match mend {
        Mend::TopK { dim, has_values, index_type } => {
            top_k(&tuner, &input, dim, extents[dim], index_type.unwrap_or(DType::U32)).map(|[values, indices]| {
                has_values.then_some(values).into_iter().chain(index_type.and(Some(indices))).collect()
            })
        }
        Mend::MaxPool(windows) => {
            max_pool(&tuner, &input, windows, extents, operation.outputs().nth(1).map(|it| it.dtype))
        }
        Mend::ElementWise(function, second) => {
            let (ones, dtype) = (vec![1; extents.rank()].into(), input.dtype.into());
            let second = match second {
                Operand::Scalar(it) => CubeBackend::float_full(ones, scalar(context, it)?.into(), &input.device, dtype),
                _ => operand(operation.inputs().count() - 1)?,
            };
            (second.dtype == input.dtype).then_some(())?;
            element_wise::apply(&tuner, function, [&input, &second], extents).map(|it| vec![it])
        }
        Mend::ResizingGradient(filter, aligns_corners) => {
            let upstream = operand(1).filter(|it| element(it.dtype, input.dtype).is_ok())?;
            resizing_gradient(&tuner, &upstream, extents, (filter, aligns_corners)).map(|it| vec![it])
        }
        Mend::FlipCodes(axes) => Ok(vec![flipped(input, axes)]),
    };
    Some(results.map_err(|refusal| refusal.to_string()))
}
