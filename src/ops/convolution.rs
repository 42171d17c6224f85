use burn::tensor::ops::ConvOptions;
use burn::tensor::{Tensor, module};

use super::call::Call;
use super::call_backend::call;
use super::check::{Check, Named, named};
use crate::Error;
use crate::kernels::convolution::{Geometry, Part};
use crate::tile::Space;

/// Burn's `conv1d` on tile kernels, like [`conv2d`].
///
/// # Errors
/// As [`conv2d`].
pub fn conv1d(
    input: Tensor<3>,
    weight: Tensor<3>,
    bias: Option<Tensor<1>>,
    options: ConvOptions<1>,
) -> Result<Tensor<3>, Error> {
    convolve(Check("conv1d"), [input, weight], bias, options, module::conv1d)
}

/// Burn's `conv2d` on tile kernels. It and its gradients are products that read their windows in place.
///
/// ```
/// use burn::prelude::*;
/// use burn::tensor::ops::ConvOptions;
///
/// let device = Device::default();
/// let (image, weight) = (Tensor::ones([1, 1, 2, 2], &device), Tensor::ones([1, 1, 3, 3], &device));
/// let convolve = |padding| {
///     let options = ConvOptions::new([1, 1], [padding; 2], [1, 1], 1);
///     burn_tile::ops::conv2d(image.clone(), weight.clone(), None, options)
/// };
/// assert_eq!(convolve(1)?.sum().into_scalar::<f32>(), 16.0);
/// assert!(convolve(0).unwrap_err().to_string().contains("the window spans 3"));
/// # Ok::<(), burn_tile::Error>(())
/// ```
///
/// # Errors
/// [`Error::Shape`] if a window is larger than its padded input, or the channels do not fit the groups;
/// [`Error::Operands`] if the bias is not as long as the output channels; and otherwise as
/// [`try_matmul`](super::try_matmul).
pub fn conv2d(
    input: Tensor<4>,
    weight: Tensor<4>,
    bias: Option<Tensor<1>>,
    options: ConvOptions<2>,
) -> Result<Tensor<4>, Error> {
    convolve(Check("conv2d"), [input, weight], bias, options, module::conv2d)
}

fn convolve<const D: usize, const N: usize>(
    check: Check,
    [input, weight]: [Tensor<D>; 2],
    bias: Option<Tensor<1>>,
    options: ConvOptions<N>,
    on_burn: impl FnOnce(Tensor<D>, Tensor<D>, Option<Tensor<1>>, ConvOptions<N>) -> Tensor<D>,
) -> Result<Tensor<D>, Error> {
    let described = [named("input", &input), named("weight", &weight)];
    let operands: Vec<Named> = described.into_iter().chain(bias.as_ref().map(|it| named("bias", it))).collect();
    operands.iter().try_for_each(|other| check.alike(&operands[0], other))?;
    let geometry = Geometry::new(options.stride, options.padding, options.dilation, options.groups);
    let filters = &operands[1].shape;
    let output =
        geometry.output(&operands[0].shape, filters).map_err(|cause| Error::Shape { operation: check.0, cause })?;
    if let Some(bias) = operands.get(2) {
        check.require(
            bias.shape[0] == filters[0],
            "the bias is not as long as the output channels",
            &operands[1],
            bias,
        )?;
    }
    let pixels = output[2..].iter().fold(1, |all: usize, extent| all.saturating_mul(*extent));
    if !check
        .serves(&operands, Space { batch: output[0], m: pixels, n: output[1], k: filters[1..].iter().product() })?
    {
        return Ok(on_burn(input, weight, bias, options));
    }
    let inputs = [input, weight].map(Tensor::into_dispatch).into_iter().chain(bias.map(Tensor::into_dispatch));
    Ok(call(Call::Convolve(Part::Output, geometry), inputs.collect(), None).remove(0))
}
