use burn::backend::DispatchTensor;
use burn::tensor::{Tensor, activation};
use burn_cubecl::tensor::CubeTensor;
use serde::{Deserialize, Serialize};

use super::dispatch::{Call, Check, Gradients, Op, Outline, Saved, Slot, or_panic, swept};
use crate::bridge::dense_tensor;
use crate::bridge::rows::{Axes, Task};
use crate::kernels::softmax::*;
use crate::tile::Combiner;
use crate::tune::Tuner;
use crate::{Error, Reason};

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
/// Where [`try_softmax`] gives an error.
#[track_caller]
pub fn softmax<const D: usize>(input: Tensor<D>, dim: usize) -> Tensor<D> {
    or_panic(try_softmax(input, dim))
}

/// [`softmax`], with an error in place of a panic.
///
/// # Errors
/// [`Error::Shape`] if the tensor has no dimension `dim`, and otherwise as [`try_matmul`](super::try_matmul).
pub fn try_softmax<const D: usize>(input: Tensor<D>, dim: usize) -> Result<Tensor<D>, Error> {
    Ok(Call::new(Softmax { dim, log: false }, [input.into_dispatch()])?.result())
}

/// The logarithm of [`softmax`], which stays finite where that underflows.
///
/// # Panics
/// Where [`try_log_softmax`] gives an error.
#[track_caller]
pub fn log_softmax<const D: usize>(input: Tensor<D>, dim: usize) -> Tensor<D> {
    or_panic(try_log_softmax(input, dim))
}

/// [`log_softmax`], with an error in place of a panic.
///
/// # Errors
/// As [`try_softmax`].
pub fn try_log_softmax<const D: usize>(input: Tensor<D>, dim: usize) -> Result<Tensor<D>, Error> {
    Ok(Call::new(Softmax { dim, log: true }, [input.into_dispatch()])?.result())
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(tag = "op")]
pub(super) struct Softmax {
    pub dim: usize,
    pub log: bool,
}

impl Op for Softmax {
    fn name(&self) -> &'static str {
        if self.log { "log_softmax" } else { "softmax" }
    }

    fn check(&self, inputs: &mut Check<'_>) -> Result<Outline, Error> {
        let (input, dim) = (inputs.tensor("input")?, self.dim);
        inputs.shape(dim < input.shape.len(), || {
            format!("the input is {:?}, which has no dimension {dim}", input.shape)
        })?;
        Ok(Outline::of_one(input.spec(), swept(input.shape, dim)))
    }

    fn forward(&self, tuner: &Tuner, inputs: Vec<CubeTensor>, _: bool) -> Result<Vec<CubeTensor>, Reason> {
        let (input, name) = (&inputs[0], if self.log { "log-softmax" } else { "softmax" });
        let axes = Axes::new(input.meta.shape(), [self.dim]);
        let x = axes.operand(input);
        let task = Task::sweeping(tuner, name, Combiner::Exponentials { weighed: false }, &axes, &[&x]);
        let (output, ()) = task.run(&|launch, output| {
            let sweep = ProbabilitiesLaunch::new(x.view(), output.dense_argument(), self.log);
            launch.run::<Exponentials, (), Probabilities>(ExponentialsLaunch::new(x.view()), (), sweep)
        })?;
        Ok(vec![dense_tensor(input, axes.shape, output, input.dtype)])
    }

    fn compose<const D: usize>(&self, mut inputs: Vec<DispatchTensor>) -> Vec<DispatchTensor> {
        let input = Tensor::<D>::from_dispatch(inputs.remove(0));
        let output =
            if self.log { activation::log_softmax(input, self.dim) } else { activation::softmax(input, self.dim) };
        vec![output.into_dispatch()]
    }

    fn saves(&self, slot: Slot, _: &[bool]) -> bool {
        slot == Slot::Result(0)
    }

    fn gradients(&self, tuner: &Tuner, saved: Saved<CubeTensor>) -> Result<Gradients<CubeTensor>, Reason> {
        let (output, name) =
            (saved.get(Slot::Result(0))?, if self.log { "log-softmax-backward" } else { "softmax-backward" });
        let axes = Axes::new(output.meta.shape(), [self.dim]);
        let [y, dy] = [output, saved.gradient()?].map(|it| axes.operand(it));
        let (result, ()) =
            Task::sweeping(tuner, name, Combiner::Sums(1), &axes, &[&y, &dy]).run(&|launch, result| {
                let terms = SoftmaxGradientSumLaunch::new(y.view(), dy.view(), self.log);
                let sweep = SoftmaxGradientLaunch::new(y.view(), dy.view(), result.dense_argument(), self.log);
                launch.run::<SoftmaxGradientSum, (), SoftmaxGradient>(terms, (), sweep)
            })?;
        Ok(vec![Some(dense_tensor(output, axes.shape, result, output.dtype))])
    }
}
