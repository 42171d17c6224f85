//! Additions at indices, into Burn's tensors.

use burn::backend::cubecl::dtype_to_elem_type;
use burn_cubecl::tensor::CubeTensor;
use burn_std::tensor::contiguous_strides;

use super::element;
use super::layout::{compact, dense};
use super::rows::Axes;
use crate::kernels::indexed::{Indices, ScatterAdd};
use crate::tile::{Axis, Refusal, Rows};
use crate::tune::Tuner;
use crate::{Config, Reason};

/// All of a tensor of integers, in row-major order, as keys below `extent`.
pub fn keys(tensor: &CubeTensor, extent: usize) -> Indices {
    let entries = Axis::new(tensor.meta.shape().iter().copied().zip(tensor.meta.strides().iter().copied()));
    let (buffer, stored) = (tensor.handle.clone(), dtype_to_elem_type(tensor.dtype));
    Indices { buffer, stored, entries, extent, bases: Axis::default(), step: 1, end: extent }
}

/// `target` plus `values` at `indices` along `dim`. Those are a vector with one for each slice, as in `select_assign`, or
/// have one for each value, as in `scatter`. An index outside the target adds nothing.
///
/// If the target `is_alone` on its memory, that may be the result's.
pub fn scatter_add(
    tuner: &Tuner,
    (target, is_alone): (CubeTensor, bool),
    dim: usize,
    [indices, values]: [&CubeTensor; 2],
) -> Result<CubeTensor, Reason> {
    let (element, shape, given) = (element(target.dtype, values.dtype)?, target.meta.shape(), values.meta.shape());
    let is_by_slice = indices.meta.shape()[..] == [given[dim]];
    let fits = (0..shape.rank()).all(|it| it == dim || given[it] <= shape[it]);
    if !fits || !(is_by_slice || indices.meta.shape() == given) {
        return Err(Reason::Invalid("the indices, the values and the target do not go together".into()));
    }
    if shape.contains(&0) || given.contains(&0) {
        return Ok(target);
    }
    let (end, mut strides) = (shape.num_elements(), contiguous_strides(shape).to_vec());
    Refusal::unless_within("elements in the target", end, i32::MAX as usize)?;
    let (axes, step) = (Axes::new(given, (0..shape.rank()).filter(|it| is_by_slice && *it != dim)), strides[dim]);
    strides[dim] = 0;
    let places = axes.project(&strides);
    let indices = Indices { bases: places.free, step, end, ..keys(indices, shape[dim]) };
    let problem = ScatterAdd { indices, values: axes.operand(values), cells: places.k };

    let is_dense = target.meta.strides()[..] == contiguous_strides(shape)[..];
    let target = match (is_dense, is_alone) {
        (true, true) => target,
        _ => compact(&dense(target), 1),
    };
    let rows = Rows { buffer: target.handle.clone(), element, columns: end, pitch: end };
    tuner.run(&problem, Config::active()?, None, |attempt| {
        attempt.reads([&rows.buffer, &problem.indices.buffer, &problem.values.buffer]);
        problem.add_to(tuner, attempt.plan, &rows)?;
        attempt.wrote([&rows.buffer])
    })?;
    Ok(target)
}
