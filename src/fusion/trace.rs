//! Keeps from Burn's trace engine the layouts that it misreads, in tile kernels and in its own.

use std::collections::BTreeMap;

use burn_cubecl::fusion::CubeFusionHandle;
use burn_cubecl::kernel::into_contiguous;
use burn_cubecl_fusion::engine::launch::runner::{Vectorization, VectorizationAxis, VectorizationHandle};
use burn_cubecl_fusion::engine::launch::vectorization::Vect;
use burn_cubecl_fusion::engine::trace::FuseTrace;
use burn_cubecl_fusion::optim::elemwise::ElemwiseRunner;
use burn_fusion::stream::Context;
use burn_ir::{BaseOperationIr, OperationIr, TensorId, TensorIr};
use burn_std::Metadata;
use burn_std::tensor::contiguous_strides;
use cubecl::server::Handle;

use super::context::peek;

/// The width of each tensor's lines.
pub type Lines = BTreeMap<TensorId, Vect>;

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

/// A traced `gather` or `select` steps along the last dimension for each element of a line, even where
/// its result is broadcast along it, or the line runs along another.
pub fn widest_line(trace: &FuseTrace) -> usize {
    if trace.resources.indexed.is_empty() { usize::MAX } else { 1 }
}

/// A traced `select` takes its indices for dense, so those that are not are copied first.
pub fn densify_indices<'a>(
    operations: impl IntoIterator<Item = &'a OperationIr>,
    context: &mut Context<CubeFusionHandle>,
) {
    for operation in operations {
        let Some(BaseOperationIr::Select(select)) = as_base(operation) else { continue };
        if let Some(indices) = peek(context, &select.indices).filter(|it| it.meta.strides()[0] != 1) {
            context.handles.register_handle(context.tensors[&select.indices.id].id, into_contiguous(indices).into());
        }
    }
}

/// Readies the inputs of one of Burn's own kernels, whose lines cannot be chosen from here. The handles must
/// be held until it has launched.
pub fn mend_inputs<'a>(
    operations: impl IntoIterator<Item = &'a OperationIr> + Clone,
    context: &mut Context<CubeFusionHandle>,
) -> Vec<Handle> {
    densify_indices(operations.clone(), context);
    let mut held = Vec::new();
    for input in operations.into_iter().flat_map(OperationIr::inputs) {
        let tensor = &context.tensors[&input.id];
        let (id, Some(handle)) = (tensor.id, context.handles.get_handle_ref(&tensor.id)) else { continue };
        let is_plain = handle.qparams.is_none() && handle.tiles.is_none();
        match is_plain.then(|| misaligning_stride(&tensor.shape, &handle.strides)).flatten() {
            // It is read element by element, which is right unless the kernel also writes there. Holding it
            // prevents that.
            Some(smallest) if smallest % 2 == 1 => held.push(handle.handle.clone()),
            Some(_) => {
                let mut copy = into_contiguous(peek(context, input).expect("it has a handle"));
                *copy.meta = Metadata::new(copy.meta.shape().clone(), contiguous_strides(copy.meta.shape()));
                context.handles.register_handle(id, copy.into());
            }
            None => {}
        }
    }
    held
}

/// The smallest of the other strides, if any of them rules out a line that the innermost extent allows.
fn misaligning_stride(shape: &[usize], strides: &[usize]) -> Option<usize> {
    const WIDEST: usize = 16;
    let inner = (0..shape.len()).rfind(|&dim| strides[dim] == 1 && shape[dim] > 1)?;
    let line = 1 << (shape[inner] | WIDEST).trailing_zeros();
    let others = (0..shape.len()).filter(|&dim| dim != inner && strides[dim] != 0).map(|dim| strides[dim]);
    let misaligns = others.clone().any(|stride| stride % line != 0) && *strides != *contiguous_strides(shape);
    others.min().filter(|_| misaligns)
}

/// Burn's choice among `widths`, narrowed until it divides every stride. Burn looks only at the smallest.
pub fn choose_lines<'a>(
    context: &Context<CubeFusionHandle>,
    lines: &mut Lines,
    inputs: impl Iterator<Item = VectorizationHandle<'a>>,
    outputs: impl Iterator<Item = &'a TensorIr>,
    widths: &[usize],
    axis: VectorizationAxis,
) {
    let mut strides = Vec::new();
    let inputs = inputs.inspect(|input| {
        if let VectorizationHandle::NormalInput(handle, tensor) = input {
            let outer = tensor.shape.iter().zip(handle.strides.iter()).rev().skip(1).filter(|(extent, _)| **extent > 1);
            strides.push((tensor.id, outer.fold(0, |all, (_, stride)| all | stride)));
        }
    });
    let (reshaped, swapped) = (std::iter::empty(), std::iter::empty());
    ElemwiseRunner.vectorization(context, lines, inputs, outputs, reshaped, swapped, widths, usize::MAX, axis);
    for (id, strides) in strides {
        if let Some(Vect::Aligned(width)) = lines.get_mut(&id) {
            *width = 1 << (*width | strides).trailing_zeros();
        }
    }
}

/// The engine reads a tensor in the kernel's lines or element by element, and misreads any width between.
pub fn unify(lines: &mut Lines, width: usize) {
    for own in lines.values_mut().filter(|it| !it.is_broadcast()) {
        *own = Vect::Aligned(if own.vector_size() >= width { width } else { 1 });
    }
}
