use burn::backend::ops::FloatTensorOps;
use burn::backend::{DispatchTensor, Slice};
use burn::tensor::{DType, Tensor, module};
use burn_cubecl::CubeBackend;
use burn_cubecl::tensor::CubeTensor;
use serde::{Deserialize, Serialize};

use super::dispatch::{Call, Check, Gradients, Op, Outline, Saved, Slot, Spec, or_panic, swept};
use crate::bridge::norm::{self, Norm};
use crate::kernels::norm::STATISTICS;
use crate::tune::Tuner;
use crate::{Error, Reason};

/// Layer norm over the last dimension, in one kernel. Statistics are f32 whatever the type, and the
/// backward pass keeps three of them a token beside the input.
///
/// ```
/// use burn::prelude::*;
///
/// let device = Device::default();
/// let x = Tensor::<2>::from_data([[1.0, 5.0]], &device);
/// let y = burn_tile::ops::layer_norm(x, Tensor::ones([2], &device), None, 0.0);
/// assert_eq!(y.into_data().iter().collect::<Vec<f32>>(), [-1.0, 1.0]);
/// ```
///
/// # Panics
/// Where [`try_layer_norm`] gives an error.
#[track_caller]
pub fn layer_norm<const D: usize>(
    input: Tensor<D>,
    gamma: Tensor<1>,
    beta: Option<Tensor<1>>,
    epsilon: f64,
) -> Tensor<D> {
    or_panic(try_layer_norm(input, gamma, beta, epsilon))
}

/// [`layer_norm`], with an error in place of a panic.
///
/// # Errors
/// [`Error::Operands`] if a parameter is not as long as the last dimension, [`Error::Option`] if `epsilon` is not
/// finite, and otherwise as [`try_matmul`](super::try_matmul).
pub fn try_layer_norm<const D: usize>(
    input: Tensor<D>,
    gamma: Tensor<1>,
    beta: Option<Tensor<1>>,
    epsilon: f64,
) -> Result<Tensor<D>, Error> {
    Ok(normalise(true, (input, None), (gamma, beta), epsilon)?.result())
}

/// RMS norm over the last dimension, like [`layer_norm`].
///
/// # Panics
/// Where [`try_rms_norm`] gives an error.
#[track_caller]
pub fn rms_norm<const D: usize>(input: Tensor<D>, gamma: Tensor<1>, epsilon: f64) -> Tensor<D> {
    or_panic(try_rms_norm(input, gamma, epsilon))
}

/// [`rms_norm`], with an error in place of a panic.
///
/// # Errors
/// As [`try_layer_norm`].
pub fn try_rms_norm<const D: usize>(input: Tensor<D>, gamma: Tensor<1>, epsilon: f64) -> Result<Tensor<D>, Error> {
    Ok(normalise(false, (input, None), (gamma, None), epsilon)?.result())
}

/// The [`layer_norm`] of `input + residual`, and that sum, from one kernel. Both are differentiable.
///
/// # Errors
/// [`Error::Operands`] if the residual is not shaped like the input, and otherwise as [`try_layer_norm`].
pub fn add_layer_norm<const D: usize>(
    input: Tensor<D>,
    residual: Tensor<D>,
    gamma: Tensor<1>,
    beta: Option<Tensor<1>>,
    epsilon: f64,
) -> Result<(Tensor<D>, Tensor<D>), Error> {
    normalise(true, (input, Some(residual)), (gamma, beta), epsilon).map(with_sum)
}

/// The [`rms_norm`] of `input + residual`, and that sum.
///
/// # Errors
/// As [`add_layer_norm`].
pub fn add_rms_norm<const D: usize>(
    input: Tensor<D>,
    residual: Tensor<D>,
    gamma: Tensor<1>,
    epsilon: f64,
) -> Result<(Tensor<D>, Tensor<D>), Error> {
    normalise(false, (input, Some(residual)), (gamma, None), epsilon).map(with_sum)
}

fn normalise<const D: usize>(
    centred: bool,
    (input, residual): (Tensor<D>, Option<Tensor<D>>),
    (gamma, beta): (Tensor<1>, Option<Tensor<1>>),
    epsilon: f64,
) -> Result<Call<Normalise>, Error> {
    let op = Normalise { centred, adds: residual.is_some(), epsilon };
    let parameters = [gamma].into_iter().chain(beta).map(Tensor::into_dispatch);
    Call::new(op, [input].into_iter().chain(residual).map(Tensor::into_dispatch).chain(parameters))
}

fn with_sum<const D: usize>(call: Call<Normalise>) -> (Tensor<D>, Tensor<D>) {
    let mut results = call.results::<D>();
    (Tensor::from_dispatch(results.remove(0)), Tensor::from_dispatch(results.remove(0)))
}

