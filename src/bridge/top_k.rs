//! The greatest values along one dimension, in the order of Burn's CPU backend: NaN first, and the first of equals first.
//!
//! A long row is cut into stretches. Its k greatest lie in the k stretches with the greatest maxima, so one row reduction
//! reads the row, and all that follows is about √(k × length) long.

use burn::backend::DType;
use burn::backend::cubecl::dtype_to_storage_type;
use burn_cubecl::tensor::CubeTensor;
use burn_std::Metadata;

use super::{Reduce, dense_tensor, element, new_like};
use crate::kernels::reduce::Reducer;
use crate::kernels::top_k::{Ranking, RowLayout};
use crate::tile::{Axis, Refusal};
use crate::tune::Tuner;

/// A row up to this long is ranked in one launch.
const SHORT: usize = 64;

/// The values, and their indices as `index_type`. `k` is at most the dimension's extent.
pub fn top_k(
    tuner: &Tuner,
    input: &CubeTensor,
    dim: usize,
    k: usize,
    index_type: DType,
) -> Result<[CubeTensor; 2], Refusal> {
    let length = input.meta.shape()[dim];
    if length <= SHORT || length < 4 * k || k.min(input.meta.num_elements()) == 0 {
        return ranked(tuner, input, (dim, k), None, index_type);
    }
    let stretch = 1 << ((length / k).ilog2() / 2);
    let [_, chosen] = ranked(tuner, &maxima(tuner, input, dim, stretch)?, (dim, k), None, DType::U32)?;
    ranked(tuner, input, (dim, k), Some((stretch, &chosen)), index_type)
}

/// The greatest term of each whole stretch along `dim`.
fn maxima(tuner: &Tuner, input: &CubeTensor, dim: usize, stretch: usize) -> Result<CubeTensor, Refusal> {
    let (mut shape, mut strides, mut cut) = (input.meta.shape().to_vec(), input.meta.strides().to_vec(), input.clone());
    let (last, step) = (shape.len(), strides[dim]);
    (shape[dim], strides[dim]) = (shape[dim] / stretch, step * stretch);
    *cut.meta = Metadata::new([&shape[..], &[stretch]].concat(), [&strides[..], &[step]].concat());
    let on_tiles = element(input.dtype, input.dtype)
        .and_then(|_| Reduce::of_tensor(tuner, Reducer::TopK, &cut, &[last]).compute());
    let buffer =
        on_tiles.or_else(|_| ranked(tuner, &cut, (last, 1), None, DType::U32).map(|[values, _]| values.handle))?;
    Ok(dense_tensor(input, shape, buffer, input.dtype))
}

fn ranked(
    tuner: &Tuner,
    input: &CubeTensor,
    (dim, k): (usize, usize),
    stretches: Option<(usize, &CubeTensor)>,
    index_type: DType,
) -> Result<[CubeTensor; 2], Refusal> {
    let mut shape = input.meta.shape().to_vec();
    let length = std::mem::replace(&mut shape[dim], k);
    let [values, indices] = [input.dtype, index_type].map(|dtype| new_like(input, &shape, dtype));
    if !shape.contains(&0) {
        let (source, element) = ((&input.handle, along(input, dim)), dtype_to_storage_type(input.dtype));
        let ranking =
            Ranking { source, element, length, k, stretches: stretches.map(|(length, it)| (length, &it.handle)) };
        ranking.run(
            tuner,
            [&values.handle, &indices.handle],
            (along(&values, dim), dtype_to_storage_type(index_type)),
        )?;
    }
    Ok([values, indices])
}

fn along(tensor: &CubeTensor, dim: usize) -> RowLayout {
    let (shape, strides) = (tensor.meta.shape(), tensor.meta.strides());
    (Axis::new((0..shape.rank()).filter(|it| *it != dim).map(|it| (shape[it], strides[it]))), strides[dim])
}
