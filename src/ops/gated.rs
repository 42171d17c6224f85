use burn::backend::DispatchTensor;
use burn::tensor::Tensor;
use burn_cubecl::tensor::CubeTensor;
use serde::{Deserialize, Serialize};

use super::dispatch::{Call, Check, Gradients, Op, Outline, Saved, Slot, swept};
use super::linear::{Linear, check_layer};
use super::{Activation, activate, linear_with};
use crate::bridge::formula::{Columns, RowFormula};
use crate::bridge::group::Layers;
use crate::kernels::formula::{Binary, Formula, Node, Unary};
use crate::kernels::matmul::Group;
use crate::tune::Tuner;
use crate::{Error, Reason};

/// A layer's weight, shaped `[inputs, outputs]`, and its bias.
type Layer = (Tensor<2>, Option<Tensor<1>>);

/// `activation(input @ gate) * (input @ up)`, each product with any bias: the first half of a gated MLP. The weights may
/// be quantized.
///
/// Up to four tokens take one launch when no gradient is needed. Otherwise it is two [`linear_with`] and [`gated`].
///
/// ```
/// use burn::prelude::*;
/// use burn_tile::ops::{Activation, gated_linear};
///
/// let device = Device::default();
/// let layer = |value: f32| (Tensor::<2>::full([8, 2], value, &device), None);
/// let y = gated_linear(Tensor::<2>::ones([1, 8], &device), layer(0.5), layer(-1.0), Activation::Relu)?;
/// assert_eq!(y.into_data().iter().collect::<Vec<f32>>(), [-32.0; 2]);
/// # Ok::<(), burn_tile::Error>(())
/// ```
///
/// # Errors
/// As [`linear_with`], and [`Error::Shape`] if the two weights differ in shape.
pub fn gated_linear<const D: usize>(
    input: Tensor<D>,
    gate: Layer,
    up: Layer,
    activation: Activation,
) -> Result<Tensor<D>, Error> {
    if gate.0.dims() != up.0.dims() {
        let cause = format!("the gate is {:?}, and the other weight is {:?}", gate.0.dims(), up.0.dims());
        return Err(Error::Shape { operation: "gated_linear", cause });
    }
    let biases = gate.1.iter().chain(&up.1).map(Tensor::device);
    let is_tracked = biases.chain([input.device(), gate.0.device(), up.0.device()]).any(|it| it.is_autodiff());
    let is_decoding = !is_tracked && input.dims()[..D - 1].iter().product::<usize>() <= Group::MAX_ROWS;
    if is_decoding && gate.1.is_some() == up.1.is_some() {
        let layers = [gate.clone(), up.clone()]
            .into_iter()
            .flat_map(|(weight, bias)| [Some(weight.into_dispatch()), bias.map(Tensor::into_dispatch)]);
        let op = Gated { activation, has_biases: gate.1.is_some() };
        if let Some(call) = Call::new(op, [input.clone().into_dispatch()].into_iter().chain(layers.flatten()))
            .ok()
            .filter(Call::is_served)
        {
            return Ok(call.result());
        }
    }
    let [gate, up] = [gate, up].map(|(weight, bias)| linear_with(input.clone(), weight, bias, Activation::Identity));
    gated(gate?, up?, activation)
}

/// `activation(gate) * up` in one kernel, and in one more backward, which needs only these two.
///
/// ```
/// use burn::prelude::*;
/// use burn_tile::ops::{Activation, gated};
///
/// let row = |values: [f32; 2]| Tensor::<1>::from_data(values, &Device::default());
/// let y = gated(row([-1.0, 2.0]), row([5.0, 3.0]), Activation::Relu)?;
/// assert_eq!(y.into_data().iter().collect::<Vec<f32>>(), [0.0, 6.0]);
/// # Ok::<(), burn_tile::Error>(())
/// ```
///
/// # Errors
/// [`Error::Operands`] if the two differ in shape, and otherwise as [`try_matmul`](super::try_matmul).
pub fn gated<const D: usize>(gate: Tensor<D>, up: Tensor<D>, activation: Activation) -> Result<Tensor<D>, Error> {
    Ok(Call::new(Gate { activation }, [gate, up].map(Tensor::into_dispatch))?.result())
}

/// Takes the input, and then each layer's weight with any bias. It has no backward pass.
#[derive(Debug, Serialize, Deserialize)]
#[serde(tag = "op")]
pub(super) struct Gated {
    pub activation: Activation,
    pub has_biases: bool,
}

impl Gated {
    /// The inputs of each layer alone.
    fn layers<T: Clone>(&self, inputs: &[T]) -> [(Linear, Vec<T>); 2] {
        let each = 1 + usize::from(self.has_biases);
        [(0, self.activation), (each, Activation::Identity)]
            .map(|(start, activation)| (Linear { activation }, [&inputs[..1], &inputs[1 + start..][..each]].concat()))
    }
}

