//! The steps that train an adapter.

use anyhow::{Result, ensure};
use burn::optim::{AdamWConfig, GradientsAccumulator};
use burn::prelude::*;
use burn::tensor::DType;
use burn_tile::ops::{self, LossOptions};

use super::examples::Example;
use crate::llama::adapter::Adapter;
use crate::llama::decoder::{Decoder, embed};
use crate::llama::matrix::Matrix;
use crate::llama::pretrained::PretrainedLlama;
use crate::mixed::{Mixed, Optimizer};

pub struct Training {
    pub adapter: Adapter,
    pub optimizer: Optimizer,
    decoder: Decoder,
    embedding: Matrix,
    dtype: DType,
    device: Device,
}

/// AdamW as the trainer of `transformers` sets it.
pub fn optimizer(mixed: Option<Mixed>, device: &Device) -> Optimizer {
    Optimizer::with_config(&AdamWConfig::new().with_epsilon(1e-8).with_weight_decay(0.0), mixed, device)
}

impl Training {
    pub fn new(pretrained: &PretrainedLlama, adapter: Adapter, optimizer: Optimizer, device: &Device) -> Result<Self> {
        let (decoder, weights) = (Decoder::for_training(pretrained, device)?, pretrained.weights());
        let (embedding, dtype) = (weights.embedding(true)?, weights.activations());
        Ok(Self { adapter, optimizer, decoder, embedding, dtype, device: device.clone() })
    }

    /// One step on all `examples`, of which `batch` are on the device at a time. It gives the loss before the step.
    pub fn learn(&mut self, examples: &[&Example], batch: usize, rate: f64) -> Result<f32> {
        let (mut gradients, mut sum) = (GradientsAccumulator::new(), 0.0);
        for (batch, share) in batches(examples, batch) {
            let loss = self.loss(&self.adapter, batch)? * share;
            gradients.accumulate(&self.adapter, self.optimizer.gradients(&self.adapter, loss.clone()));
            sum += loss.try_into_scalar::<f32>()?;
        }
        ensure!(sum.is_finite(), "the loss is {sum}; {}", self.optimizer.advice());
        self.adapter = self.optimizer.step(rate, self.adapter.clone(), gradients.grads());
        Ok(sum)
    }

    /// The mean loss of all their counted tokens.
    pub fn evaluate(&self, examples: &[&Example], batch: usize) -> Result<f32> {
        let (adapter, mut sum) = (self.adapter.clone().no_grad(), 0.0);
        for (batch, share) in batches(examples, batch) {
            sum += self.loss(&adapter, batch)?.try_into_scalar::<f32>()? * share;
        }
        ensure!(sum.is_finite(), "the loss is {sum}; {}", self.optimizer.advice());
        Ok(sum)
    }

    /// The examples lie end to end, with no padding.
    fn loss(&self, adapter: &Adapter, examples: &[&Example]) -> Result<Tensor<1>> {
        let (mut tokens, mut offsets, mut rows, mut targets) = (Vec::new(), vec![0], Vec::new(), Vec::new());
        for Example { tokens: own, are_counted } in examples {
            for next in (1..own.len()).filter(|it| are_counted[*it]) {
                rows.push((tokens.len() + next - 1) as i32);
                targets.push(own[next] as i32);
            }
            tokens.extend(&own[..own.len() - 1]);
            offsets.push(tokens.len());
        }
        let (decoder, config) = (self.decoder.clone().adapted(adapter), &self.decoder.config);
        let tables =
            config.rotary_tables(examples.iter().flat_map(|it| 0..it.tokens.len() - 1), self.dtype, &self.device);
        let stream = embed(&self.embedding, &tokens, config, (&self.device, self.dtype));
        let normed = decoder.normed(stream, tables, |layer, operands, options| {
            let [query, key, value] = operands.map(|it| it.swap_dims(1, 2).squeeze_dim(0));
            let attended = match config.variant.window(layer) {
                Some(window) => ops::varlen_sliding_attention(query, key, value, &offsets, window, options),
                None => ops::varlen_attention(query, key, value, &offsets, options),
            };
            Ok(attended?.unsqueeze::<4>().swap_dims(1, 2))
        })?;
        let shards = Vec::from_iter(decoder.head.tensors().expect("the head is in floats").into_iter().map(|it| it.0));
        let [rows, targets] = [rows, targets].map(|it| Tensor::from_data(&it[..], &self.device));
        let before_answers = normed.squeeze_dim(0).select(0, rows);
        Ok(ops::sharded_linear_cross_entropy(before_answers, &shards, targets, &LossOptions::default())?)
    }
}

/// Each with its share of all counted tokens, so that the mean does not depend on how they are cut.
fn batches<'a>(examples: &'a [&'a Example], batch: usize) -> impl Iterator<Item = (&'a [&'a Example], f32)> {
    let counted = |examples: &[&Example]| examples.iter().map(|it| it.counted()).sum::<usize>() as f32;
    let all = counted(examples);
    examples.chunks(batch).map(move |it| (it, counted(it) / all))
}
