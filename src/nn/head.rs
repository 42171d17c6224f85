use burn::module::Param;
use burn::nn::LinearConfig;
use burn::nn::loss::{CrossEntropyLoss, CrossEntropyLossConfig};
use burn::prelude::*;
use burn::tensor::DType;

use crate::Reason;
use crate::ops::{self, LossOptions, leave_to_burn, or_panic};

/// A model's last `Linear` and its `CrossEntropyLoss` as one module, which never holds the logits.
/// Its checkpoint is that of the `Linear`.
///
/// With class weights, or with `logits` off, the loss is Burn's own and the logits are held.
#[derive(Module, Debug)]
#[non_exhaustive]
pub struct LossHead {
    /// Shaped `[features, classes]`.
    pub weight: Param<Tensor<2>>,
    /// Shaped `[classes]`.
    pub bias: Option<Param<Tensor<1>>>,
    loss: CrossEntropyLoss,
}

impl LossHead {
    /// Initialises the parameters as `linear.init(device)` does.
    ///
    /// # Panics
    /// Where `loss.init(device)` does.
    pub fn new(linear: &LinearConfig, loss: &CrossEntropyLossConfig, device: &Device) -> Self {
        (linear.init(device), loss.init(device)).into()
    }

    /// The mean loss of `hidden [tokens, features]` against `targets [tokens]`.
    ///
    /// # Panics
    /// Where [`ops::linear_cross_entropy_with`] gives an error.
    #[track_caller]
    pub fn forward(&self, hidden: Tensor<2>, targets: Tensor<1, Int>) -> Tensor<1> {
        let loss = &self.loss;
        if loss.weights.is_some() || !loss.logits {
            leave_to_burn("cross_entropy", &hidden, Reason::OtherLoss);
            let dtype = Some(self.weight.val().dtype()).filter(DType::is_float).unwrap_or(hidden.dtype());
            return loss.forward(self.logits(hidden).cast(dtype), targets);
        }
        let options = LossOptions::default().with_smoothing(loss.smoothing.unwrap_or(0.0));
        let options = loss.pad_tokens.iter().flatten().fold(options, |options, &pad| options.with_ignored(pad as i64));
        let bias = self.bias.as_ref().map(Param::val);
        or_panic(ops::linear_cross_entropy_with(hidden, self.weight.val(), bias, targets, &options))
    }

    /// The logits themselves, for inference: `[.., features]` to `[.., classes]`.
    ///
    /// # Panics
    /// As [`ops::linear`].
    #[track_caller]
    pub fn logits<const D: usize>(&self, hidden: Tensor<D>) -> Tensor<D> {
        ops::linear(hidden, self.weight.val(), self.bias.as_ref().map(Param::val))
    }
}

impl From<(burn::nn::Linear, CrossEntropyLoss)> for LossHead {
    fn from((linear, loss): (burn::nn::Linear, CrossEntropyLoss)) -> Self {
        Self { weight: linear.weight, bias: linear.bias, loss }
    }
}
