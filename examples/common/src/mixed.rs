//! Mixed precision: activations in a half type, and everything that learns in f32.

use std::path::Path;

use anyhow::{Result, ensure};
use burn::optim::{AdamWConfig, GradientsParams, ModuleOptimizer, OptimizerRecord};
use burn::prelude::*;
use burn::tensor::DType;
use burn_tile::optim::{ScaledAdamW, Scaling};
use serde::{Deserialize, Serialize};

use crate::runs::ensure_finite;

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum, Serialize, Deserialize)]
pub enum Mixed {
    F16,
    Bf16,
}

/// The type of the activations.
pub fn activations(mixed: Option<Mixed>) -> DType {
    match mixed {
        None => DType::F32,
        Some(Mixed::F16) => DType::F16,
        Some(Mixed::Bf16) => DType::BF16,
    }
}

pub fn ensure_supported(mixed: Option<Mixed>, device: &Device) -> Result<()> {
    let dtype = activations(mixed);
    ensure!(device.supports_dtype(dtype), "--mixed: this device has no {}", dtype.name());
    Ok(())
}

/// AdamW, which scales the loss for f16. The range of bf16 is that of f32.
pub enum Optimizer {
    Plain(ModuleOptimizer),
    Scaled(Box<ScaledAdamW>),
}

impl Optimizer {
    pub fn new(mixed: Option<Mixed>, device: &Device) -> Self {
        Self::with_config(&AdamWConfig::new(), mixed, device)
    }

    pub fn with_config(config: &AdamWConfig, mixed: Option<Mixed>, device: &Device) -> Self {
        match mixed {
            Some(Mixed::F16) => Self::Scaled(Box::new(ScaledAdamW::new(config, device))),
            None | Some(Mixed::Bf16) => Self::Plain(config.init()),
        }
    }

    /// Writes its moments, and gives what must be kept with them.
    pub fn save(&self, path: &Path) -> Result<Option<Scaling>> {
        let (moments, scaling) = match self {
            Self::Plain(it) => (it.to_record(), None),
            Self::Scaled(it) => (it.to_record(), Some(it.scaling())),
        };
        moments.save(path)?;
        Ok(scaling)
    }

    /// Goes on from what [`Self::save`] left.
    pub fn load(self, path: &Path, scaling: Option<Scaling>) -> Result<Self> {
        ensure_finite(path)?;
        let moments = OptimizerRecord::load(path)?;
        Ok(match self {
            Self::Plain(it) => {
                ensure!(scaling.is_none(), "it was trained with --mixed f16, and goes on only with it");
                Self::Plain(it.load_record(moments))
            }
            Self::Scaled(it) => Self::Scaled(Box::new(it.load_record(moments, scaling.unwrap_or_default()))),
        })
    }

    /// What to tell a user whose loss is not finite.
    pub fn advice(&self) -> &'static str {
        match self {
            Self::Plain(_) => "try a lower --learning-rate",
            Self::Scaled(_) => "try a lower --learning-rate, or without --mixed f16, whose range may be too small",
        }
    }

    pub fn print_scaling(&self) {
        if let Self::Scaled(optimizer) = self {
            let Scaling { skipped_steps, scale, .. } = optimizer.scaling();
            println!("{skipped_steps} steps overflowed and were skipped; the loss scale is {scale}");
        }
    }

    /// The backward pass of `loss`, and one step.
    pub fn descend<M: Module>(&mut self, rate: f64, model: M, loss: Tensor<1>) -> M {
        let gradients = self.gradients(&model, loss);
        self.step(rate, model, gradients)
    }

    /// Those of several losses may be summed before a [`Self::step`].
    pub fn gradients<M: Module>(&self, model: &M, loss: Tensor<1>) -> GradientsParams {
        let loss = if let Self::Scaled(optimizer) = self { optimizer.scale(loss) } else { loss };
        GradientsParams::from_grads(loss.backward(), model)
    }

    pub fn step<M: Module>(&mut self, rate: f64, model: M, gradients: GradientsParams) -> M {
        match self {
            Self::Plain(optimizer) => optimizer.step(rate, model, gradients),
            Self::Scaled(optimizer) => optimizer.step(rate, model, gradients),
        }
    }
}
