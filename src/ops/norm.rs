use burn::tensor::{DType, Tensor, module};

use super::call::Call;
use super::call_backend::call;
use super::check::{Check, Named, named, or_panic, swept};
use crate::Error;
use crate::bridge::norm::Norm;

/// Layer norm over the last dimension, in one kernel. Statistics are f32 whatever the type, and the
/// backward pass keeps two of them a token beside the input.
///
/// ```
/// use burn::prelude::*;
///
/// let device = Device::default();
/// let x = Tensor::<2>::from_data([[1.0, 5.0]], &device);
/// let y = burn_tile::ops::layer_norm(x, Tensor::ones([2], &device), None, 0.0);
/// assert_eq!(y.into_data().iter().collect::<Vec<f32>>(), [-1.0, 1.0]);
/// ```
///
/// # Panics
/// Where [`add_layer_norm`] gives an error.
#[track_caller]
pub fn layer_norm<const D: usize>(
    input: Tensor<D>,
    gamma: Tensor<1>,
    beta: Option<Tensor<1>>,
    epsilon: f64,
) -> Tensor<D> {
    or_panic(normalise(Check("layer_norm"), true, (input, None), (gamma, beta), epsilon)).0
}

/// RMS norm over the last dimension, like [`layer_norm`].
///
/// # Panics
/// Where [`add_rms_norm`] gives an error.
#[track_caller]
pub fn rms_norm<const D: usize>(input: Tensor<D>, gamma: Tensor<1>, epsilon: f64) -> Tensor<D> {
    or_panic(normalise(Check("rms_norm"), false, (input, None), (gamma, None), epsilon)).0
}

/// The [`layer_norm`] of `input + residual`, and that sum, from one kernel. Both are differentiable.
///
/// # Errors
/// [`Error::Operands`] if the residual is not shaped like the input, a parameter is not as long as its
/// last dimension, or types or devices differ; otherwise as [`try_matmul`](super::try_matmul).
pub fn add_layer_norm<const D: usize>(
    input: Tensor<D>,
    residual: Tensor<D>,
    gamma: Tensor<1>,
    beta: Option<Tensor<1>>,
    epsilon: f64,
) -> Result<(Tensor<D>, Tensor<D>), Error> {
    normalise(Check("add_layer_norm"), true, (input, Some(residual)), (gamma, beta), epsilon)
}

/// The [`rms_norm`] of `input + residual`, and that sum.
///
/// # Errors
/// As [`add_layer_norm`].
pub fn add_rms_norm<const D: usize>(
    input: Tensor<D>,
    residual: Tensor<D>,
    gamma: Tensor<1>,
    epsilon: f64,
) -> Result<(Tensor<D>, Tensor<D>), Error> {
    normalise(Check("add_rms_norm"), false, (input, Some(residual)), (gamma, None), epsilon)
}

/// The result, and the tensor that was normalised.
fn normalise<const D: usize>(
    check: Check,
    centred: bool,
    (input, residual): (Tensor<D>, Option<Tensor<D>>),
    (gamma, beta): (Tensor<1>, Option<Tensor<1>>),
    epsilon: f64,
) -> Result<(Tensor<D>, Tensor<D>), Error> {
    let first = named("input", &input);
    let added = residual.as_ref().map(|it| named("residual", it));
    let parameters: Vec<Named> =
        [named("gamma", &gamma)].into_iter().chain(beta.as_ref().map(|it| named("beta", it))).collect();
    if let Some(added) = &added {
        check.require(added.shape == first.shape, "the residual is not shaped like the input", &first, added)?;
    }
    for parameter in &parameters {
        let fits = parameter.shape[0] == first.shape[D - 1];
        check.require(fits, "a parameter is not as long as the last dimension", &first, parameter)?;
    }
    let operands = [&first].into_iter().chain(&added).chain(&parameters);
    operands.clone().try_for_each(|other| check.alike(&first, other))?;

    if check.serves(operands, swept(&first.shape, D - 1))? {
        let norm = Call::Norm { norm: Norm { centred, epsilon: epsilon as f32 }, residual: residual.is_some() };
        let inputs = [input.clone()].into_iter().chain(residual).map(Tensor::into_dispatch);
        let inputs = inputs.chain([gamma].into_iter().chain(beta).map(Tensor::into_dispatch));
        let mut outputs = call(norm, inputs.collect(), None);
        let sum = added.and_then(|_| outputs.pop());
        return Ok((outputs.remove(0), sum.unwrap_or(input)));
    }
    let sum = residual.into_iter().fold(input, Tensor::add);
    let (dtype, wide) = (sum.dtype(), if sum.dtype() == DType::F64 { DType::F64 } else { DType::F32 });
    let (x, gamma) = (sum.clone().cast(wide), gamma.cast(wide));
    let output = match centred {
        true => module::layer_norm(x, gamma, beta.map(|it| it.cast(wide)), epsilon),
        false => x.clone() / (x.square().mean_dim(D - 1) + epsilon).sqrt() * gamma.unsqueeze(),
    };
    Ok((output.cast(dtype), sum))
}
