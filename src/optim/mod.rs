//! Training with f16 activations, whose gradients would underflow unless the loss is scaled up.

mod adamw;

use std::sync::{Arc, Mutex};

use burn::module::{ModuleVisitor, Param};
use burn::optim::{AdamWConfig, GradientsParams, ModuleOptimizer, OptimizerRecord};
use burn::prelude::*;
use burn::tensor::DType;
use burn::tensor::ExecutionError;
use cubecl::future::block_on;
use serde::{Deserialize, Serialize};

use self::adamw::{Skipping, Verdict};
use crate::lock::locked;

/// The scale doubles after this many steps without an overflow.
const GROWTH_INTERVAL: f32 = 2000.0;
const LEAST_SCALE: f32 = 1.0 / (1 << 24) as f32;
const GREATEST_SCALE: f32 = (1 << 24) as f32;

/// What [`ScaledAdamW`] holds besides AdamW's moments.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Scaling {
    /// What the loss is multiplied by.
    pub scale: f32,
    /// The steps since the scale last changed.
    pub steady_steps: u32,
    /// All that have been skipped.
    pub skipped_steps: u32,
}

impl Default for Scaling {
    fn default() -> Self {
        Self { scale: 65_536.0, steady_steps: 0, skipped_steps: 0 }
    }
}

/// Burn's AdamW with dynamic loss scaling, for f32 weights and f16 activations.
///
/// A step whose gradients are not all finite changes no weight and no moment, and halves the scale. That is decided on the
/// device, so nothing waits for it. Gradients are unscaled before any clipping.
///
/// ```
/// use burn::nn::LinearConfig;
/// use burn::optim::{AdamWConfig, GradientsParams};
/// use burn::prelude::*;
/// use burn::tensor::DType;
/// use burn_tile::{nn, optim::ScaledAdamW};
///
/// let device = Device::default().autodiff();
/// let mut model = nn::Linear::new(&LinearConfig::new(8, 8), &device);
/// let mut optimizer = ScaledAdamW::new(&AdamWConfig::new(), &device);
/// let x = Tensor::<2>::ones([4, 8], (&device, DType::F16));
///
/// let loss = model.forward(x).cast(DType::F32).mean();
/// let gradients = GradientsParams::from_grads(optimizer.scale(loss).backward(), &model);
/// model = optimizer.step(1e-3, model, gradients);
/// assert_eq!(optimizer.scaling().skipped_steps, 0);
/// ```
pub struct ScaledAdamW {
    optimizer: ModuleOptimizer,
    verdict: Arc<Mutex<Option<Verdict>>>,
    /// The fields of [`Scaling`], on the device.
    scale: Tensor<1>,
    steady_steps: Tensor<1>,
    skipped_steps: Tensor<1>,
}

impl ScaledAdamW {
    /// For a model whose weights are all on `device`.
    pub fn new(config: &AdamWConfig, device: &Device) -> Self {
        let verdict = Arc::default();
        let [scale, steady_steps, skipped_steps] = upload(Scaling::default(), device);
        Self {
            optimizer: Skipping::new(config, Arc::clone(&verdict)).into(),
            verdict,
            scale,
            steady_steps,
            skipped_steps,
        }
    }

    /// The loss to call `backward` on, in f32. Gradients of several such losses may be summed before one step.
    pub fn scale(&self, loss: Tensor<1>) -> Tensor<1> {
        loss.cast(DType::F32) * self.scale.clone()
    }

    /// Takes the gradients of a [scaled](Self::scale) loss.
    ///
    /// # Panics
    /// If one is not f32.
    #[must_use]
    pub fn step<M: Module>(&mut self, learning_rate: f64, model: M, gradients: GradientsParams) -> M {
        let mut sum = SumOfAll { gradients: &gradients, sum: self.scale.zeros_like() };
        model.visit(&mut sum);
        let is_skipped = sum.sum.abs().lower_equal_scalar(f32::MAX).bool_not();
        self.skipped_steps = self.skipped_steps.clone() + is_skipped.clone().float().cast(DType::F32);
        *locked(&self.verdict) =
            Some(Verdict { inverse_scale: self.scale.clone().recip(), is_skipped: is_skipped.clone() });

        let steady_steps = self.steady_steps.clone() + 1;
        let grows = steady_steps.clone().greater_equal_scalar(GROWTH_INTERVAL);
        let factor = self.scale.ones_like().mask_fill(grows.clone(), 2).mask_fill(is_skipped.clone(), 0.5);
        self.scale = (self.scale.clone() * factor).clamp(LEAST_SCALE, GREATEST_SCALE);
        self.steady_steps = steady_steps.mask_fill(grows.bool_or(is_skipped), 0);
        self.optimizer.step(learning_rate, model, gradients)
    }

    /// This waits for the device.
    pub fn scaling(&self) -> Scaling {
        block_on(self.scaling_async()).unwrap_or_else(|error| panic!("the scaling could not be read: {error}"))
    }

    /// The same for a browser, where nothing may block.
    ///
    /// # Errors
    /// The device's, if a step failed.
    pub async fn scaling_async(&self) -> Result<Scaling, ExecutionError> {
        let read =
            async |it: &Tensor<1>| Ok::<f32, ExecutionError>(it.clone().into_data_async().await?.iter::<f32>().sum());
        Ok(Scaling {
            scale: read(&self.scale).await?,
            steady_steps: read(&self.steady_steps).await? as u32,
            skipped_steps: read(&self.skipped_steps).await? as u32,
        })
    }

    /// The moments. Keep the [`scaling`](Self::scaling) with them.
    pub fn to_record(&self) -> OptimizerRecord {
        self.optimizer.to_record()
    }

    /// Goes on from a record of this optimizer, or with the default `scaling` from one of Burn's AdamW.
    #[must_use]
    pub fn load_record(self, record: OptimizerRecord, scaling: Scaling) -> Self {
        let [scale, steady_steps, skipped_steps] = upload(scaling, &self.scale.device());
        Self { optimizer: self.optimizer.load_record(record), scale, steady_steps, skipped_steps, ..self }
    }
}

fn upload(Scaling { scale, steady_steps, skipped_steps }: Scaling, device: &Device) -> [Tensor<1>; 3] {
    let device = device.clone().without_autodiff();
    [scale, steady_steps as f32, skipped_steps as f32].map(|it| Tensor::from_data([it], (&device, DType::F32)))
}

/// A sum is finite only if every term is.
struct SumOfAll<'a> {
    gradients: &'a GradientsParams,
    sum: Tensor<1>,
}

impl ModuleVisitor for SumOfAll<'_> {
    fn visit_float<const D: usize>(&mut self, parameter: &Param<Tensor<D>>) {
        if let Some(gradient) = self.gradients.get::<D>(parameter.id) {
            let dtype = gradient.dtype();
            assert!(
                dtype == DType::F32,
                "ScaledAdamW takes f32 weights, and one is {}: cast only the activations",
                dtype.name()
            );
            self.sum = gradient.sum() + self.sum.clone();
        }
    }
}
