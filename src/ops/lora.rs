use burn::backend::DispatchTensor;
use burn::tensor::Tensor;
use burn_cubecl::tensor::CubeTensor;
use serde::{Deserialize, Serialize};

use super::Activation;
use super::dispatch::{Call, Check, Gradients, Op, Outline, Saved, Slot, Spec};
use super::linear::{Linear, check_layer};
use crate::bridge::layout::dense;
use crate::bridge::{Choice, Matmul, bias_gradient};
use crate::tune::Tuner;
use crate::{Error, Reason};

const PLAIN: Linear = Linear { activation: Activation::Identity };

/// `input @ base + bias + (input @ a) @ b * scale`: a frozen layer with a low-rank adapter. Unlike Burn's own, it never
/// forms the dense weight or a gradient of that size.
///
/// `base` is `[inputs, outputs]`, may be quantized, and gets no gradient. `a` is `[inputs, rank]`, and `b` is
/// `[rank, outputs]`.
///
/// ```
/// use burn::prelude::*;
///
/// let device = Device::default();
/// let ones = |shape| Tensor::<2>::ones(shape, &device);
/// let y = burn_tile::ops::lora_linear(ones([1, 8]), ones([8, 3]), None, [ones([8, 2]), ones([2, 3])], 0.5)?;
/// assert_eq!(y.into_data().iter().collect::<Vec<f32>>(), [16.0; 3]);
/// # Ok::<(), burn_tile::Error>(())
/// ```
///
/// # Errors
/// As [`linear_with`](super::linear_with), and [`Error::Shape`] if the adapter is not shaped for the base.
pub fn lora_linear<const D: usize>(
    input: Tensor<D>,
    base: Tensor<2>,
    bias: Option<Tensor<1>>,
    [a, b]: [Tensor<2>; 2],
    scale: f64,
) -> Result<Tensor<D>, Error> {
    // Detaching a quantized tensor would dequantize it.
    let base = if base.dtype().is_float() { base.detach().set_require_grad(false) } else { base };
    let parameters = [a, b, base].map(Tensor::into_dispatch).into_iter().chain(bias.map(Tensor::into_dispatch));
    Ok(Call::new(Lora { scale }, [input.into_dispatch()].into_iter().chain(parameters))?.result())
}

/// Takes the input, the adapter's two factors, the base and any bias. Its intermediate is `input @ a * scale`.
#[derive(Debug, Serialize, Deserialize)]
#[serde(tag = "op")]
pub(super) struct Lora {
    pub scale: f64,
}

/// The inputs of the frozen layer alone.
fn frozen<T: Clone>(inputs: &[T]) -> Vec<T> {
    [&inputs[..1], &inputs[3..]].concat()
}

impl Op for Lora {
    fn name(&self) -> &'static str {
        "lora_linear"
    }

    fn check(&self, inputs: &mut Check<'_>) -> Result<Outline, Error> {
        let (input, a, b) = (inputs.tensor("input")?, inputs.parameter(2, "a")?, inputs.parameter(2, "b")?);
        let base = inputs.parameter(2, "base")?;
        inputs.shape([a.shape[0], b.shape[1]] == base.shape && a.shape[1] == b.shape[0], || {
            format!("a is {:?} and b is {:?}, whose product is not the base's {:?}", a.shape, b.shape, base.shape)
        })?;
        let narrow = Spec::new([&input.shape[..input.shape.len() - 1], &a.shape[1..]].concat(), input.dtype);
        Ok(Outline { intermediates: vec![narrow], ..PLAIN.outline(&input, check_layer(inputs, &input, &base)?) })
    }

    fn forward(&self, tuner: &Tuner, inputs: Vec<CubeTensor>, _: bool) -> Result<Vec<CubeTensor>, Reason> {
        let (rank, outputs) = (inputs[2].meta.shape()[0], inputs[2].meta.shape()[1]);
        let narrow = Matmul::layer(tuner, &inputs[0], &inputs[1], false, rank).scaled(self.scale as f32)?;
        let output = PLAIN.forward(tuner, frozen(&inputs), false)?.remove(0);
        Matmul::layer(tuner, &narrow, &inputs[2], false, outputs).add_to(&output)?;
        Ok(vec![output, narrow])
    }

    fn compose<const D: usize>(&self, inputs: Vec<DispatchTensor>) -> Vec<DispatchTensor> {
        let layer = |inputs| Tensor::<D>::from_dispatch(PLAIN.compose::<D>(inputs).remove(0));
        let narrow = layer(inputs[..2].to_vec()) * self.scale;
        vec![(layer(frozen(&inputs)) + layer(vec![narrow.into_dispatch(), inputs[2].clone()])).into_dispatch()]
    }

    fn reads_codes(&self, input: usize) -> bool {
        input == 3
    }

    fn saves(&self, slot: Slot, wanted: &[bool]) -> bool {
        match slot {
            Slot::Input(0) => wanted[1],
            Slot::Input(1 | 3) => wanted[0],
            Slot::Input(2) => wanted[0] || wanted[1],
            Slot::Intermediate(0) => wanted[2],
            _ => false,
        }
    }

    fn gradients(&self, tuner: &Tuner, saved: Saved<CubeTensor>) -> Result<Gradients<CubeTensor>, Reason> {
        let (upstream, [features, rank]) = (saved.gradient()?, [0, 1].map(|dim| saved.specs[1].shape[dim]));
        let narrow =
            || Matmul::layer(tuner, upstream, saved.get(Slot::Input(2))?, true, rank).scaled(self.scale as f32);
        let for_narrow = saved.wanted[..2].contains(&true).then(narrow).transpose()?;
        let for_narrow = || for_narrow.as_ref().ok_or(Reason::MissingTensor);
        let over_tokens = |nth: usize, lhs, rhs| {
            Matmul::over_tokens(tuner, lhs, rhs).giving(saved.specs[nth].dtype)?.compute(Choice::Tile)
        };
        let for_input = saved.if_wanted(0, || {
            let through = |gradient, nth| {
                Ok::<_, Reason>(Matmul::layer(tuner, gradient, saved.get(Slot::Input(nth))?, true, features))
            };
            let sum = dense(through(upstream, 3)?.compute(Choice::Tile)?);
            through(for_narrow()?, 1)?.add_to(&sum).map(|()| sum)
        })?;
        let for_a = saved.if_wanted(1, || over_tokens(1, saved.get(Slot::Input(0))?, for_narrow()?))?;
        let for_b = saved.if_wanted(2, || over_tokens(2, saved.get(Slot::Intermediate(0))?, upstream))?;
        let for_bias =
            saved.if_wanted(4, || bias_gradient(tuner, upstream, upstream.meta.rank() - 1, saved.specs[4].dtype))?;
        Ok([for_input, for_a, for_b, None, for_bias].into_iter().take(saved.specs.len()).collect())
    }
}
