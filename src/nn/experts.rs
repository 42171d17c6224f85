use burn::module::Param;
use burn::nn::{Initializer, LinearConfig};
use burn::prelude::*;
use burn::tensor::DType;

use super::Linear;
use crate::Error;
use crate::ops::{self, Activation, or_panic};

/// The sizes of a [`MixtureOfExperts`].
#[derive(Config, Debug)]
pub struct MixtureOfExpertsConfig {
    /// The width of a token.
    pub d_model: usize,
    /// The width inside each expert.
    pub d_ff: usize,
    /// How many there are.
    pub n_experts: usize,
    /// How many each token goes to.
    #[config(default = 2)]
    pub top_k: usize,
}

/// Gated MLPs with SiLU, of which a router chooses a few for each token, as in Mixtral. Their results are weighted by the
/// softmax of the chosen logits.
#[derive(Module, Debug)]
#[non_exhaustive]
pub struct MixtureOfExperts {
    /// To a logit for each expert.
    pub router: Linear,
    /// Shaped `[experts, d_model, d_ff]`.
    pub gate: Param<Tensor<3>>,
    /// The same.
    pub up: Param<Tensor<3>>,
    /// Shaped `[experts, d_ff, d_model]`.
    pub down: Param<Tensor<3>>,
    top_k: usize,
}

impl MixtureOfExperts {
    /// Initialises each expert's layers as Burn does a `Linear`.
    ///
    /// # Errors
    /// [`Error::Option`] unless `top_k` is from 1 to the number of experts.
    pub fn new(config: &MixtureOfExpertsConfig, device: &Device) -> Result<Self, Error> {
        let &MixtureOfExpertsConfig { d_model, d_ff, n_experts, top_k } = config;
        if !(1..=n_experts).contains(&top_k) {
            let cause = format!("top_k is {top_k}, and must be from 1 to the {n_experts} experts");
            return Err(Error::Option { operation: "MixtureOfExperts", cause });
        }
        let layers = |inputs: usize, outputs: usize| {
            let bound = (inputs.max(1) as f64).sqrt().recip();
            Initializer::Uniform { min: -bound, max: bound }.init([n_experts, inputs, outputs], device)
        };
        let router = Linear::new(&LinearConfig::new(d_model, n_experts).with_bias(false), device);
        Ok(Self { router, gate: layers(d_model, d_ff), up: layers(d_model, d_ff), down: layers(d_ff, d_model), top_k })
    }

    /// Keeps the shape of `input`.
    ///
    /// # Panics
    /// Where [`ops::gated_experts`] gives an error.
    #[track_caller]
    pub fn forward<const D: usize>(&self, input: Tensor<D>) -> Tensor<D> {
        self.route(input).0
    }

    /// The same, and the load-balancing loss of the Switch Transformer in f32. That is 1 when all experts get equal
    /// numbers of tokens, and more otherwise. Add about a hundredth of it to the model's loss.
    ///
    /// # Panics
    /// As [`forward`](Self::forward).
    #[track_caller]
    pub fn forward_with_balance<const D: usize>(&self, input: Tensor<D>) -> (Tensor<D>, Tensor<1>) {
        let (output, logits, choices) = self.route(input);
        let ([tokens, experts], count) = (logits.dims(), choices.shape().num_elements());
        if tokens == 0 {
            return (output, logits.sum().cast(DType::F32) + 1);
        }
        let demand: Tensor<1> = ops::softmax(logits, 1).mean_dim(0).squeeze_dim(0);
        (output, (demand.select(0, choices.reshape([count])).mean() * experts as f64).cast(DType::F32))
    }

    /// The output, each token's logits and its choices.
    #[track_caller]
    fn route<const D: usize>(&self, input: Tensor<D>) -> (Tensor<D>, Tensor<2>, Tensor<2, Int>) {
        let (shape, wide) = (input.shape(), if input.dtype() == DType::F64 { DType::F64 } else { DType::F32 });
        let (count, logits) = (shape[..D - 1].iter().product(), self.router.forward(input.clone()).cast(wide));
        let (device, experts) = (input.device(), logits.dims()[D - 1]);
        if count == 0 {
            return (input, Tensor::zeros([0, experts], (&device, wide)), Tensor::zeros([0, self.top_k], &device));
        }
        let (tokens, logits) = (input.reshape([count, shape[D - 1]]), logits.reshape([count, experts]));
        let choices = top_k(logits.clone().without_autodiff(), self.top_k);
        let shares = ops::softmax(logits.clone().gather(1, choices.clone()), 1);
        let weights = [&self.gate, &self.up, &self.down].map(Param::val);
        let output = or_panic(ops::gated_experts(tokens, choices.clone(), shares, weights, Activation::Silu));
        (output.reshape(shape), logits, choices)
    }
}

/// By rounds of `argmax`, which gives the first of equals on every device.
fn top_k(mut logits: Tensor<2>, count: usize) -> Tensor<2, Int> {
    let experts = Tensor::<1, Int>::arange(0..logits.dims()[1] as i64, &logits.device()).unsqueeze::<2>();
    let mut choices = vec![logits.clone().argmax(1)];
    for earlier in 0..count - 1 {
        logits = logits.mask_fill(experts.clone().equal(choices[earlier].clone()), f32::NEG_INFINITY);
        choices.push(logits.clone().argmax(1));
    }
    Tensor::cat(choices, 1)
}
