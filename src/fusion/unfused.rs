//! One operation on Burn's own kernel, kept from the operands that the kernel gets wrong.

use burn::backend::{DType, ExecutionError};
use burn_cubecl::ops::unfold;
use burn_cubecl::tensor::CubeTensor;
use burn_ir::{BaseOperationIr, ModuleOperationIr, OperationIr, SliceOpIr, TensorError, TensorIr, UnfoldOpIr};
use burn_std::{Metadata, Shape, Slice};

use super::context::{peek, range, register, shape, with_stand_ins};
use super::segment::{Context, Fallback, Segment};
use super::trace::{as_base, is_alias};
use crate::bridge::layout::{
    compact, followed_by_zero, for_burns_convolution, is_readable, suits_vectors, widest_vector,
};
use crate::tile::Class;
use crate::tune::Tuner;

pub struct Unfused(pub OperationIr);

impl Segment for Unfused {
    fn len(&self) -> usize {
        1
    }

    fn run(&mut self, context: &mut Context, fallback: Fallback<'_>) {
        run(&self.0, context, fallback);
    }
}

/// `fallback` has the operation at position 0.
pub fn run(operation: &OperationIr, context: &mut Context, fallback: Fallback<'_>) {
    let on_burn = |context: &mut Context| fallback(0).run(context);
    match as_base(operation) {
        Some(BaseOperationIr::Unfold(it)) => match peek(context, &it.input).filter(|input| !input.meta.is_tiled()) {
            Some(input) => register(context, &it.out, readable_windows(input, it)),
            None => on_burn(context),
        },
        Some(BaseOperationIr::Slice(it)) => match leading_rows(it, context) {
            Some(view) => register(context, &it.out, view),
            None => on_burn(context),
        },
        Some(BaseOperationIr::Reshape(it)) if is_alias(operation) => match peek(context, &it.input) {
            Some(input) => register(context, &it.out, input),
            None => on_burn(context),
        },
        Some(BaseOperationIr::Reshape(it)) => {
            let TensorIr { id, shape, .. } = context.tensors[&it.out.id].clone();
            match matches!(it.input.dtype, DType::QFloat(_))
                .then(|| cuts_blocks(&peek(context, &it.input)?, &shape))
                .flatten()
            {
                Some(cause) => context.handles.set_error(id, TensorError::new(ExecutionError::with_context(cause))),
                None => match peek(context, &it.input).and_then(|input| with_other_ones(input, &shape)) {
                    Some(view) => register(context, &it.out, view),
                    None => on_burn(context),
                },
            }
        }
        Some(BaseOperationIr::Scatter(it)) => with_stand_ins([&it.indices, &it.value], padded, context, on_burn),
        Some(BaseOperationIr::SelectAssign(it)) if it.value.shape.rank() == 1 => {
            with_stand_ins([&it.indices, &it.value], padded, context, on_burn);
        }
        _ if convolves(operation) => {
            let stand_in = |it: &CubeTensor| Some(for_burns_convolution(it.clone()));
            with_stand_ins(operation.inputs(), stand_in, context, on_burn);
        }
        _ => on_burn(context),
    }
}

/// A reshape that only adds or removes dimensions of 1, as a view. Burn copies a permuted tensor for most of those.
fn with_other_ones(mut tensor: CubeTensor, to: &Shape) -> Option<CubeTensor> {
    (tensor.dtype.is_float() && !tensor.meta.is_tiled() && !tensor.is_contiguous() && !to.contains(&0)).then_some(())?;
    let dimensions = tensor.meta.shape().iter().copied().zip(tensor.meta.strides().iter().copied());
    let (mut moving, mut strides, mut span) = (dimensions.filter(|it| it.0 != 1).rev(), vec![1; to.rank()], 1);
    for (stride, &extent) in strides.iter_mut().zip(to.iter()).rev() {
        *stride = if extent == 1 { span } else { moving.next().filter(|it| it.0 == extent)?.1 };
        span = span.max(*stride * extent);
    }
    *tensor.meta = Metadata::new(to.clone(), strides);
    is_readable(&tensor).then_some(tensor)
}

/// The filled part of a cache, as a view. Burn copies one that does not end at an aligned address.
fn leading_rows(SliceOpIr { tensor, ranges, out }: &SliceOpIr, context: &Context) -> Option<CubeTensor> {
    let (mut view, extents) =
        (peek(context, tensor).filter(|it| it.dtype.is_float() && !it.meta.is_tiled())?, shape(context, out));
    let from_the_start = |(it, extent): (&Slice, &usize)| {
        Some(range(context, it)).is_some_and(|it| it.step == 1 && it.to_range(*extent).start == 0)
    };
    let keeps_rows = extents.last() == view.meta.shape().last() && !extents.contains(&0) && view.is_contiguous();
    (keeps_rows && ranges.iter().zip(view.meta.shape().iter()).all(from_the_start)).then_some(())?;
    let last: usize =
        extents.iter().zip(view.meta.strides().iter()).map(|(extent, stride)| (extent - 1) * stride).sum();
    let unused = view.handle.size_in_used().checked_sub(((last + 1) * view.dtype.size()).next_multiple_of(4) as u64)?;
    *view.meta = Metadata::new(extents.clone(), view.meta.strides().clone());
    view.handle = view.handle.offset_end(unused);
    is_readable(&view).then_some(view)
}

/// Burn would pair such a view's codes with other blocks' scales.
fn cuts_blocks(tensor: &CubeTensor, to: &[usize]) -> Option<String> {
    let (DType::QFloat(scheme), from) = (tensor.dtype, tensor.meta.shape()) else { return None };
    let (block, rows) = (usize::from(*scheme.block_size()?.last()?), [*from.last()?, *to.last()?]);
    let is_kept = rows[0] == rows[1] || rows.iter().all(|row| row.is_multiple_of(block));
    (!is_kept).then(|| {
        format!("reshape: {:?} to {to:?} cuts across quantized blocks of {block}; dequantize it first", &from[..])
    })
}

/// A tensor can be read back with no operation that a fuser sees, so windows are mended where they are made.
fn readable_windows(input: CubeTensor, UnfoldOpIr { dim, size, step, .. }: &UnfoldOpIr) -> CubeTensor {
    let windows = unfold(input.clone(), *dim, *size, *step);
    if is_readable(&windows) || windows.meta.num_elements() == 0 {
        return windows;
    }
    // Windows that overlap much stay a view, of a copy whose rows are aligned.
    let (widest, last) = (widest_vector(&input), input.meta.rank() - 1);
    let row = input.meta.shape()[last];
    let aligned = input.meta.num_elements() / row * row.next_multiple_of(widest);
    let is_aligned_step = *dim != last || suits_vectors(*step, widest);
    let fits = windows.meta.num_elements() * input.dtype.size() <= Tuner::of(&input.client).hardware.max_buffer_bytes;
    if (is_aligned_step && aligned < windows.meta.num_elements()) || !fits {
        return unfold(compact(&input, widest), *dim, *size, *step);
    }
    compact(&windows, 1)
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
