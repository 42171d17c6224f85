use burn::tensor::activation::{gelu, gelu_approximate, relu, silu};
use burn::tensor::{Shape, Tensor, module};

use super::Activation;
use super::call::Call;
use super::call_backend::call;
use super::check::{Check, Named, named, or_panic, swept};
use crate::Error;
use crate::tile::Space;

/// `input @ weight + bias` over the last dimension of `input`, with `weight` shaped `[inputs, outputs]`.
///
/// # Panics
/// Where [`linear_with`] gives an error.
#[track_caller]
pub fn linear<const D: usize>(input: Tensor<D>, weight: Tensor<2>, bias: Option<Tensor<1>>) -> Tensor<D> {
    or_panic(linear_with(input, weight, bias, Activation::Identity))
}

/// `activation(input @ weight + bias)` in one kernel. Backward, one pass undoes the activation and sums
/// the bias's gradient, and the weight's is a product whose K is all the tokens.
///
/// ```
/// use burn::prelude::*;
/// use burn_tile::ops::{self, Activation};
///
/// let device = Device::default();
/// let weight = Tensor::from_data([[1.0, -1.0]], &device);
/// let y = ops::linear_with(Tensor::<2>::ones([1, 1], &device), weight, None, Activation::Relu)?;
/// assert_eq!(y.into_data().iter().collect::<Vec<f32>>(), [1.0, 0.0]);
/// # Ok::<(), burn_tile::Error>(())
/// ```
///
/// # Errors
/// As [`try_matmul`](super::try_matmul), and [`Error::Operands`] if the bias is not as long as the outputs.
pub fn linear_with<const D: usize>(
    input: Tensor<D>,
    weight: Tensor<2>,
    bias: Option<Tensor<1>>,
    activation: Activation,
) -> Result<Tensor<D>, Error> {
    let check = Check("linear");
    let (operands, space) = check_layer(check, named("input", &input), named("weight", &weight), bias.as_ref())?;
    Ok(match check.serves(&operands, space)? {
        true => on_tiles(input, (weight, None), bias, activation, space),
        false => on_burn(input, weight, bias, activation),
    })
}

/// A packed weight comes with its shape before padding.
pub(super) fn on_tiles<const D: usize>(
    input: Tensor<D>,
    (weight, packed): (Tensor<2>, Option<[usize; 2]>),
    bias: Option<Tensor<1>>,
    activation: Activation,
    space: Space,
) -> Tensor<D> {
    let mut shape = input.dims();
    shape[D - 1] = space.n;
    let matrices = [input.reshape(Shape::new([space.m, space.k])), weight].map(Tensor::into_dispatch);
    let inputs = matrices.into_iter().chain(bias.map(Tensor::into_dispatch)).collect();
    let output: Tensor<2> = call(Call::Linear { activation, keep: false, packed }, inputs, None).remove(0);
    output.reshape(Shape::new(shape))
}

pub(super) fn on_burn<const D: usize>(
    input: Tensor<D>,
    weight: Tensor<2>,
    bias: Option<Tensor<1>>,
    activation: Activation,
) -> Tensor<D> {
    let before = module::linear(input, weight, bias);
    match activation {
        Activation::Identity => before,
        Activation::Relu => relu(before),
        Activation::Gelu => gelu(before),
        Activation::GeluApproximate => gelu_approximate(before),
        Activation::Silu => silu(before),
    }
}

/// The operands of a linear layer, if they go together, and the space of its product.
pub(super) fn check_layer(
    check: Check,
    input: Named,
    weight: Named,
    bias: Option<&Tensor<1>>,
) -> Result<(Vec<Named>, Space), Error> {
    let tokens = swept(&input.shape, input.shape.len() - 1);
    check.alike(&input, &weight)?;
    check.require(tokens.k == weight.shape[0], "the inner dimensions differ", &input, &weight)?;
    let bias = bias.map(|bias| named("bias", bias));
    if let Some(bias) = &bias {
        check.alike(&input, bias)?;
        check.require(bias.shape[0] == weight.shape[1], "the bias is not as long as the outputs", &weight, bias)?;
    }
    let space = Space { m: tokens.n, n: weight.shape[1], ..tokens };
    Ok(([input, weight].into_iter().chain(bias).collect(), space))
}