/// Takes the input, a residual if it `adds` one, gamma and any beta. Gives the norm, and any sum.
#[derive(Debug, Serialize, Deserialize)]
#[serde(tag = "op")]
pub(super) struct Normalise {
    /// Layer norm if so, and RMS norm if not.
    pub centred: bool,
    pub adds: bool,
    pub epsilon: f64,
}

impl Normalise {
    /// The position of gamma among the inputs.
    fn gamma(&self) -> usize {
        1 + usize::from(self.adds)
    }

    /// The tensor that is normalised.
    fn subject(&self) -> Slot {
        if self.adds { Slot::Result(1) } else { Slot::Input(0) }
    }
}

impl Op for Normalise {
    fn name(&self) -> &'static str {
        match (self.adds, self.centred) {
            (false, true) => "layer_norm",
            (false, false) => "rms_norm",
            (true, true) => "add_layer_norm",
            (true, false) => "add_rms_norm",
        }
    }

    fn check(&self, inputs: &mut Check<'_>) -> Result<Outline, Error> {
        let input = inputs.tensor("input")?;
        if self.adds {
            let residual = inputs.tensor("residual")?;
            let fits = residual.shape == input.shape;
            inputs.require(fits, "the residual is not shaped like the input", &input, &residual)?;
        }
        for parameter in [inputs.of_rank(1, "gamma")?].into_iter().chain(inputs.optional_vector("beta")?) {
            let fits = parameter.shape[0] == input.last_extent();
            inputs.require(fits, "a parameter is not as long as the last dimension", &input, &parameter)?;
        }
        inputs.option((self.epsilon as f32).is_finite(), || {
            format!("epsilon is {:?}, which is no finite f32", self.epsilon)
        })?;
        let space = swept(input.shape, input.shape.len() - 1);
        let intermediates = vec![Spec::new([space.n, STATISTICS], DType::F32)];
        Ok(Outline { results: vec![input.spec(); self.gamma()], intermediates, space })
    }

    fn forward(&self, tuner: &Tuner, inputs: Vec<CubeTensor>, _: bool) -> Result<Vec<CubeTensor>, Reason> {
        let (norm, gamma) = (Norm { centred: self.centred, epsilon: self.epsilon as f32 }, self.gamma());
        norm::forward(tuner, norm, (&inputs[0], inputs[1..gamma].first()), (&inputs[gamma], inputs.get(gamma + 1)))
    }

    fn compose<const D: usize>(&self, mut inputs: Vec<DispatchTensor>) -> Vec<DispatchTensor> {
        let parameters = inputs.split_off(self.gamma());
        let sum = inputs.into_iter().map(Tensor::<D>::from_dispatch).reduce(Tensor::add).expect("there is an input");
        let (dtype, wide) = (sum.dtype(), if sum.dtype() == DType::F64 { DType::F64 } else { DType::F32 });
        let mut parameters = parameters.into_iter().map(|it| Tensor::<1>::from_dispatch(it).cast(wide));
        let (x, gamma) = (sum.clone().cast(wide), parameters.next().expect("there is a gamma"));
        let output = match self.centred {
            true => module::layer_norm(x, gamma, parameters.next(), self.epsilon),
            false => x.clone() / (x.square().mean_dim(D - 1) + self.epsilon).sqrt() * gamma.unsqueeze(),
        };
        [output.cast(dtype), sum].into_iter().take(self.gamma()).map(Tensor::into_dispatch).collect()
    }

    fn saves(&self, slot: Slot, _: &[bool]) -> bool {
        [self.subject(), Slot::Input(self.gamma()), Slot::Intermediate(0)].contains(&slot)
    }

    fn gradients(&self, tuner: &Tuner, saved: Saved<CubeTensor>) -> Result<Gradients<CubeTensor>, Reason> {
        let (x, dy, statistics) = (saved.get(self.subject())?, saved.gradient()?, saved.get(Slot::Intermediate(0))?);
        let (gamma, of_sum) = (saved.get(Slot::Input(self.gamma()))?, saved.upstream.get(1).and_then(Option::as_ref));
        let (addends, parameters) = saved.wanted.split_at(self.gamma());
        let dx = addends
            .contains(&true)
            .then(|| norm::input_gradient(tuner, self.centred, [x, dy, statistics, gamma], of_sum));
        let mut gradients = vec![dx.transpose()?; addends.len()];
        if parameters.contains(&true) {
            let stacked = norm::parameter_gradients(tuner, [x, dy, statistics])?;
            let row =
                |nth: usize| CubeBackend::float_slice(stacked.clone(), &[Slice::from(nth..nth + 1), Slice::full()]);
            let vector = |nth| CubeBackend::float_reshape(row(nth), gamma.meta.shape().clone());
            gradients.extend(parameters.iter().enumerate().map(|(nth, wanted)| wanted.then(|| vector(nth))));
        }
        Ok(gradients)
    }
}
