//! One operation on Burn's own kernel, kept from the operands that the kernel gets wrong.

use burn::backend::DType;
use burn_cubecl::kernel::{cast, untile};
use burn_cubecl::tensor::CubeTensor;
use burn_ir::{BaseOperationIr, FloatOperationIr, ModuleOperationIr, NumericOperationIr, OperationIr};

use super::{mends, views};
use crate::bridge::element;
use crate::bridge::layout::{compact, followed_by_zero, for_burns_convolution, for_burns_product, is_like_new};
use crate::fusion::context::{Context, conclude, held, peek, replace, shape, with_stand_ins};
use crate::fusion::graph::{as_base, is_product};
use crate::tile::Class;
use crate::tune::Tuner;

/// Runs the operation, and tells whether that launched one of Burn's kernels.
pub fn run(operation: &OperationIr, context: &mut Context, on_burn: impl FnOnce(&mut Context)) -> bool {
    use BaseOperationIr::{Cast, Empty, Expand, Permute, RepeatDim, Reshape, Slice, SwapDims, Unfold};
    let ours = views::compute(operation, context).or_else(|| mends::compute(operation, context));
    // The schedule frees what is dropped.
    if matches!(operation, OperationIr::Drop(_)) || ours.and_then(|it| conclude(context, operation, it)).is_some() {
        return false;
    }
    let memory = |context: &Context, tensor| {
        held(context, Option::into_iter(tensor)).next().map(|it| it.1.handle.memory.descriptor().id)
    };
    let before = memory(context, operation.inputs().next());
    guarded(operation, context, on_burn);
    match (operation, as_base(operation)) {
        (OperationIr::Init(_), _) | (_, Some(Empty(_) | Expand(_) | Permute(_) | SwapDims(_) | Unfold(_))) => false,
        (OperationIr::Custom(custom), _) if custom.id.starts_with("burn_tile::") => false,
        _ if operation.outputs().all(|it| shape(context, it).contains(&0)) => false,
        (_, Some(Reshape(_) | Slice(_) | RepeatDim(_) | Cast(_))) => {
            before != memory(context, operation.outputs().next())
        }
        _ => true,
    }
}

fn guarded(operation: &OperationIr, context: &mut Context, on_burn: impl FnOnce(&mut Context)) {
    match as_base(operation) {
        Some(BaseOperationIr::Scatter(it)) => with_stand_ins([&it.indices, &it.value], padded, context, on_burn),
        Some(BaseOperationIr::SelectAssign(it)) if it.value.shape.rank() == 1 => {
            with_stand_ins([&it.indices, &it.value], padded, context, on_burn);
        }
        _ if convolves(operation) => {
            let stand_in = |it: &CubeTensor| Some(for_burns_convolution(it.clone()));
            with_stand_ins(operation.inputs(), stand_in, context, on_burn);
        }
        _ if is_product(operation) => {
            for input in operation.inputs() {
                if let Some(factor) = peek(context, input).filter(is_unreadably_tiled) {
                    replace(context, input, untile(factor));
                }
            }
            with_stand_ins(operation.inputs(), for_burns_product, context, on_burn);
        }
        _ if mends::accumulates_in_half(operation) => in_f32(operation, context, on_burn),
        _ if reads_any_layout(operation) => on_burn(context),
        _ => with_stand_ins(operation.inputs(), |it| (!is_like_new(it)).then(|| compact(it, 1)), context, on_burn),
    }
}

/// Burn reads a storage-tiled factor only with matrix instructions.
fn is_unreadably_tiled(factor: &CubeTensor) -> bool {
    let lacks_fragments = |element| Tuner::of(&factor.client).hardware.fragments.iter().all(|it| it.0 != element);
    factor.meta.is_tiled() && element(factor.dtype, factor.dtype).is_ok_and(lacks_fragments)
}

