use burn::backend::DispatchTensor;
use burn::tensor::{DType, Int, Tensor};
use burn_cubecl::tensor::CubeTensor;
use serde::{Deserialize, Serialize};

use super::dispatch::{Call, Check, Gradients, Op, Outline, Saved, Slot, Spec};
use super::grouped::{as_i32, times_own_matrix};
use super::{Activation, activate};
use crate::bridge::experts::Experts;
use crate::tile::Space;
use crate::tune::Tuner;
use crate::{Error, Reason};

/// For each token of `input [tokens, width]`, the sum over its `choices [tokens, k]` of that expert's gated MLP, times
/// that choice's entry of `shares`.
///
/// `gate` and `up` are `[experts, width, inner]`, and `down` is `[experts, inner, width]`. They may be quantized, and then
/// get no gradient. A choice outside the experts adds nothing. Nothing waits for the device, and the launches do not
/// depend on the number of experts.
///
/// ```
/// use burn::prelude::*;
/// use burn_tile::ops::{Activation, gated_experts};
///
/// let device = Device::default();
/// let weights = Tensor::<3>::from_data([[[1.0]], [[2.0]]], &device);
/// let (choices, shares) = (Tensor::from_data([[1, 0]], &device), Tensor::from_data([[0.75, 0.25]], &device));
/// let y = gated_experts(Tensor::ones([1, 1], &device), choices, shares, [(); 3].map(|()| weights.clone()), Activation::Relu)?;
/// assert_eq!(y.into_scalar::<f32>(), 0.75 * 8.0 + 0.25);
/// # Ok::<(), burn_tile::Error>(())
/// ```
///
/// # Errors
/// [`Error::Operands`] if the shapes do not go together, and otherwise as [`linear_with`](super::linear_with).
pub fn gated_experts(
    input: Tensor<2>,
    choices: Tensor<2, Int>,
    shares: Tensor<2>,
    [gate, up, down]: [Tensor<3>; 3],
    activation: Activation,
) -> Result<Tensor<2>, Error> {
    let shares = shares.cast(if input.dtype() == DType::F64 { DType::F64 } else { DType::F32 });
    let floats =
        [input, shares].map(Tensor::into_dispatch).into_iter().chain([gate, up, down].map(Tensor::into_dispatch));
    Ok(Call::new(GatedExperts { activation }, floats.chain([as_i32(choices).into_dispatch()]))?.result())
}

/// Takes the input, the shares, the three weights and the choices.
#[derive(Debug, Serialize, Deserialize)]
#[serde(tag = "op")]
pub(super) struct GatedExperts {
    pub activation: Activation,
}

impl GatedExperts {
    /// A backward pass sorts the choices again, so that no kernel follows indices that a client could have changed.
    fn on_tiles<'a>(&self, tuner: &'a Tuner, inputs: &[&'a CubeTensor]) -> Result<Experts<'a>, Reason> {
        Experts::new(tuner, [0, 1, 5].map(|nth| inputs[nth]), [2, 3, 4].map(|nth| inputs[nth]), self.activation)
    }
}

impl Op for GatedExperts {
    fn name(&self) -> &'static str {
        "gated_experts"
    }

    fn check(&self, inputs: &mut Check<'_>) -> Result<Outline, Error> {
        let (input, shares) = (inputs.of_rank(2, "input")?, inputs.parameter(2, "shares")?);
        let [gate, up, down] = [inputs.parameter(3, "gate")?, inputs.parameter(3, "up")?, inputs.parameter(3, "down")?];
        let (choices, &[experts, width, inner]) = (inputs.indices_of_rank(2, "choices")?, gate.shape) else {
            unreachable!()
        };
        inputs.require(input.shape[1] == width, "the inner dimensions differ", &input, &gate)?;
        inputs.require(up.shape == gate.shape, "the layers differ", &gate, &up)?;
        inputs.require(down.shape == [experts, inner, width], "the last layer does not lead back", &gate, &down)?;
        inputs.require(
            choices.shape[0] == input.shape[0],
            "there is not a row of choices for each token",
            &input,
            &choices,
        )?;
        inputs.require(shares.shape == choices.shape, "there is not one share for each choice", &choices, &shares)?;
        inputs.require(shares.dtype.size() >= 4, "the shares are not in f32", &input, &shares)?;
        let rows = choices.shape[0].saturating_mul(choices.shape[1]);
        let space = Space { batch: experts.min(1), m: rows, n: inner.max(width), k: inner.min(width) };
        Ok(Outline {
            results: vec![input.spec()],
            intermediates: vec![Spec::new([rows, inner], input.dtype); 2],
            space,
        })
    }

    fn is_trivial(&self, outline: &Outline) -> bool {
        outline.space.cells() == 0 || outline.space.k == 0
    }

    fn forward(&self, tuner: &Tuner, inputs: Vec<CubeTensor>, _: bool) -> Result<Vec<CubeTensor>, Reason> {
        self.on_tiles(tuner, &inputs.iter().collect::<Vec<_>>())?.forward()
    }

    fn compose<const D: usize>(&self, inputs: Vec<DispatchTensor>) -> Vec<DispatchTensor> {
        let [input, shares] = [0, 1].map(|nth| Tensor::<2>::from_dispatch(inputs[nth].clone()));
        let (weight, choices) = (
            |nth: usize| Tensor::from_dispatch(inputs[nth].clone()),
            Tensor::<2, Int>::from_dispatch(inputs[5].clone()),
        );
        let mixture = (0..choices.dims()[1]).fold(input.zeros_like(), |sum, nth| {
            let layer = |input: &Tensor<2>, own| {
                times_own_matrix(input.clone(), weight(own), &choices.clone().narrow(1, nth, 1))
            };
            let joined = activate(layer(&input, 2), self.activation) * layer(&input, 3);
            sum + layer(&joined, 4) * shares.clone().narrow(1, nth, 1)
        });
        vec![mixture.into_dispatch()]
    }

    fn reads_codes(&self, input: usize) -> bool {
        (2..5).contains(&input)
    }

    fn gradients(&self, tuner: &Tuner, saved: Saved<CubeTensor>) -> Result<Gradients<CubeTensor>, Reason> {
        let inputs = (0..saved.specs.len()).map(|nth| saved.get(Slot::Input(nth))).collect::<Result<Vec<_>, _>>()?;
        let before = [saved.get(Slot::Intermediate(0))?, saved.get(Slot::Intermediate(1))?];
        self.on_tiles(tuner, &inputs)?.gradients(before, saved.gradient()?, &saved.wanted)
    }
}
