use burn::backend::DispatchTensor;
use burn::tensor::activation::{gelu, gelu_approximate, relu, silu};
use burn::tensor::{DType, Tensor, module};
use burn_cubecl::tensor::CubeTensor;
use serde::{Deserialize, Serialize};

use super::dispatch::{Call, Check, Gradients, Named, Op, Outline, Saved, Slot, Spec, or_panic, swept};
use crate::bridge::{Choice, Matmul, bias_gradient, linear};
use crate::kernels::activation::Activation;
use crate::tile::Space;
use crate::tune::Tuner;
use crate::{Error, Reason};

/// `input @ weight + bias` over the last dimension of `input`, with `weight` shaped `[inputs, outputs]`.
/// The weight may be quantized, and then gets no gradient. With an input in f16 or bf16, the weight and the bias may be f32.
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
    let inputs = [input.into_dispatch(), weight.into_dispatch()].into_iter().chain(bias.map(Tensor::into_dispatch));
    Ok(Call::new(Linear { activation }, inputs)?.result())
}

/// Takes the input, the weight and any bias.
#[derive(Debug, Serialize, Deserialize)]
#[serde(tag = "op")]
pub(super) struct Linear {
    pub activation: Activation,
}

impl Linear {
    /// What the activation's gradient is read from. ReLU's result tells where it let its input through.
    fn activated(&self) -> Option<Slot> {
        match self.activation {
            Activation::Identity => None,
            Activation::Relu => Some(Slot::Result(0)),
            _ => Some(Slot::Intermediate(0)),
        }
    }

    pub fn outline(&self, input: &Named<'_>, space: Space) -> Outline {
        let output = Spec::new([&input.shape[..input.shape.len() - 1], &[space.n]].concat(), input.dtype);
        let intermediates = (self.activated() == Some(Slot::Intermediate(0))).then(|| output.clone());
        Outline { results: vec![output], intermediates: intermediates.into_iter().collect(), space }
    }

    /// The forward pass over the weight's first `outputs` columns.
    pub fn run(
        &self,
        tuner: &Tuner,
        inputs: &[CubeTensor],
        outputs: usize,
        training: bool,
    ) -> Result<Vec<CubeTensor>, Reason> {
        self.after(&Matmul::layer(tuner, &inputs[0], &inputs[1], false, outputs), inputs.get(2), training)
    }

    /// The forward pass of a layer whose product is `matmul`.
    pub fn after(
        &self,
        matmul: &Matmul<'_>,
        bias: Option<&CubeTensor>,
        training: bool,
    ) -> Result<Vec<CubeTensor>, Reason> {
        linear::forward(matmul, bias, self.activation, training && self.activated() == Some(Slot::Intermediate(0)))
    }

    /// The gradient of the bias, which is the op's input `bias`, and that of the product.
    pub fn product_gradient(
        &self,
        tuner: &Tuner,
        saved: &Saved<CubeTensor>,
        bias: usize,
    ) -> Result<(Option<CubeTensor>, CubeTensor), Reason> {
        let upstream = saved.gradient()?;
        let of_bias = saved.specs.get(bias).map_or(upstream.dtype, |it| it.dtype);
        let Some(slot) = self.activated() else {
            let sums = saved.if_wanted(bias, || bias_gradient(tuner, upstream, upstream.meta.rank() - 1, of_bias))?;
            return Ok((sums, upstream.clone()));
        };
        let (sums, gradient) =
            linear::bias_and_activation_gradients(tuner, [saved.get(slot)?, upstream], self.activation, of_bias)?;
        Ok((Some(sums), gradient))
    }
}

