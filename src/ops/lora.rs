use burn::tensor::Tensor;

use super::{Activation, linear_with, matmul_accumulate};
use crate::Error;

/// `input @ base + bias + (input @ a) @ b * scale`: a frozen layer with a low-rank adapter. Unlike Burn's own, it never
/// forms the dense weight or a gradient of that size.
///
/// `base` is `[inputs, outputs]`, may be quantized, and gets no gradient. `a` is `[inputs, rank]`, and `b` is
/// `[rank, outputs]`.
///
/// ```
/// use burn::prelude::*;
///
/// let device = Device::default();
/// let ones = |shape| Tensor::<2>::ones(shape, &device);
/// let y = burn_tile::ops::lora_linear(ones([1, 8]), ones([8, 3]), None, [ones([8, 2]), ones([2, 3])], 0.5)?;
/// assert_eq!(y.into_data().iter().collect::<Vec<f32>>(), [16.0; 3]);
/// # Ok::<(), burn_tile::Error>(())
/// ```
///
/// # Errors
/// As [`linear_with`], and [`Error::Shape`] if the adapter is not shaped for the base.
pub fn lora_linear<const D: usize>(
    input: Tensor<D>,
    base: Tensor<2>,
    bias: Option<Tensor<1>>,
    [a, b]: [Tensor<2>; 2],
    scale: f64,
) -> Result<Tensor<D>, Error> {
    let (of_base, of_a, of_b) = (base.dims(), a.dims(), b.dims());
    if [of_a[0], of_b[1]] != of_base || of_a[1] != of_b[0] {
        let cause = format!("a is {of_a:?} and b is {of_b:?}, whose product is not the base's {of_base:?}");
        return Err(Error::Shape { operation: "lora_linear", cause });
    }
    // Detaching a quantized tensor would dequantize it.
    let base = if base.dtype().is_float() { base.detach().set_require_grad(false) } else { base };
    let frozen = linear_with(input.clone(), base, bias, Activation::Identity)?;
    let narrow = linear_with(input, a, None, Activation::Identity)? * scale;
    match D {
        1 => Ok(frozen + linear_with(narrow, b, None, Activation::Identity)?),
        _ => matmul_accumulate(frozen, narrow, b.unsqueeze()),
    }
}
