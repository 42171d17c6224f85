//! Training that can stop at any step and go on from there.

use anyhow::{Result, ensure};
use burn::prelude::*;

use super::model::Gpt2;
use crate::mixed::{Mixed, Optimizer, activations};
use crate::quantization::Bits;

pub struct Finetuning {
    pub model: Gpt2,
    pub optimizer: Optimizer,
    /// Steps taken so far.
    pub step: usize,
    /// Those of a quantized model, of which only the adapters learn.
    pub bits: Option<Bits>,
}

impl Finetuning {
    pub fn new(mut model: Gpt2, mixed: Option<Mixed>) -> Self {
        model.activations = activations(mixed);
        Self { optimizer: Optimizer::new(mixed, &model.wte[0].weight.val().device()), model, step: 0, bits: None }
    }

    /// `model` is quantized to `bits`.
    pub fn of_adapters(model: Gpt2, bits: Bits, mixed: Option<Mixed>) -> Self {
        Self { bits: Some(bits), ..Self::new(model.with_adapters(), mixed) }
    }

    /// One step on windows of equal length. Gives the loss before it.
    pub fn learn(mut self, windows: &[&[u32]], rate: f64, device: &Device) -> Result<(Self, f32)> {
        let loss = self.model.loss(windows, device)?;
        self.model = self.optimizer.descend(rate, self.model, loss.clone());
        self.step += 1;
        let loss = loss.try_into_scalar::<f32>()?;
        ensure!(loss.is_finite(), "the loss is {loss} at step {}; {}", self.step, self.optimizer.advice());
        Ok((self, loss))
    }

    /// A step can leave weights that are finite and yet so large that no loss is.
    pub fn ensure_sound(&self, windows: &[&[u32]], device: &Device) -> Result<()> {
        let loss = self.model.loss(windows, device)?.try_into_scalar::<f32>()?;
        ensure!(loss.is_finite(), "the loss is {loss} after step {}; {}", self.step, self.optimizer.advice());
        Ok(())
    }
}

/// The windows of a step. They depend on nothing that a checkpoint would have to keep.
pub fn windows(text: &[u32], [batch, context]: [usize; 2], seed: u64, step: usize) -> Vec<&[u32]> {
    let mut random = fastrand::Rng::with_seed(fastrand::Rng::with_seed(seed).u64(..) ^ step as u64);
    (0..batch).map(|_| &text[random.usize(..text.len() - context)..][..=context]).collect()
}
