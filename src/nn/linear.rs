use burn::module::{LoraAdapter, Param};
use burn::nn::LinearConfig;
use burn::prelude::*;

use crate::ops::{self, Activation, or_panic};

/// Burn's `Linear`, with an optional activation in the same kernel.
///
/// It reads a weight that Burn has quantized as it is. After Burn's `apply_lora` or `apply_qlora` it runs
/// [`ops::lora_linear`], and keeps the checkpoint that Burn's module would have.
#[derive(Module, Debug)]
#[non_exhaustive]
pub struct Linear {
    /// Shaped `[inputs, outputs]`.
    pub weight: Param<Tensor<2>>,
    /// Shaped `[outputs]`.
    pub bias: Option<Param<Tensor<1>>>,
    #[module(skip)]
    activation: Activation,
}

impl Linear {
    /// Initialises the parameters as `config.init(device)` does.
    pub fn new(config: &LinearConfig, device: &Device) -> Self {
        config.init(device).into()
    }

    /// Applies `activation` to the output. It is no part of a checkpoint.
    #[must_use]
    pub fn with_activation(self, activation: Activation) -> Self {
        Self { activation, ..self }
    }

    /// Its weight and its bias, if it is no more than those.
    pub(super) fn plain(&self) -> Option<(Tensor<2>, Option<Tensor<1>>)> {
        let is_plain = self.activation == Activation::Identity && self.weight.adapter().is_none();
        is_plain.then(|| (self.weight.val(), self.bias.as_ref().map(Param::val)))
    }

    /// `[.., inputs]` to `[.., outputs]`.
    ///
    /// # Panics
    /// Where [`ops::linear_with`] gives an error.
    #[track_caller]
    pub fn forward<const D: usize>(&self, input: Tensor<D>) -> Tensor<D> {
        let bias = self.bias.as_ref().map(Param::val);
        or_panic(match self.weight.adapter() {
            Some(LoraAdapter { a, b, scale }) => {
                let output = ops::lora_linear(input, self.weight.base(), bias, [a.val(), b.val()], *scale);
                output.map(|it| ops::activate(it, self.activation))
            }
            None => ops::linear_with(input, self.weight.val(), bias, self.activation),
        })
    }
}

impl From<burn::nn::Linear> for Linear {
    fn from(stock: burn::nn::Linear) -> Self {
        Self { weight: stock.weight, bias: stock.bias, activation: Activation::Identity }
    }
}
