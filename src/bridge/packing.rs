//! Weights to and from Burn's storage-tiled layout, `[rows / a, columns / b, a, b]`.

use burn::backend::ops::FloatTensorOps;
use burn::backend::{Shape, Slice};
use burn_cubecl::CubeBackend;
use burn_cubecl::kernel::into_contiguous;
use burn_cubecl::tensor::CubeTensor;
use burn_std::Metadata;
use cubecl::zspace::Tiling;

use super::layout::readable;

/// Burn's tiling covers whole tiles only, so a ragged matrix is padded with zeros.
pub fn padded(shape: [usize; 2], tile: [usize; 2]) -> [usize; 2] {
    [0, 1].map(|dim| shape[dim].checked_next_multiple_of(tile[dim]).unwrap_or(usize::MAX))
}

pub fn pack(weight: CubeTensor, tile: [usize; 2]) -> CubeTensor {
    let shape: [usize; 2] = weight.meta.shape().dims();
    let (whole, weight) = (padded(shape, tile), readable(weight));
    let weight = if whole == shape {
        weight
    } else {
        let zeros = CubeBackend::float_zeros(whole.into(), &weight.device, weight.dtype.into());
        CubeBackend::float_slice_assign(zeros, &shape.map(|extent| Slice::from(0..extent)), weight)
    };
    let split = CubeBackend::float_reshape(weight, [whole[0] / tile[0], tile[0], whole[1] / tile[1], tile[1]].into());
    let mut packed = into_contiguous(CubeBackend::float_swap_dims(split, 1, 2));
    let tiled = Tiling::new(&[2, 2]).and_then(|tiling| (*packed.meta).clone().with_tiling(tiling));
    *packed.meta = tiled.expect("two dimensions of two fragments are four");
    packed
}

pub fn unpack(mut packed: CubeTensor, shape: [usize; 2]) -> CubeTensor {
    let [down, across, rows, columns] = packed.meta.shape().dims();
    *packed.meta = Metadata::new(packed.meta.shape().clone(), packed.meta.strides().clone());
    let split = into_contiguous(CubeBackend::float_swap_dims(packed, 1, 2));
    let whole = CubeBackend::float_reshape(split, Shape::new([down * rows, across * columns]));
    CubeBackend::float_slice(whole, &shape.map(|extent| Slice::from(0..extent)))
}
