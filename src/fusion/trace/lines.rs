//! The widths of a trace's lines in a tile kernel.

use std::collections::BTreeMap;

use burn_cubecl::fusion::CubeFusionHandle;
use burn_cubecl_fusion::engine::launch::runner::{Vectorization, VectorizationAxis, VectorizationHandle};
use burn_cubecl_fusion::engine::launch::vectorization::Vect;
use burn_cubecl_fusion::engine::trace::FuseTrace;
use burn_cubecl_fusion::optim::elemwise::ElemwiseRunner;
use burn_fusion::stream::Context;
use burn_ir::{TensorId, TensorIr};

/// The width of each tensor's lines.
pub type Lines = BTreeMap<TensorId, Vect>;

/// A traced `gather` or `select` steps along the last dimension for each element of a line, even where
/// its result is broadcast along it, or the line runs along another.
pub fn widest_line(trace: &FuseTrace) -> usize {
    if trace.resources.indexed.is_empty() { usize::MAX } else { 1 }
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
