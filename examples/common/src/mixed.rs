//! Mixed precision: activations in a half type, and everything that learns in f32.

use anyhow::{Result, ensure};
use burn::optim::{AdamWConfig, GradientsParams, ModuleOptimizer};
use burn::prelude::*;
use burn::tensor::DType;
use burn_tile::optim::{ScaledAdamW, Scaling};
use serde::{Deserialize, Serialize};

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
        match mixed {
            Some(Mixed::F16) => Self::Scaled(Box::new(ScaledAdamW::new(&AdamWConfig::new(), device))),
            None | Some(Mixed::Bf16) => Self::Plain(AdamWConfig::new().init()),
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
        let gradients = |loss: Tensor<1>| GradientsParams::from_grads(loss.backward(), &model);
        match self {
            Self::Plain(optimizer) => {
                let gradients = gradients(loss);
                optimizer.step(rate, model, gradients)
            }
            Self::Scaled(optimizer) => {
                let gradients = gradients(optimizer.scale(loss));
                optimizer.step(rate, model, gradients)
            }
        }
    }
}