/// Whether Burn's kernel is tested on every layout that is made here. Any other gets a dense copy, and so does a user's own.
fn reads_any_layout(operation: &OperationIr) -> bool {
    use {BaseOperationIr as Base, FloatOperationIr as Float, NumericOperationIr as Numeric, OperationIr as Ir};
    match operation {
        Ir::BaseFloat(base) | Ir::BaseInt(base) | Ir::BaseBool(base) => !matches!(
            base,
            Base::ScatterNd(_) | Base::GatherNd(_) | Base::All(_) | Base::Any(_) | Base::AllDim(_) | Base::AnyDim(_)
        ),
        Ir::NumericFloat(_, numeric) | Ir::NumericInt(_, numeric) => {
            use Numeric::*;
            matches!(
                numeric,
                Add(_)
                    | AddScalar(_)
                    | Sub(_)
                    | SubScalar(_)
                    | Mul(_)
                    | MulScalar(_)
                    | Div(_)
                    | DivScalar(_)
                    | Abs(_)
                    | Greater(_)
                    | GreaterElem(_)
                    | GreaterEqual(_)
                    | GreaterEqualElem(_)
                    | Lower(_)
                    | LowerElem(_)
                    | LowerEqual(_)
                    | LowerEqualElem(_)
                    | Clamp(_)
                    | Powi(_)
                    | PowiScalar(_)
                    | CumSum(_)
                    | CumProd(_)
                    | CumMin(_)
                    | CumMax(_)
            )
        }
        Ir::Float(_, float) => !matches!(float, Float::Cross(_) | Float::Quantize(_) | Float::GridSample2d(_)),
        Ir::Module(module) => {
            use ModuleOperationIr::*;
            matches!(
                module,
                AvgPool2d(_)
                    | AvgPool2dBackward(_)
                    | AdaptiveAvgPool2d(_)
                    | AdaptiveAvgPool2dBackward(_)
                    | MaxPool2dWithIndicesBackward(_)
                    | Interpolate(_)
                    | InterpolateBackward(_)
            )
        }
        Ir::Custom(custom) => custom.id.starts_with("burn_tile::"),
        Ir::Int(_) | Ir::Bool(_) | Ir::Init(_) | Ir::Drop(_) => true,
        Ir::Distributed(_) | Ir::Activation(_) => false,
    }
}

/// Burn's kernel takes its type from its operands, so it runs on f32 copies, and its results are rounded once.
fn in_f32(operation: &OperationIr, context: &mut Context, on_burn: impl FnOnce(&mut Context)) {
    let widened = |it: &CubeTensor| it.dtype.is_float().then(|| cast(it.clone(), DType::F32));
    with_stand_ins(operation.inputs(), widened, context, on_burn);
    for result in operation.outputs() {
        if let Some(wide) = peek(context, result) {
            replace(context, result, cast(wide, result.dtype));
        }
    }
}

/// Burn scatters a vector in one loop. Lavapipe runs a loop's body once more after its exit, and makes the loads that
/// all lanes share. So it takes what lies past the last index for one, loads from there, and the process crashes.
fn padded(tensor: &CubeTensor) -> Option<CubeTensor> {
    let is_at_risk = tensor.meta.rank() == 1 && Class::of(tensor.client.properties()) == Class::Cpu;
    is_at_risk.then(|| followed_by_zero(tensor))
}

fn convolves(operation: &OperationIr) -> bool {
    use ModuleOperationIr::*;
    matches!(
        operation,
        OperationIr::Module(
            Conv1d(_)
                | Conv1dXBackward(_)
                | Conv1dWeightBackward(_)
                | Conv2d(_)
                | Conv2dXBackward(_)
                | Conv2dWeightBackward(_)
                | Conv3d(_)
                | Conv3dXBackward(_)
                | Conv3dWeightBackward(_)
                | ConvTranspose1d(_)
                | ConvTranspose2d(_)
                | ConvTranspose3d(_)
                | ConvTranspose1dWeightBackward(_)
                | ConvTranspose2dWeightBackward(_)
                | ConvTranspose3dWeightBackward(_)
                | DeformableConv2d(_)
                | DeformableConv2dBackward(_)
        )
    )
}
