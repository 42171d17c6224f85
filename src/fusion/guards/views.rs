//! Views that are made here: in place of a launch of Burn's, or of a view that Burn would misread.

use burn::backend::DType;
use burn_cubecl::ops::unfold;
use burn_cubecl::tensor::CubeTensor;
use burn_ir::{BaseOperationIr, OperationIr, SliceOpIr, UnfoldOpIr};
use burn_std::{Metadata, Shape, Slice};

use crate::bridge::layout::{compact, is_readable, suits_vectors, widest_vector};
use crate::fusion::capture::shares;
use crate::fusion::context::{Context, Outcome, peek, peek_strided, range, shape};
use crate::fusion::graph::{as_base, is_alias};
use crate::tune::Tuner;

/// `None` leaves the operation to Burn.
pub fn compute(operation: &OperationIr, context: &Context) -> Option<Outcome> {
    let view = match as_base(operation)? {
        BaseOperationIr::Unfold(it) => readable_windows(peek_strided(context, &it.input)?, it),
        BaseOperationIr::Slice(it) => leading_rows(it, context).filter(|it| shares(it, context))?,
        BaseOperationIr::Reshape(it) if matches!(it.input.dtype, DType::QFloat(_)) => {
            return cuts_blocks(&peek(context, &it.input)?, shape(context, &it.out)).map(Err);
        }
        BaseOperationIr::Reshape(it) if is_alias(operation) => match peek(context, &it.input)? {
            input if input.meta.is_tiled() || shares(&input, context) => input,
            input => compact(&input, 1),
        },
        BaseOperationIr::Reshape(it) => {
            with_other_ones(peek(context, &it.input)?, shape(context, &it.out)).filter(|it| shares(it, context))?
        }
        _ => return None,
    };
    Some(Ok(vec![view]))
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
    let (mut view, extents) = (peek_strided(context, tensor).filter(|it| it.dtype.is_float())?, shape(context, out));
    let from_the_start = |(it, extent): (&Slice, &usize)| {
        Some(range(context, it)).is_some_and(|it| it.step == 1 && it.to_range(*extent).start == 0)
    };
    let keeps_rows = extents.last() == view.meta.shape().last() && !extents.contains(&0) && view.is_contiguous();
    (keeps_rows && ranges.iter().zip(view.meta.shape().iter()).all(from_the_start)).then_some(())?;
    let last: usize =
        extents.iter().zip(view.meta.strides().iter()).map(|(extent, stride)| (extent - 1) * stride).sum();
    let unused = view.handle.size_in_used().checked_sub(((last + 1) * view.dtype.size()).next_multiple_of(4) as u64)?;
    view.handle = view.handle.offset_end(unused);
    *view.meta = Metadata::new(extents.clone(), view.meta.strides().clone());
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
