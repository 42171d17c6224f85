use burn::backend::DispatchTensor;
use burn::tensor::{DType, Int, Tensor};
use burn_cubecl::tensor::CubeTensor;
use serde::{Deserialize, Serialize};

use super::dispatch::{Call, Check, Gradients, Op, Outline, Saved, Slot, Spec, or_panic};
use crate::bridge::Choice;
use crate::bridge::grouped::Grouped;
use crate::tile::Space;
use crate::tune::Tuner;
use crate::{Error, Reason};

/// Consecutive runs of the rows of `input [rows, inputs]`, each times its own matrix of `weights [groups, inputs, outputs]`.
/// The weights may be quantized, and then get no gradient.
///
/// The runs' `sizes` stay on the device. A negative one counts as 0, and runs are cut off at the last row. Rows after the
/// last run give zeros, and are not read.
///
/// ```
/// use burn::prelude::*;
///
/// let device = Device::default();
/// let (x, weights) = (Tensor::ones([4, 1], &device), Tensor::from_data([[[10.0]], [[20.0]]], &device));
/// let y = burn_tile::ops::grouped_matmul(x, weights, Tensor::from_data([2, 1], &device));
/// assert_eq!(y.into_data().iter().collect::<Vec<f32>>(), [10.0, 10.0, 20.0, 0.0]);
/// ```
///
/// # Panics
/// Where [`try_grouped_matmul`] gives an error.
#[track_caller]
pub fn grouped_matmul(input: Tensor<2>, weights: Tensor<3>, sizes: Tensor<1, Int>) -> Tensor<2> {
    or_panic(try_grouped_matmul(input, weights, sizes))
}

/// [`grouped_matmul`], with an error in place of a panic.
///
/// # Errors
/// [`Error::Operands`] unless there is one size for each matrix, and otherwise as [`linear_with`](super::linear_with).
pub fn try_grouped_matmul(input: Tensor<2>, weights: Tensor<3>, sizes: Tensor<1, Int>) -> Result<Tensor<2>, Error> {
    Ok(Call::new(GroupedMatmul {}, [input.into_dispatch(), weights.into_dispatch(), as_i32(sizes).into_dispatch()])?
        .result())
}

/// What an i32 cannot hold becomes -1 or its greatest value.
pub(super) fn as_i32<const D: usize>(numbers: Tensor<D, Int>) -> Tensor<D, Int> {
    match numbers.dtype() {
        DType::I64 => numbers.clamp(-1, i32::MAX),
        DType::U32 | DType::U64 => numbers.clamp_max(i32::MAX),
        _ => numbers,
    }
    .cast(DType::I32)
}

/// From Burn's operations: each matrix of `weights` times the rows whose `groups` entry is its own, and zeros for any
/// other row. It multiplies every row by every matrix.
pub(super) fn times_own_matrix(input: Tensor<2>, weights: Tensor<3>, groups: &Tensor<2, Int>) -> Tensor<2> {
    let ([rows, inputs], [count, _, outputs]) = (input.dims(), weights.dims());
    let weights = weights.dequantize().cast(input.dtype());
    let zeros = Tensor::zeros([rows, outputs], (&input.device(), input.dtype()));
    (0..count).fold(zeros, |sum, group| {
        let is_other = groups.clone().not_equal_scalar(group as i64);
        let own = input.clone().mask_fill(is_other.clone().expand([rows, inputs]), 0);
        sum + own
            .matmul(weights.clone().narrow(0, group, 1).squeeze_dim(0))
            .mask_fill(is_other.expand([rows, outputs]), 0)
    })
}

/// Takes the input, the weights and the sizes.
#[derive(Debug, Serialize, Deserialize)]
#[serde(tag = "op")]
pub(super) struct GroupedMatmul {}

impl Op for GroupedMatmul {
    fn name(&self) -> &'static str {
        "grouped_matmul"
    }

    fn check(&self, inputs: &mut Check<'_>) -> Result<Outline, Error> {
        let (input, weights, sizes) =
            (inputs.of_rank(2, "input")?, inputs.parameter(3, "weights")?, inputs.indices("sizes")?);
        inputs.require(input.shape[1] == weights.shape[1], "the inner dimensions differ", &input, &weights)?;
        inputs.require(
            sizes.shape[0] == weights.shape[0],
            "there is not one size for each matrix",
            &weights,
            &sizes,
        )?;
        let space = Space { batch: sizes.shape[0].min(1), m: input.shape[0], n: weights.shape[2], k: input.shape[1] };
        Ok(Outline::of_one(Spec::new([space.m, space.n], input.dtype), space))
    }

    fn is_trivial(&self, outline: &Outline) -> bool {
        outline.space.cells() == 0 || outline.space.k == 0
    }

    fn forward(&self, tuner: &Tuner, inputs: Vec<CubeTensor>, _: bool) -> Result<Vec<CubeTensor>, Reason> {
        let grouped = Grouped::of_sizes(tuner, &inputs[2], inputs[0].meta.shape()[0])?;
        Ok(vec![grouped.times((&inputs[0]).into(), &inputs[1], false)?.compute(Choice::Tile)?])
    }

    fn compose<const D: usize>(&self, inputs: Vec<DispatchTensor>) -> Vec<DispatchTensor> {
        let (input, sizes) =
            (Tensor::<2>::from_dispatch(inputs[0].clone()), Tensor::<1, Int>::from_dispatch(inputs[2].clone()));
        let rows =
            Tensor::<1, Int>::arange(0..input.dims()[0] as i64, (&input.device(), DType::I32)).unsqueeze_dim::<2>(1);
        // A row's group is the number of runs that end before it.
        let ends = sizes.clamp(0, input.dims()[0] as i64).cumsum(0).unsqueeze::<2>();
        let groups = ends.lower_equal(rows).int().sum_dim(1);
        vec![times_own_matrix(input, Tensor::from_dispatch(inputs[1].clone()), &groups).into_dispatch()]
    }

    fn reads_codes(&self, input: usize) -> bool {
        input == 1
    }

    fn saves(&self, slot: Slot, wanted: &[bool]) -> bool {
        matches!(slot, Slot::Input(nth) if nth == 2 || wanted[1 - nth])
    }

    fn gradients(&self, tuner: &Tuner, saved: Saved<CubeTensor>) -> Result<Gradients<CubeTensor>, Reason> {
        let (upstream, input) = (saved.gradient()?, |nth| saved.get(Slot::Input(nth)));
        let grouped = Grouped::of_sizes(tuner, input(2)?, upstream.meta.shape()[0])?;
        let for_input =
            saved.if_wanted(0, || grouped.times(upstream.into(), input(1)?, true)?.compute(Choice::Tile))?;
        let for_weights = saved.if_wanted(1, || {
            grouped.over_rows(input(0)?.into(), upstream.into())?.giving(saved.specs[1].dtype)?.compute(Choice::Tile)
        })?;
        Ok(vec![for_input, for_weights])
    }
}
