use burn::backend::DispatchTensor;
use burn::tensor::{Tensor, activation};
use burn_cubecl::tensor::CubeTensor;
use burn_std::Metadata;
use burn_std::tensor::contiguous_strides;
use serde::{Deserialize, Serialize};

use super::dispatch::{Call, Check, Gradients, Op, Outline, Saved, Slot, or_panic, swept};
use crate::bridge::formula::RowFormula;
use crate::kernels::formula::Binary::{Mul, Sub};
use crate::kernels::formula::{Node, Unary};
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

impl Softmax {
    /// Starts a formula over rows that lie along `dim`, for a dense result that is shaped like `tensor`.
    fn rows_of(&self, tensor: &CubeTensor) -> (RowFormula, Metadata) {
        let shape = tensor.meta.shape();
        let layout = Metadata::new(shape.clone(), contiguous_strides(shape));
        (RowFormula::over(shape, layout.strides(), |dim| dim == self.dim), layout)
    }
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
        let (mut rows, layout) = self.rows_of(input);
        let x = rows.read_strided(input, input.meta.strides(), 0);
        rows.program.reduced = Some((Combiner::Exponentials { weighed: false }, vec![x]));

        let formula = &mut rows.program.formula;
        let [greatest, sum] = [0, 1].map(|field| formula.push(Node::Total(field)));
        let shifted = formula.binary(Sub, x, greatest);
        let output = if self.log {
            let log_of_sum = formula.unary(Unary::Log, sum);
            formula.binary(Sub, shifted, log_of_sum)
        } else {
            let (exponential, inverse) = (formula.unary(Unary::Exp, shifted), formula.unary(Unary::Recip, sum));
            formula.binary(Mul, exponential, inverse)
        };
        rows.write_terms(output, layout, input.dtype)?;
        rows.run(tuner, name, input)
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
        let (mut rows, layout) = self.rows_of(output);
        let [y, dy] = [output, saved.gradient()?].map(|it| rows.read_strided(it, it.meta.strides(), 0));

        let formula = &mut rows.program.formula;
        let term = if self.log { dy } else { formula.binary(Mul, dy, y) };
        let sum = formula.push(Node::Total(0));
        let gradient = if self.log {
            let probability = formula.unary(Unary::Exp, y);
            let share = formula.binary(Mul, probability, sum);
            formula.binary(Sub, dy, share)
        } else {
            let centred = formula.binary(Sub, dy, sum);
            formula.binary(Mul, y, centred)
        };
        rows.program.reduced = Some((Combiner::Sums(1), vec![term]));
        rows.write_terms(gradient, layout, output.dtype)?;
        Ok(rows.run(tuner, name, output)?.into_iter().map(Some).collect())
    }

    fn is_trivial(&self, outline: &Outline) -> bool {
        outline.results[0].shape.contains(&0)
    }
}
