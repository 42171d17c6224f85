//! A step that trains LoRA adapters on one text, as the fine-tuning example takes it and in plain Burn.

use std::time::Instant;

use anyhow::Result;
use burn::module::Lora;
use burn::nn::loss::CrossEntropyLossConfig;
use burn::prelude::*;
use burn::tensor::DType;
use burn_tile_examples::finetune::examples::Example;
use burn_tile_examples::finetune::training::{Training, optimizer};
use burn_tile_examples::llama::adapter::{Adapter, Size};
use burn_tile_examples::llama::decoder::embed;
use burn_tile_examples::llama::model::Model;
use burn_tile_examples::llama::plain::Plain;
use burn_tile_examples::llama::pretrained::PretrainedLlama;
use burn_tile_examples::llama::projection::Projection;
use cubecl::client::Client;
use serde::{Deserialize, Serialize};

use super::memory::peak_bytes;

const SIZE: Size = Size { rank: 8, alpha: 16.0, is_rank_stabilized: false };
const RATE: f64 = 1e-4;

#[derive(Serialize, Deserialize)]
pub struct Case {
    pub folder: String,
    pub is_plain: bool,
    pub tokens: usize,
}

/// It gives the loss.
pub struct Step(Box<dyn FnMut() -> Result<f32>>);

impl Step {
    /// The loss counts every token.
    pub fn load(case: &Case, device: &Device) -> Result<Self> {
        let (pretrained, device) = (PretrainedLlama::find(&case.folder, None, None)?, device.clone().autodiff());
        let (config, count, mut optimizer) = (pretrained.config.clone(), case.tokens, optimizer(None, &device));
        let tokens = Vec::from_iter((0..=count).map(|nth| (nth * 7919 % config.vocabulary) as u32));
        if !case.is_plain {
            let adapter = Adapter::new(&config, &Projection::all(&config).iter().copied().collect(), SIZE, 0, &device);
            let mut training = Training::new(&pretrained, adapter, optimizer, &device)?;
            let example = Example { tokens, are_counted: (0..=count).map(|nth| nth > 0).collect() };
            return Ok(Self(Box::new(move || training.learn(&[&example], 1, RATE))));
        }
        let (mut model, embedding) =
            (Plain::load(&pretrained, None, count, &device)?, pretrained.weights().embedding(true)?);
        model.layers = model.layers.apply_lora(Lora::new(SIZE.rank, SIZE.alpha));
        Ok(Self(Box::new(move || {
            let logits = model.logits(embed(&embedding, &tokens[..count], &config, (&device, DType::F32)), count)?;
            model.forget();
            let loss = CrossEntropyLossConfig::new()
                .init(&device)
                .forward(logits.flatten(0, 1), Tensor::from_data(&tokens[1..], &device));
            model.layers = optimizer.descend(RATE, std::mem::take(&mut model.layers), loss.clone());
            Ok(loss.try_into_scalar()?)
        })))
    }

    /// Its loss, and the most memory that it adds.
    pub fn weigh(&mut self, client: &Client, device: &Device) -> Result<(f32, u64)> {
        peak_bytes(client, device, &mut self.0)
    }

    pub fn seconds(&mut self, device: &Device) -> Result<f64> {
        let start = Instant::now();
        self.0()?;
        device.sync()?;
        Ok(start.elapsed().as_secs_f64())
    }
}