impl Op for Gated {
    fn name(&self) -> &'static str {
        "gated_linear"
    }

    fn check(&self, inputs: &mut Check<'_>) -> Result<Outline, Error> {
        let (input, gate) = (inputs.tensor("input")?, inputs.parameter(2, "gate")?);
        if self.has_biases {
            let bias = inputs.parameter(1, "the gate's bias")?;
            inputs.require(bias.shape == &gate.shape[1..], "the bias is not one for each output", &gate, &bias)?;
        }
        let (up, has_bias) = (inputs.parameter(2, "weight")?, inputs.floats_left() > 0);
        inputs.require(gate.shape == up.shape && has_bias == self.has_biases, "the layers differ", &gate, &up)?;
        Ok(Linear { activation: Activation::Identity }.outline(&input, check_layer(inputs, &input, &up)?))
    }

    fn forward(&self, tuner: &Tuner, inputs: Vec<CubeTensor>, _: bool) -> Result<Vec<CubeTensor>, Reason> {
        let mut formula = Formula::default();
        let [gate, up] = [0, 1].map(|nth| formula.push(Node::Total(nth)));
        let gate = formula.unary(Unary::Activate(self.activation), gate);
        let (last, layers) = (formula.binary(Binary::Mul, gate, up), self.layers(&inputs));
        let nth = |nth: usize| layers.iter().filter_map(|it| it.1.get(nth).cloned()).collect::<Vec<_>>();
        let biases: Vec<_> = nth(2).into_iter().map(Some).collect();
        if let Some(Ok(joined)) =
            Layers::new(tuner, &inputs[0], &nth(1), &biases, Some((formula, last))).map(|it| it.compute())
        {
            return Ok(joined);
        }
        let [gate, up] = layers.map(|(layer, inputs)| layer.forward(tuner, inputs, false));
        Gate { activation: Activation::Identity }.on_rows(tuner, [&gate?.remove(0), &up?.remove(0)], None)
    }

    fn compose<const D: usize>(&self, inputs: Vec<DispatchTensor>) -> Vec<DispatchTensor> {
        let [gate, up] = self
            .layers(&inputs)
            .map(|(layer, inputs)| Tensor::<D>::from_dispatch(layer.compose::<D>(inputs).remove(0)));
        vec![(gate * up).into_dispatch()]
    }

    fn reads_codes(&self, input: usize) -> bool {
        input == 1 || input == 2 + usize::from(self.has_biases)
    }
}

/// Takes the gate and what it multiplies.
#[derive(Debug, Serialize, Deserialize)]
#[serde(tag = "op")]
pub(super) struct Gate {
    pub activation: Activation,
}

impl Gate {
    /// Its result, or from that one's `gradient` those of both inputs.
    fn on_rows(
        &self,
        tuner: &Tuner,
        inputs: [&CubeTensor; 2],
        gradient: Option<&CubeTensor>,
    ) -> Result<Vec<CubeTensor>, Reason> {
        let (&length, leading) = inputs[0].meta.shape().split_last().ok_or(Reason::EmptyAxis)?;
        if inputs[0].meta.num_elements() == 0 {
            return Ok(vec![inputs[0].clone(); 1 + gradient.iter().len()]);
        }
        let mut rows = RowFormula::new(leading, length);
        let ([gate, up], gradient) =
            (inputs.map(|it| rows.read(it, Columns::ALL)), gradient.map(|it| rows.read(it, Columns::ALL)));
        let formula = &mut rows.program.formula;
        let activated = formula.unary(Unary::Activate(self.activation), gate);
        let results = match gradient {
            None => vec![formula.binary(Binary::Mul, activated, up)],
            Some(gradient) => {
                let [for_activated, for_up] = [up, activated].map(|it| formula.binary(Binary::Mul, gradient, it));
                vec![formula.binary(Binary::ActivationBackward(self.activation), gate, for_activated), for_up]
            }
        };
        results.into_iter().try_for_each(|it| rows.write(length, inputs[0].dtype, &[(it, Columns::ALL)]))?;
        rows.run(tuner, "gate", inputs[0])
    }
}

impl Op for Gate {
    fn name(&self) -> &'static str {
        "gated"
    }

    fn check(&self, inputs: &mut Check<'_>) -> Result<Outline, Error> {
        let (gate, up) = (inputs.tensor("gate")?, inputs.tensor("what it gates")?);
        inputs.require(gate.shape == up.shape, "the shapes differ", &gate, &up)?;
        Ok(Outline::of_one(gate.spec(), swept(gate.shape, gate.shape.len() - 1)))
    }

    fn forward(&self, tuner: &Tuner, inputs: Vec<CubeTensor>, _: bool) -> Result<Vec<CubeTensor>, Reason> {
        self.on_rows(tuner, [&inputs[0], &inputs[1]], None)
    }

    fn compose<const D: usize>(&self, inputs: Vec<DispatchTensor>) -> Vec<DispatchTensor> {
        let [gate, up] = [0, 1].map(|nth| Tensor::<D>::from_dispatch(inputs[nth].clone()));
        vec![(activate(gate, self.activation) * up).into_dispatch()]
    }

    fn gradients(&self, tuner: &Tuner, saved: Saved<CubeTensor>) -> Result<Gradients<CubeTensor>, Reason> {
        let inputs = [saved.get(Slot::Input(0))?, saved.get(Slot::Input(1))?];
        Ok(self.on_rows(tuner, inputs, Some(saved.gradient()?))?.into_iter().map(Some).collect())
    }
}
