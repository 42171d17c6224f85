//! Element-wise functions of Burn's tensors.

use burn::backend::cubecl::dtype_to_storage_type;
use burn_cubecl::tensor::CubeTensor;

use super::layout::broadcast_strides;
use super::new_like;
use crate::kernels::element_wise::{self, Function};
use crate::tile::{Axis, Refusal};
use crate::tune::Tuner;

/// The operands are of one float type, and broadcast to `shape`.
pub fn apply(
    tuner: &Tuner,
    function: Function,
    operands: [&CubeTensor; 2],
    shape: &[usize],
) -> Result<CubeTensor, Refusal> {
    let result = new_like(operands[0], shape, operands[0].dtype);
    if !shape.contains(&0) {
        let axes = operands.map(|it| Axis::new(shape.iter().copied().zip(broadcast_strides(it))));
        let operands = [0, 1].map(|nth| (&operands[nth].handle, &axes[nth]));
        element_wise::apply(tuner, function, operands, (&result.handle, dtype_to_storage_type(result.dtype)))?;
    }
    Ok(result)
}
