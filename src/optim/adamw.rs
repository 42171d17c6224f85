//! AdamW whose step the device can skip.
//!
//! Burn's own counts its steps on the host, so a step that was undone afterwards would still move its bias correction.

use std::sync::{Arc, Mutex};

use burn::grad_clipping::GradientClippingConfig;
use burn::optim::{
    AdamW, AdamWConfig, AdamWState, AdaptiveMomentumState, LearningRate, Optimizer, RecordState, StateSink, StateSource,
};
use burn::prelude::*;
use burn::tensor::DType;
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
#[derive(Clone)]
pub struct Verdict {
    pub inverse_scale: Tensor<1>,
    pub is_skipped: Tensor<1, Bool>,
}

/// Burn's, with what its count of steps would have to give.
#[derive(Clone)]
pub struct State<const D: usize> {
    moments: AdamWState<D>,
    /// Each moment's bias correction, which is that moment of a gradient of 1. A record of Burn's AdamW has none.
    corrections: [Option<Tensor<1>>; 2],
}

const CORRECTIONS: [&str; 2] = ["correction_1", "correction_2"];

/// Burn's derive works only inside Burn.
impl<const D: usize> RecordState for State<D> {
    fn state_flatten(&self, prefix: &str, sink: &mut StateSink) {
        self.moments.state_flatten(prefix, sink);
        for (name, correction) in CORRECTIONS.iter().zip(self.corrections.iter().flatten()) {
            sink.push_tensor(prefix, name, correction.to_data());
        }
    }

    fn state_unflatten(prefix: &str, source: &mut StateSource, device: &Device) -> Option<Self> {
        let corrections =
            CORRECTIONS.map(|name| Some(Tensor::from_data(source.take_tensor(prefix, name)?, (device, DType::F32))));
        Some(Self { moments: AdamWState::state_unflatten(prefix, source, device)?, corrections })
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
    type State<const D: usize> = State<D>;

    fn step<const D: usize>(
        &self,
        rate: LearningRate,
        weight: Tensor<D>,
        gradient: Tensor<D>,
        state: Option<State<D>>,
    ) -> (Tensor<D>, Option<State<D>>) {
        let Settings { beta_1, beta_2, epsilon, weight_decay, cautious_weight_decay, amsgrad, .. } = self.settings;
        let Verdict { inverse_scale, is_skipped } = locked(&self.verdict).clone().expect("a step has a verdict");
        let (old, [earlier_1, earlier_2]) = match state {
            Some(State { moments, corrections }) => (moments.momentum, corrections),
            None => (AdaptiveMomentumState::new(0, weight.zeros_like(), weight.zeros_like()), [None, None]),
        };
        let corrections = [(earlier_1, beta_1), (earlier_2, beta_2)].map(|(earlier, beta)| {
            let earlier = earlier.unwrap_or_else(|| inverse_scale.full_like(1.0 - beta.powf(old.time as f32)));
            (earlier.clone() * beta + (1.0 - beta)).mask_where(is_skipped.clone(), earlier)
        });
        let [of_first, of_second] = corrections.clone().map(Tensor::unsqueeze::<D>);
        let is_skipped = is_skipped.unsqueeze::<D>().expand(weight.shape());
        let unless_skipped = |new: Tensor<D>, old: Tensor<D>| new.mask_where(is_skipped.clone(), old);

        let gradient = gradient * inverse_scale.unsqueeze();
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
        (
            unless_skipped(stepped, weight),
            Some(State { moments: AdamWState::new(momentum), corrections: corrections.map(Some) }),
        )
    }

    fn to_device<const D: usize>(state: State<D>, device: &Device) -> State<D> {
        let corrections = state.corrections.map(|it| Some(it?.to_device(device)));
        State { moments: AdamW::to_device(state.moments, device), corrections }
    }
}
