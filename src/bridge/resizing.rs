//! The gradient of resizing Burn's images, `[batch, channels, height, width]`.

use std::cmp::Reverse;

use burn::backend::cubecl::dtype_to_storage_type;
use burn_cubecl::tensor::CubeTensor;

use super::layout::image_layout;
use super::new_like;
use crate::kernels::resizing::{self, Filter, Side};
use crate::tile::{Axis, Refusal};
use crate::tune::Tuner;

/// The gradient of an image of `shape`, from that of the resized one. It has its channels last if `upstream` has.
pub fn resizing_gradient(
    tuner: &Tuner,
    upstream: &CubeTensor,
    shape: &[usize],
    filter_and_alignment: (Filter, bool),
) -> Result<CubeTensor, Refusal> {
    let (mut result, resized, strides) =
        (new_like(upstream, shape, upstream.dtype), upstream.meta.shape(), upstream.meta.strides());
    *result.meta = image_layout(shape, upstream);
    Refusal::unless(resized[..2] == shape[..2], "the gradient has another batch or other channels than the image")?;
    if shape.contains(&0) || resized.contains(&0) {
        return tuner.fill(&result.handle, 0).map(|()| result);
    }
    let mut in_memory_order = [0, 1, 2, 3];
    in_memory_order.sort_by_key(|&dim| Reverse(result.meta.strides()[dim]));
    let cells = |stride: &dyn Fn(usize) -> usize| Axis::new(in_memory_order.map(|dim| (shape[dim], stride(dim))));
    let sides = [2, 3].map(|own| {
        let coordinates = cells(&|dim| usize::from(dim == own));
        Side { pixels: shape[own], resized: resized[own], stride: strides[own], coordinates }
    });
    let images = cells(&|dim| if dim < 2 { strides[dim] } else { 0 });
    let source = (&upstream.handle, &images, dtype_to_storage_type(upstream.dtype));
    resizing::resizing_gradient(tuner, filter_and_alignment, source, sides, &result.handle).map(|()| result)
}
