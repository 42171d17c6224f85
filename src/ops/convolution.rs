use burn::backend::DispatchTensor;
use burn::tensor::ops::ConvOptions;
use burn::tensor::{Tensor, module};
use burn_cubecl::tensor::CubeTensor;
use serde::{Deserialize, Serialize};

use super::dispatch::{Call, Check, Gradients, Op, Outline, Saved, Slot, Spec};
use crate::bridge::bias_gradient;
use crate::bridge::convolution::{Convolving, options};
use crate::kernels::convolution::{Geometry, Part};
use crate::tile::Space;
use crate::tune::Tuner;
use crate::{Error, Reason};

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
    convolve([input, weight], bias, options)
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
    convolve([input, weight], bias, options)
}

fn convolve<const D: usize, const N: usize>(
    tensors: [Tensor<D>; 2],
    bias: Option<Tensor<1>>,
    options: ConvOptions<N>,
) -> Result<Tensor<D>, Error> {
    let op = Convolve {
        rank: D,
        geometry: Geometry::new(options.stride, options.padding, options.dilation, options.groups),
    };
    Ok(Call::new(op, tensors.map(Tensor::into_dispatch).into_iter().chain(bias.map(Tensor::into_dispatch)))?.result())
}

/// Takes the input, the weight and any bias.
#[derive(Debug, Serialize, Deserialize)]
#[serde(tag = "op")]
pub(super) struct Convolve {
    pub rank: usize,
    pub geometry: Geometry,
}

impl Op for Convolve {
    fn name(&self) -> &'static str {
        if self.rank == 3 { "conv1d" } else { "conv2d" }
    }

    fn check(&self, inputs: &mut Check<'_>) -> Result<Outline, Error> {
        let is_known = self.rank <= 4 && self.geometry.suits(self.rank);
        inputs.option(is_known, || format!("{:?} does not suit a rank of {}", self.geometry, self.rank))?;
        let (input, weight) = (inputs.of_rank(self.rank, "input")?, inputs.parameter(self.rank, "weight")?);
        let output = self.geometry.output(input.shape, weight.shape).map_err(|cause| inputs.bad_shape(cause))?;
        if let Some(bias) = inputs.optional_vector("bias")? {
            let fits = bias.shape[0] == weight.shape[0];
            inputs.require(fits, "the bias is not as long as the output channels", &weight, &bias)?;
        }
        let pixels = output[2..].iter().fold(1, |all: usize, extent| all.saturating_mul(*extent));
        let space = Space { batch: output[0], m: pixels, n: output[1], k: weight.shape[1..].iter().product() };
        Ok(Outline::of_one(Spec::new(output, input.dtype), space))
    }

    fn forward(&self, tuner: &Tuner, inputs: Vec<CubeTensor>, _: bool) -> Result<Vec<CubeTensor>, Reason> {
        Ok(vec![Convolving::new(Part::Output, self.geometry, &inputs[0], &inputs[1], inputs.get(2)).run(tuner)])
    }

    fn compose<const D: usize>(&self, mut inputs: Vec<DispatchTensor>) -> Vec<DispatchTensor> {
        let (input, weight, bias) = (inputs.remove(0), inputs.remove(0), inputs.pop().map(Tensor::from_dispatch));
        fn lift<const R: usize>(tensor: DispatchTensor) -> Tensor<R> {
            Tensor::from_dispatch(tensor)
        }
        let geometry = &self.geometry;
        vec![match D {
            3 => module::conv1d(lift(input), lift(weight), bias, options(geometry)).into_dispatch(),
            _ => module::conv2d(lift(input), lift(weight), bias, options(geometry)).into_dispatch(),
        }]
    }

    fn saves(&self, slot: Slot, _: &[bool]) -> bool {
        matches!(slot, Slot::Input(0 | 1))
    }

    fn gradients(&self, tuner: &Tuner, saved: Saved<CubeTensor>) -> Result<Gradients<CubeTensor>, Reason> {
        let (input, weight, upstream) = (saved.get(Slot::Input(0))?, saved.get(Slot::Input(1))?, saved.gradient()?);
        let run = |part| Ok(Convolving::new(part, self.geometry, input, weight, Some(upstream)).run(tuner));
        let for_input = saved.if_wanted(0, || run(Part::InputGradient))?;
        let for_weight = saved.if_wanted(1, || run(Part::WeightGradient))?;
        Ok(vec![for_input, for_weight, saved.if_wanted(2, || bias_gradient(tuner, upstream, 1, saved.specs[2].dtype))?])
    }
}
