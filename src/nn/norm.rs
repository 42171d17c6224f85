use burn::module::{Content, ModuleDisplay, Param};
use burn::nn::{Dropout, LayerNormConfig, RmsNormConfig};
use burn::prelude::*;
use burn::tensor::DType;

use super::rate_of;
use crate::ops::{self, or_panic};

/// Burn's `LayerNorm`.
#[derive(Module, Debug)]
#[non_exhaustive]
pub struct LayerNorm {
    /// The scale of each feature.
    pub gamma: Param<Tensor<1>>,
    /// The shift of each feature.
    pub beta: Option<Param<Tensor<1>>>,
    epsilon: f64,
}

impl LayerNorm {
    /// Initialises the parameters as `config.init(device)` does.
    pub fn new(config: &LayerNormConfig, device: &Device) -> Self {
        config.init(device).into()
    }

    /// Normalises the last dimension.
    ///
    /// # Panics
    /// As [`ops::layer_norm`].
    #[track_caller]
    pub fn forward<const D: usize>(&self, input: Tensor<D>) -> Tensor<D> {
        let (own, [common, of_parameters]) = (input.dtype(), self.types(&input));
        let (gamma, beta) = self.parameters_in(of_parameters);
        ops::layer_norm(input.cast(common), gamma, beta, self.epsilon).cast(own)
    }

    /// The norm of `input + residual`, and that sum.
    ///
    /// # Panics
    /// Where [`ops::add_layer_norm`] gives an error.
    #[track_caller]
    pub fn forward_residual<const D: usize>(&self, input: Tensor<D>, residual: Tensor<D>) -> (Tensor<D>, Tensor<D>) {
        self.forward_dropped(input, 0.0, residual)
    }

    /// The same with `dropout` on the input, where that is on. It runs in the kernel, and keeps no mask.
    ///
    /// # Panics
    /// Where [`ops::dropout_add_layer_norm`] gives an error.
    #[track_caller]
    pub fn forward_dropout_residual<const D: usize>(
        &self,
        input: Tensor<D>,
        dropout: &Dropout,
        residual: Tensor<D>,
    ) -> (Tensor<D>, Tensor<D>) {
        let probability = rate_of(dropout, &input.device());
        self.forward_dropped(input, probability.unwrap_or(0.0), residual)
    }

    #[track_caller]
    fn forward_dropped<const D: usize>(
        &self,
        input: Tensor<D>,
        probability: f64,
        residual: Tensor<D>,
    ) -> (Tensor<D>, Tensor<D>) {
        let (own, [common, of_parameters]) = (input.dtype(), self.types(&input));
        let (gamma, beta) = self.parameters_in(of_parameters);
        // A residual of another type stays so, for the op to refuse.
        let residual = if residual.dtype() == own { residual.cast(common) } else { residual };
        let (normed, sum) =
            or_panic(ops::dropout_add_layer_norm(input.cast(common), probability, residual, gamma, beta, self.epsilon));
        (normed.cast(own), sum.cast(own))
    }

    /// Those that the op is given the input and the parameters in. Burn's module takes any two types.
    fn types<const D: usize>(&self, input: &Tensor<D>) -> [DType; 2] {
        match (input.dtype(), self.gamma.val().dtype()) {
            (input, DType::QFloat(_)) => [input; 2],
            (input, gamma) if input == gamma => [input; 2],
            (DType::F64, _) | (_, DType::F64) => [DType::F64; 2],
            (input, _) => [input, DType::F32],
        }
    }

    fn parameters_in(&self, dtype: DType) -> (Tensor<1>, Option<Tensor<1>>) {
        let value = |parameter: &Param<Tensor<1>>| parameter.val().dequantize().cast(dtype);
        (value(&self.gamma), self.beta.as_ref().map(value))
    }
}

impl From<burn::nn::LayerNorm> for LayerNorm {
    fn from(stock: burn::nn::LayerNorm) -> Self {
        // Its epsilon is private, but it displays it, with all its digits.
        let shown = stock.custom_content(Content::new(Default::default())).into_iter().flat_map(|it| it.attributes);
        let epsilon = shown.filter(|it| it.name == "epsilon").find_map(|it| it.value.parse().ok());
        Self { gamma: stock.gamma, beta: stock.beta, epsilon: epsilon.expect("Burn's LayerNorm displays its epsilon") }
    }
}

/// Burn's `RmsNorm`.
#[derive(Module, Debug)]
#[non_exhaustive]
pub struct RmsNorm {
    /// The scale of each feature.
    pub gamma: Param<Tensor<1>>,
    epsilon: f64,
}

impl RmsNorm {
    /// Initialises the parameter as `config.init(device)` does.
    ///
    /// # Panics
    /// As Burn's does, unless `epsilon` is positive.
    pub fn new(config: &RmsNormConfig, device: &Device) -> Self {
        config.init(device).into()
    }

    /// Normalises the last dimension.
    ///
    /// # Panics
    /// As [`ops::rms_norm`].
    #[track_caller]
    pub fn forward<const D: usize>(&self, input: Tensor<D>) -> Tensor<D> {
        ops::rms_norm(input, self.gamma.val(), self.epsilon)
    }

    /// The norm of `input + residual`, and that sum.
    ///
    /// # Panics
    /// Where [`ops::add_rms_norm`] gives an error.
    #[track_caller]
    pub fn forward_residual<const D: usize>(&self, input: Tensor<D>, residual: Tensor<D>) -> (Tensor<D>, Tensor<D>) {
        or_panic(ops::add_rms_norm(input, residual, self.gamma.val(), self.epsilon))
    }
}

impl From<burn::nn::RmsNorm> for RmsNorm {
    fn from(stock: burn::nn::RmsNorm) -> Self {
        Self { gamma: stock.gamma, epsilon: stock.epsilon }
    }
}