impl Op for Linear {
    fn name(&self) -> &'static str {
        "linear"
    }

    fn check(&self, inputs: &mut Check<'_>) -> Result<Outline, Error> {
        let (input, weight) = (inputs.tensor("input")?, inputs.parameter(2, "weight")?);
        Ok(self.outline(&input, check_layer(inputs, &input, &weight)?))
    }

    fn forward(&self, tuner: &Tuner, inputs: Vec<CubeTensor>, training: bool) -> Result<Vec<CubeTensor>, Reason> {
        self.run(tuner, &inputs, inputs[1].meta.shape()[1], training)
    }

    fn compose<const D: usize>(&self, mut inputs: Vec<DispatchTensor>) -> Vec<DispatchTensor> {
        let (input, weight) = (Tensor::<D>::from_dispatch(inputs.remove(0)), Tensor::from_dispatch(inputs.remove(0)));
        let before = linear_on_burn::<D>(input, weight, inputs.pop().map(Tensor::from_dispatch));
        vec![activate(before, self.activation).into_dispatch()]
    }

    fn reads_codes(&self, input: usize) -> bool {
        input == 1
    }

    fn saves(&self, slot: Slot, wanted: &[bool]) -> bool {
        match slot {
            Slot::Input(nth) => nth < 2 && wanted[1 - nth],
            other => self.activated() == Some(other),
        }
    }

    fn gradients(&self, tuner: &Tuner, saved: Saved<CubeTensor>) -> Result<Gradients<CubeTensor>, Reason> {
        let (for_bias, gradient) = self.product_gradient(tuner, &saved, 2)?;
        let for_weight = saved.if_wanted(1, || {
            Matmul::over_tokens(tuner, saved.get(Slot::Input(0))?, &gradient)
                .giving(saved.specs[1].dtype)?
                .compute(Choice::Tile)
        })?;
        let features = saved.specs[0].shape[gradient.meta.rank() - 1];
        let for_input = saved.if_wanted(0, || {
            Matmul::layer(tuner, &gradient, saved.get(Slot::Input(1))?, true, features).compute(Choice::Tile)
        })?;
        Ok(vec![for_input, for_weight, for_bias])
    }
}

/// From Burn's operations.
pub(crate) fn activate<const D: usize>(input: Tensor<D>, activation: Activation) -> Tensor<D> {
    match activation {
        Activation::Identity => input,
        Activation::Relu => relu(input),
        Activation::Gelu => gelu(input),
        Activation::GeluApproximate => gelu_approximate(input),
        Activation::Silu => silu(input),
    }
}

/// Burn's `linear`, whose reshape would take 0 features for "unchanged".
fn linear_on_burn<const D: usize>(input: Tensor<D>, weight: Tensor<2>, bias: Option<Tensor<1>>) -> Tensor<D> {
    let [features, outputs] = weight.dims();
    if features > 0 && matches!(weight.dtype(), DType::QFloat(_)) {
        // Burn's own `linear` reshapes the weight, which its CPU backend does by quantizing it anew.
        let mut shape = input.shape();
        let rows = input.reshape([shape.num_elements() / features, features]).matmul(weight);
        shape[D - 1] = outputs;
        return bias.into_iter().fold(rows, |rows, bias| rows + bias.unsqueeze()).reshape(shape);
    }
    if features > 0 {
        return module::linear(input, weight, bias);
    }
    let zeros = weight.sum_dim(0).squeeze_dim::<1>(0);
    input.sum_dim(D - 1) + bias.into_iter().fold(zeros, Tensor::add).unsqueeze()
}

/// Takes any bias, and gives the space of the layer's product.
pub(super) fn check_layer(inputs: &mut Check<'_>, input: &Named<'_>, weight: &Named<'_>) -> Result<Space, Error> {
    let bias = inputs.optional_vector("bias")?;
    check_features(inputs, input, weight, bias)
}

/// The same for a bias that has been taken.
pub(super) fn check_features(
    inputs: &Check<'_>,
    input: &Named<'_>,
    weight: &Named<'_>,
    bias: Option<Named<'_>>,
) -> Result<Space, Error> {
    let tokens = swept(input.shape, input.shape.len() - 1);
    inputs.require(tokens.k == weight.shape[0], "the inner dimensions differ", input, weight)?;
    if let Some(bias) = bias {
        inputs.require(bias.shape[0] == weight.shape[1], "the bias is not as long as the outputs", weight, &bias)?;
    }
    Ok(Space { m: tokens.n, n: weight.shape[1], ..tokens })
}
