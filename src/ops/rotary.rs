use burn::backend::DispatchTensor;
use burn::tensor::{Tensor, s};
use burn_cubecl::tensor::CubeTensor;
use serde::{Deserialize, Serialize};

use super::dispatch::{Call, Check, Gradients, Op, Outline, Saved, Slot, swept};
use crate::bridge::formula::{Columns, RowFormula};
use crate::kernels::formula::{Binary, Unary};
use crate::tune::Tuner;
use crate::{Error, Reason};

/// Which two features a rotary embedding turns together.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Pairing {
    /// `2i` and `2i + 1`, as in Burn's `RotaryEncoding` and in GGUF files.
    #[default]
    Neighbours,
    /// `i` and `i + features / 2`: the rotate-half form of `transformers`.
    Halves,
}

/// Turns each pair of features by its angle, in one kernel.
///
/// `cos` and `sin` have half as many features as `input`, and their other dimensions broadcast to its own. They are
/// constants, and get no gradient.
///
/// ```
/// use burn::prelude::*;
/// use burn_tile::ops::{Pairing, rotary};
///
/// let device = Device::default();
/// let row = |values: &[f32]| Tensor::<1>::from_data(values, &device);
/// let turned = rotary(row(&[1.0, 2.0, 3.0, 4.0]), row(&[1.0, 0.0]), row(&[0.0, 1.0]), Pairing::Halves)?;
/// assert_eq!(turned.into_data().iter().collect::<Vec<f32>>(), [1.0, -4.0, 3.0, 2.0]);
/// # Ok::<(), burn_tile::Error>(())
/// ```
///
/// # Errors
/// [`Error::Operands`] if the tables do not suit the input, and otherwise as [`try_matmul`](super::try_matmul).
pub fn rotary<const D: usize>(
    input: Tensor<D>,
    cos: Tensor<D>,
    sin: Tensor<D>,
    pairing: Pairing,
) -> Result<Tensor<D>, Error> {
    let [cos, sin] = [cos, sin].map(|it| it.detach().set_require_grad(false));
    Ok(Call::new(Rotary { pairing }, [input, cos, sin].map(Tensor::into_dispatch))?.result())
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(tag = "op")]
pub(super) struct Rotary {
    pub pairing: Pairing,
}

impl Rotary {
    fn turn(&self, tuner: &Tuner, [input, cos, sin]: [&CubeTensor; 3], is_back: bool) -> Result<CubeTensor, Reason> {
        let (&features, rows) = input.meta.shape().split_last().ok_or(Reason::EmptyAxis)?;
        if input.meta.num_elements() == 0 {
            return Ok(input.clone());
        }
        let mut turned = RowFormula::new(rows, features / 2);
        let sides = [0, 1].map(|side| match self.pairing {
            Pairing::Neighbours => Columns { first: side, step: 2 },
            Pairing::Halves => Columns { first: side * features / 2, step: 1 },
        });
        let ([x, y], [cos, sin]) =
            (sides.map(|it| turned.read(input, it)), [cos, sin].map(|it| turned.read(it, Columns::ALL)));
        let formula = &mut turned.program.formula;
        let sin = if is_back { formula.unary(Unary::Neg, sin) } else { sin };
        let [first, second] = [(x, Binary::Sub, y), (y, Binary::Add, x)].map(|(own, sign, other)| {
            let [along, across] = [(own, cos), (other, sin)].map(|(lhs, rhs)| formula.binary(Binary::Mul, lhs, rhs));
            formula.binary(sign, along, across)
        });
        turned.write(features, input.dtype, &[(first, sides[0]), (second, sides[1])])?;
        Ok(turned.run(tuner, if is_back { "rotary-backward" } else { "rotary" }, input)?.remove(0))
    }
}

impl Op for Rotary {
    fn name(&self) -> &'static str {
        "rotary"
    }

    fn check(&self, inputs: &mut Check<'_>) -> Result<Outline, Error> {
        let input = inputs.tensor("input")?;
        for name in ["cos", "sin"] {
            let table = inputs.of_rank(input.shape.len(), name)?;
            let is_half = table.last_extent().checked_mul(2) == Some(input.last_extent());
            inputs.require(is_half, "a table has an angle for each two features", &input, &table)?;
            let broadcasts =
                table.shape.iter().zip(input.shape).rev().skip(1).all(|(own, all)| [1, *all].contains(own));
            inputs.require(broadcasts, "the table does not broadcast to the input", &input, &table)?;
        }
        Ok(Outline::of_one(input.spec(), swept(input.shape, input.shape.len() - 1)))
    }

    fn forward(&self, tuner: &Tuner, inputs: Vec<CubeTensor>, _: bool) -> Result<Vec<CubeTensor>, Reason> {
        Ok(vec![self.turn(tuner, [0, 1, 2].map(|nth| &inputs[nth]), false)?])
    }

    fn compose<const D: usize>(&self, inputs: Vec<DispatchTensor>) -> Vec<DispatchTensor> {
        let [input, cos, sin] = [0, 1, 2].map(|nth| Tensor::<D>::from_dispatch(inputs[nth].clone()));
        let (shape, half) = (input.shape(), cos.dims()[D - 1]);
        let [x, y] = match self.pairing {
            Pairing::Neighbours => [s![0..;2], s![1..;2]],
            Pairing::Halves => [s![..half], s![half..]],
        }
        .map(|side| input.clone().slice_dim(D - 1, side));
        let sides = vec![x.clone() * cos.clone() - y.clone() * sin.clone(), y * cos + x * sin];
        let turned = match self.pairing {
            Pairing::Neighbours => {
                Tensor::cat(sides.into_iter().map(|it| it.reshape([-1, 1])).collect(), 1).reshape(shape)
            }
            Pairing::Halves => Tensor::cat(sides, D - 1),
        };
        vec![turned.into_dispatch()]
    }

    fn saves(&self, slot: Slot, _: &[bool]) -> bool {
        matches!(slot, Slot::Input(1 | 2))
    }

    fn gradients(&self, tuner: &Tuner, saved: Saved<CubeTensor>) -> Result<Gradients<CubeTensor>, Reason> {
        let tensors = [saved.gradient()?, saved.get(Slot::Input(1))?, saved.get(Slot::Input(2))?];
        Ok(vec![Some(self.turn(tuner, tensors, true)?), None, None])
    }
}
