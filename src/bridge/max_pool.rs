//! Max pooling of Burn's images, `[batch, channels, ..]` with one side or two.

use std::cmp::Reverse;

use burn::backend::DType;
use burn::backend::cubecl::dtype_to_storage_type;
use burn_cubecl::tensor::CubeTensor;

use super::layout::{image_layout, widest_vector};
use super::new_like;
use crate::kernels::max_pool::{self, Side, Windows};
use crate::tile::{Axis, Refusal};
use crate::tune::Tuner;

/// The values in `shape`, and with an `index_type` their indices. They have their channels last if the input has.
pub fn max_pool(
    tuner: &Tuner,
    input: &CubeTensor,
    windows: [Windows; 2],
    shape: &[usize],
    index_type: Option<DType>,
) -> Result<Vec<CubeTensor>, Refusal> {
    let (layout, pixels, strides) = (image_layout(shape, input), input.meta.shape(), input.meta.strides());
    let mut results: Vec<_> =
        [input.dtype].into_iter().chain(index_type).map(|it| new_like(input, shape, it)).collect();
    results.iter_mut().for_each(|it| *it.meta = layout.clone());
    if shape.contains(&0) {
        return Ok(results);
    }
    Refusal::unless(!pixels.contains(&0), "an empty image has no maximum")?;

    let steps =
        (0..shape.len()).filter(|&dim| dim != 1 && pixels[dim] > 1).fold(shape[1], |all, dim| all | strides[dim]);
    let width = if strides[1] == 1 { 1 << (steps | widest_vector(input)).trailing_zeros() } else { 1 };
    let lines = |dim: usize| if dim == 1 { shape[1] / width } else { shape[dim] };
    let mut in_memory_order: Vec<usize> = (0..shape.len()).collect();
    in_memory_order.sort_by_key(|&dim| Reverse(layout.strides()[dim]));
    let cells =
        |stride: &dyn Fn(usize) -> usize| Axis::new(in_memory_order.iter().map(|&dim| (lines(dim), stride(dim))));
    let sides = [0, 1].map(|nth| {
        let own = Some(shape.len() - 2 + nth).filter(|dim| *dim >= 2);
        let (pixels, pixel_stride) = own.map_or((1, 0), |dim| (pixels[dim], strides[dim]));
        Side { windows: windows[nth], pixels, pixel_stride, numbers: cells(&|dim| usize::from(Some(dim) == own)) }
    });
    let images = cells(&|dim| [strides[0], strides[1] * width].get(dim).copied().unwrap_or(0));
    let indices = results.get(1).map(|it| (&it.handle, dtype_to_storage_type(it.dtype)));
    let source = (&input.handle, &images, dtype_to_storage_type(input.dtype));
    max_pool::max_pool(tuner, source, width, sides, &results[0].handle, indices)?;
    Ok(results)
}
