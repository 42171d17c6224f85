use burn::module::Param;
use burn::nn::{LinearConfig, SwiGluConfig};
use burn::prelude::*;

use super::Linear;
use crate::ops::{self, Activation, or_panic};

/// Burn's `SwiGlu`, on [`ops::gated_linear`].
#[derive(Module, Debug)]
#[non_exhaustive]
pub struct SwiGlu {
    /// The gate.
    pub linear_inner: Linear,
    /// What the gate multiplies.
    pub linear_outer: Linear,
}

impl SwiGlu {
    /// Initialises the parameters as `config.init(device)` does.
    pub fn new(config: &SwiGluConfig, device: &Device) -> Self {
        config.init(device).into()
    }

    /// `[.., inputs]` to `[.., outputs]`.
    ///
    /// # Panics
    /// Where [`ops::gated_linear`] gives an error.
    #[track_caller]
    pub fn forward<const D: usize>(&self, input: Tensor<D>) -> Tensor<D> {
        let layers @ [gate, up] = [&self.linear_inner, &self.linear_outer];
        if layers.iter().any(|it| it.weight.adapter().is_some()) {
            return ops::activate(gate.forward(input.clone()), Activation::Silu) * up.forward(input);
        }
        let [gate, up] = layers.map(|it| (it.weight.val(), it.bias.as_ref().map(Param::val)));
        or_panic(ops::gated_linear(input, gate, up, Activation::Silu))
    }
}

impl From<burn::nn::SwiGlu> for SwiGlu {
    fn from(stock: burn::nn::SwiGlu) -> Self {
        Self { linear_inner: stock.linear_inner.into(), linear_outer: stock.linear_outer.into() }
    }
}

/// A Llama's feed-forward block: a [`SwiGlu`], and a layer back to the width of its input.
#[derive(Module, Debug)]
#[non_exhaustive]
pub struct GatedMlp {
    /// To the inner width.
    pub swiglu: SwiGlu,
    /// Back from it. It has a bias if the others do.
    pub down: Linear,
}

impl GatedMlp {
    /// The config's output is the inner width.
    pub fn new(config: &SwiGluConfig, device: &Device) -> Self {
        let down = LinearConfig::new(config.d_output, config.d_input)
            .with_bias(config.bias)
            .with_initializer(config.initializer.clone());
        Self::from_parts(SwiGlu::new(config, device), Linear::new(&down, device))
    }

    /// From Burn's modules or from this crate's.
    pub fn from_parts(swiglu: impl Into<SwiGlu>, down: impl Into<Linear>) -> Self {
        Self { swiglu: swiglu.into(), down: down.into() }
    }

    /// Keeps the shape of `input`.
    ///
    /// # Panics
    /// Where [`ops::gated_linear`] gives an error.
    #[track_caller]
    pub fn forward<const D: usize>(&self, input: Tensor<D>) -> Tensor<D> {
        self.down.forward(self.swiglu.forward(input))
    }
}
