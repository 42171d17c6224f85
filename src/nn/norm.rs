use burn::module::Param;
use burn::nn::{LayerNormConfig, RmsNormConfig};
use burn::prelude::*;
use burn::tensor::DType;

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
        let stock = config.init(device);
        Self { gamma: stock.gamma, beta: stock.beta, epsilon: config.epsilon }
    }

    /// Normalises the last dimension.
    ///
    /// # Panics
    /// As [`ops::layer_norm`].
    #[track_caller]
    pub fn forward<const D: usize>(&self, input: Tensor<D>) -> Tensor<D> {
        let (own, common) = (input.dtype(), self.common_type(&input));
        let (gamma, beta) = self.parameters_in(common);
        ops::layer_norm(input.cast(common), gamma, beta, self.epsilon).cast(own)
    }

    /// The norm of `input + residual`, and that sum.
    ///
    /// # Panics
    /// Where [`ops::add_layer_norm`] gives an error.
    #[track_caller]
    pub fn forward_residual<const D: usize>(&self, input: Tensor<D>, residual: Tensor<D>) -> (Tensor<D>, Tensor<D>) {
        let (own, common) = (input.dtype(), self.common_type(&input));
        let (gamma, beta) = self.parameters_in(common);
        // A residual of another type stays so, for the op to refuse.
        let residual = if residual.dtype() == own { residual.cast(common) } else { residual };
        let (normed, sum) = or_panic(ops::add_layer_norm(input.cast(common), residual, gamma, beta, self.epsilon));
        (normed.cast(own), sum.cast(own))
    }

    /// Burn's module takes a half-precision input with f32 parameters, and rounds neither them nor their gradients.
    fn common_type<const D: usize>(&self, input: &Tensor<D>) -> DType {
        match (input.dtype(), self.gamma.val().dtype()) {
            (input, DType::QFloat(_)) => input,
            (input, gamma) if input == gamma => input,
            (DType::F64, _) | (_, DType::F64) => DType::F64,
            _ => DType::F32,
        }
    }

    fn parameters_in(&self, dtype: DType) -> (Tensor<1>, Option<Tensor<1>>) {
        let value = |parameter: &Param<Tensor<1>>| parameter.val().dequantize().cast(dtype);
        (value(&self.gamma), self.beta.as_ref().map(value))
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
        Self { gamma: config.init(device).gamma, epsilon: config.epsilon }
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
