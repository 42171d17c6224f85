//! Tokens in and logits out, for any form of the model.

use anyhow::{Result, ensure};
use burn::prelude::*;
use burn::tensor::DType;

use super::adapter::Adapter;
use super::config::LlamaConfig;
use super::decoder::{Decoder, embed};
use super::fused::Fused;
use super::matrix::Matrix;
use super::model::Model;
use super::plain::Plain;
use super::pretrained::PretrainedLlama;

/// A longer text is fed in pieces, which bounds the activations.
const PIECE: usize = 256;

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
pub enum Form {
    /// Burn's own modules and operations
    Plain,
    /// The ops of burn-tile
    Fused,
    /// The same, decoding by a recorded graph
    Graph,
}

pub struct Runner {
    model: Box<dyn Model>,
    /// It stays on the host, since a token reads one row.
    embedding: Matrix,
    config: LlamaConfig,
    fed: Vec<u32>,
    pub capacity: usize,
    dtype: DType,
    device: Device,
}

impl Runner {
    /// With room for `positions` tokens, or for as many as the model takes.
    pub fn load(pretrained: &PretrainedLlama, form: Form, positions: usize, device: &Device) -> Result<Self> {
        Self::load_adapted(pretrained, None, form, positions, device)
    }

    pub fn load_adapted(
        pretrained: &PretrainedLlama,
        adapter: Option<&Adapter>,
        form: Form,
        positions: usize,
        device: &Device,
    ) -> Result<Self> {
        let (config, dtype) = (pretrained.config.clone(), pretrained.weights().activations());
        let (capacity, embedding) = (positions.min(config.positions), pretrained.weights().embedding(false)?);
        let fused = || anyhow::Ok(Fused::new(Decoder::for_chat(pretrained, adapter, device)?, capacity, dtype, device));
        let model: Box<dyn Model> = match form {
            Form::Plain => Box::new(Plain::load(pretrained, adapter, capacity, device)?),
            Form::Fused => Box::new(fused()?),
            Form::Graph => Box::new(fused()?.decoding_by_graph()),
        };
        Ok(Self { model, embedding, config, fed: Vec::new(), capacity, dtype, device: device.clone() })
    }

    /// The logits after each of the `last` tokens of `text`, of which it has one at least. What it was fed before is
    /// not computed again, if `text` begins with it.
    pub fn logits(&mut self, text: &[u32], last: usize) -> Result<Vec<Vec<f32>>> {
        let (length, capacity) = (text.len(), self.capacity);
        ensure!(length <= capacity, "{length} tokens pass the context of {capacity}");
        ensure!((1..=length).contains(&last), "there is no token to go on from");
        if !text[..length - last].starts_with(&self.fed) {
            self.model.forget();
            self.fed.clear();
        }
        let mut rows = Vec::new();
        for piece in text[self.fed.len()..].chunks(PIECE) {
            let tokens = embed(&self.embedding, piece, &self.config, (&self.device, self.dtype));
            self.fed.extend(piece);
            let wanted = (self.fed.len() + last).saturating_sub(length).clamp(1, piece.len());
            let logits: Vec<f32> = self.model.logits(tokens, wanted)?.try_into_data()?.iter().collect();
            ensure!(
                logits.iter().all(|it| it.is_finite()),
                "the logits after {} tokens are not finite",
                self.fed.len()
            );
            rows.extend(logits.chunks(self.embedding.shape[0]).map(<[f32]>::to_vec));
        }
        Ok(rows.split_off(rows.len() - last))
    }

    /// As llama.cpp takes it: on the second half of each window, whose first token becomes any that a text begins with.
    pub fn perplexity(&mut self, text: &[u32], first: Option<u32>, [windows, length]: [usize; 2]) -> Result<f64> {
        ensure!(
            length >= 4 && text.len() >= length,
            "a window takes {length} tokens, 4 at least, and the text has {}",
            text.len()
        );
        let mut losses = Vec::new();
        for window in text.chunks_exact(length).take(windows) {
            let given: Vec<u32> =
                [first.unwrap_or(window[0])].into_iter().chain(window[1..length - 1].iter().copied()).collect();
            let targets = &window[length / 2 + 1..];
            for (logits, target) in self.logits(&given, targets.len())?.iter().zip(targets) {
                let chosen = f64::from(logits[*target as usize]);
                losses.push(logits.iter().map(|it| (f64::from(*it) - chosen).exp()).sum::<f64>().ln());
            }
        }
        Ok((losses.iter().sum::<f64>() / losses.len() as f64).exp())
    }
}
