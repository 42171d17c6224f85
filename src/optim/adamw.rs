//! AdamW whose step the device can skip.
//!
//! Burn's own counts its steps on the host, so a step that was undone afterwards would still move its bias correction.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use burn::grad_clipping::GradientClippingConfig;
use burn::optim::{AdamW, AdamWConfig, AdamWState, AdaptiveMomentumState, LearningRate, Optimizer};
use burn::prelude::*;
use serde::Deserialize;

use crate::lock::locked;

/// The fields of Burn's config.
#[derive(Clone, Deserialize)]
struct Settings {
    beta_1: f32,
    beta_2: f32,
    epsilon: f32,
    weight_decay: f32,
    cautious_weight_decay: bool,
    amsgrad: bool,
    grad_clipping: Option<GradientClippingConfig>,
}

/// What the device knows of one step.
pub struct Verdict {
    inverse_scale: Tensor<1>,
    is_skipped: Tensor<1, Bool>,
    skipped_steps: Tensor<1>,
    /// Both moments' bias corrections, by the host's count of a parameter's steps.
    corrections: HashMap<usize, [Tensor<1>; 2]>,
}

impl Verdict {
    pub fn new(inverse_scale: Tensor<1>, is_skipped: Tensor<1, Bool>, skipped_steps: Tensor<1>) -> Self {
        Self { inverse_scale, is_skipped, skipped_steps, corrections: HashMap::new() }
    }

    fn corrections(&mut self, time: usize, betas: [f32; 2]) -> [Tensor<1>; 2] {
        let taken = || (self.skipped_steps.clone().neg() + time as f32).clamp_min(1);
        // A device's exponential is good to some last places of a value near 1, and 1 - beta is far smaller. The tangent
        // keeps its own digits: 1 - exp(-2x) is 2 tanh(x) / (1 + tanh(x)).
        let correction = |beta: f32| {
            let half_rate = (-f64::from(beta).ln() / 2.0).min(10.0);
            let x = (taken() * half_rate).clamp_max(10);
            let series = x.clone() * (x.clone().square() * (-1.0 / 3.0) + 1.0);
            let tangent = x.clone().tanh().mask_where(x.lower_scalar(0.03), series);
            tangent.clone() * 2.0 / (tangent + 1.0)
        };
        self.corrections.entry(time).or_insert_with(|| betas.map(correction)).clone()
    }
}

#[derive(Clone)]
pub struct Skipping {
    settings: Settings,
    verdict: Arc<Mutex<Option<Verdict>>>,
}

impl Skipping {
    /// `verdict` holds that of the step under way.
    pub fn new(config: &AdamWConfig, verdict: Arc<Mutex<Option<Verdict>>>) -> Self {
        // The fields are private, so they are read through the serialised form.
        let settings = serde_json::to_value(config).and_then(serde_json::from_value);
        Self { settings: settings.expect("AdamW's settings are finite numbers"), verdict }
    }
}

impl Optimizer for Skipping {
    type State<const D: usize> = AdamWState<D>;

    fn step<const D: usize>(
        &self,
        rate: LearningRate,
        weight: Tensor<D>,
        gradient: Tensor<D>,
        state: Option<AdamWState<D>>,
    ) -> (Tensor<D>, Option<AdamWState<D>>) {
        let Settings { beta_1, beta_2, epsilon, weight_decay, cautious_weight_decay, amsgrad, .. } = self.settings;
        let old = state
            .map_or_else(|| AdaptiveMomentumState::new(0, weight.zeros_like(), weight.zeros_like()), |it| it.momentum);
        let mut verdict = locked(&self.verdict);
        let verdict = verdict.as_mut().expect("a step has a verdict");
        let [of_first, of_second] = verdict.corrections(old.time + 1, [beta_1, beta_2]).map(Tensor::unsqueeze::<D>);
        let is_skipped = verdict.is_skipped.clone().unsqueeze::<D>().expand(weight.shape());
        let unless_skipped = |new: Tensor<D>, old: Tensor<D>| new.mask_where(is_skipped.clone(), old);

        let gradient = gradient * verdict.inverse_scale.clone().unsqueeze();
        let gradient =
            self.settings.grad_clipping.iter().fold(gradient, |it, clipping| clipping.init().clip_gradient(it));
        let first = old.moment_1.clone() * beta_1 + gradient.clone() * (1.0 - beta_1);
        let second = old.moment_2.clone() * beta_2 + gradient.square() * (1.0 - beta_2);
        let (moment_1, moment_2) = (unless_skipped(first, old.moment_1), unless_skipped(second, old.moment_2));
        let max_moment_2 = amsgrad.then(|| old.max_moment_2.into_iter().fold(moment_2.clone(), Tensor::max_pair));

        let deviation = (max_moment_2.clone().unwrap_or_else(|| moment_2.clone()) / of_second).sqrt() + epsilon;
        let mut decay = weight.clone() * (rate * f64::from(weight_decay));
        if cautious_weight_decay {
            decay = decay.mask_fill(
                weight.clone().greater_equal_scalar(0).not_equal(moment_1.clone().greater_equal_scalar(0)),
                0,
            );
        }
        let stepped = weight.clone() - decay - moment_1.clone() / of_first / deviation * rate;
        let momentum = AdaptiveMomentumState { time: old.time + 1, moment_1, moment_2, max_moment_2 };
        (unless_skipped(stepped, weight), Some(AdamWState::new(momentum)))
    }

    fn to_device<const D: usize>(state: AdamWState<D>, device: &Device) -> AdamWState<D> {
        AdamW::to_device(state, device)
    }
}
