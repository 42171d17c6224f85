use burn::tensor::{Tensor, activation};

use super::call::Call;
use super::call_backend::call;
use super::check::{Check, named, or_panic, swept};

/// Burn's `softmax` along `dim`, in one kernel. The backward pass keeps only the result.
///
/// ```
/// use burn::prelude::*;
///
/// let scores = Tensor::<2>::from_data([[1.0, 1.0, f32::NEG_INFINITY]], &Device::default());
/// let weights = burn_tile::ops::softmax(scores, 1);
/// assert_eq!(weights.into_data().iter().collect::<Vec<f32>>(), [0.5, 0.5, 0.0]);
/// ```
///
/// # Panics
/// If the tensor has no dimension `dim`, or the device cannot store its type or a result of its size.
#[track_caller]
pub fn softmax<const D: usize>(input: Tensor<D>, dim: usize) -> Tensor<D> {
    normalise(Check("softmax"), input, dim, false)
}

/// The logarithm of [`softmax`], which stays finite where that underflows.
///
/// # Panics
/// As [`softmax`].
#[track_caller]
pub fn log_softmax<const D: usize>(input: Tensor<D>, dim: usize) -> Tensor<D> {
    normalise(Check("log_softmax"), input, dim, true)
}

#[track_caller]
fn normalise<const D: usize>(check: Check, input: Tensor<D>, dim: usize, log: bool) -> Tensor<D> {
    let operand = named("input", &input);
    assert!(dim < D, "{}: the input is {:?}, which has no dimension {dim}", check.0, operand.shape);
    if operand.shape.contains(&0) {
        input
    } else if or_panic(check.serves([&operand], swept(&operand.shape, dim))) {
        call(Call::Softmax { dim, log }, vec![input.into_dispatch()], None).remove(0)
    } else if log {
        activation::log_softmax(input, dim)
    } else {
        activation::softmax(input, dim)
    }
}
