use burn::module::{Flag, Param, RunningState};
use burn::nn::{BatchNormConfig, GroupNormConfig};
use burn::prelude::*;
use burn::tensor::{DType, module};

use crate::ops::{self, or_panic};

/// Burn's `BatchNorm`, on [`ops::batch_norm`] in training.
#[derive(Module, Debug)]
#[non_exhaustive]
pub struct BatchNorm {
    /// The scale of each channel.
    pub gamma: Param<Tensor<1>>,
    /// The shift of each channel.
    pub beta: Param<Tensor<1>>,
    /// While it is off, or without autodiff, the running statistics are used and stay as they are.
    pub training: Param<Flag>,
    /// Of each channel.
    pub running_mean: RunningState<Tensor<1>>,
    /// Of each channel.
    pub running_var: RunningState<Tensor<1>>,
    momentum: f64,
    epsilon: f64,
}

impl BatchNorm {
    /// Initialises the parameters as `config.init(device)` does.
    ///
    /// # Panics
    /// Where that does.
    pub fn new(config: &BatchNormConfig, device: &Device) -> Self {
        config.init(device).into()
    }

    /// Normalises each channel of `[batch, channels, ..]`.
    ///
    /// # Panics
    /// Where [`ops::batch_norm`] gives an error.
    #[track_caller]
    pub fn forward<const D: usize>(&self, input: Tensor<D>) -> Tensor<D> {
        let (device, running) = (input.device(), [&self.running_mean, &self.running_var]);
        if !device.is_autodiff() || !self.training.is_enabled() {
            let (own, [mean, variance]) = (input.dtype(), running.map(|it| it.value().to_device(&device)));
            let common = if mean.dtype() == DType::F32 { DType::F32 } else { own };
            return module::batch_norm(
                input.cast(common),
                self.gamma.val(),
                self.beta.val(),
                mean,
                variance,
                self.epsilon,
            )
            .cast(own);
        }
        let norm = or_panic(ops::batch_norm(input, self.gamma.val(), self.beta.val(), self.epsilon));
        for (running, own) in running.into_iter().zip([norm.mean, norm.variance]) {
            running.update(
                (running.value_sync().to_device(&device) * (1.0 - self.momentum) + own * self.momentum).detach(),
            );
        }
        norm.output
    }
}

impl From<burn::nn::BatchNorm> for BatchNorm {
    fn from(stock: burn::nn::BatchNorm) -> Self {
        let burn::nn::BatchNorm { gamma, beta, training, running_mean, running_var, momentum, epsilon } = stock;
        Self { gamma, beta, training, running_mean, running_var, momentum, epsilon }
    }
}

/// Burn's `GroupNorm`, on [`ops::group_norm`].
#[derive(Module, Debug)]
#[non_exhaustive]
pub struct GroupNorm {
    /// The scale of each channel, if the config is `affine`.
    pub gamma: Option<Param<Tensor<1>>>,
    /// The shift of each channel, likewise.
    pub beta: Option<Param<Tensor<1>>>,
    num_groups: usize,
    num_channels: usize,
    epsilon: f64,
}

impl GroupNorm {
    /// Initialises the parameters as `config.init(device)` does.
    ///
    /// # Panics
    /// Where that does.
    pub fn new(config: &GroupNormConfig, device: &Device) -> Self {
        config.init(device).into()
    }

    /// Normalises each sample's groups of `[batch, channels, ..]`.
    ///
    /// # Panics
    /// Where [`ops::group_norm`] gives an error, or the channels are not those of the config.
    #[track_caller]
    pub fn forward<const D: usize>(&self, input: Tensor<D>) -> Tensor<D> {
        let (shape, channels) = (input.dims(), self.num_channels);
        assert!(shape.get(1) == Some(&channels), "GroupNorm: the input is {shape:?}, and it takes {channels} channels");
        let affine = self.gamma.as_ref().map(Param::val).zip(self.beta.as_ref().map(Param::val));
        or_panic(ops::group_norm(input, self.num_groups, affine, self.epsilon))
    }
}

impl From<burn::nn::GroupNorm> for GroupNorm {
    fn from(stock: burn::nn::GroupNorm) -> Self {
        let [gamma, beta] = [stock.gamma, stock.beta].map(|it| it.filter(|_| stock.affine));
        Self { gamma, beta, num_groups: stock.num_groups, num_channels: stock.num_channels, epsilon: stock.epsilon }
    }
}
