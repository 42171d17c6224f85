//! The example's Llama in the shape of SmolLM2-135M, with random weights, so that nothing is downloaded.

use std::fs;
use std::path::Path;
use std::time::Instant;

use anyhow::{Context, Error, Result};
use burn::prelude::*;
use burn_tile_examples::llama::config::LlamaConfig;
use burn_tile_examples::llama::pretrained::PretrainedLlama;
use burn_tile_examples::llama::runner::{Form, Runner};
use burn_tile_examples::llama::storage::Storage;
use burn_tile_examples::pretrained::Architecture;
use clap::ValueEnum;
use serde::{Deserialize, Serialize};
use serde_json::{Map, json};

/// The tokens before those that are timed. A graph is recorded at the third.
const UNTIMED: usize = 3;

/// Saves the model as `transformers` would.
pub fn publish(folder: &Path, layers: usize) -> Result<()> {
    let settings = json!({
        "model_type": "llama", "vocab_size": 49_152, "hidden_size": 576, "intermediate_size": 1536,
        "num_hidden_layers": layers, "num_attention_heads": 9, "num_key_value_heads": 3,
        "max_position_embeddings": 8192, "rms_norm_eps": 1e-5, "rope_theta": 100_000, "tie_word_embeddings": true,
    });
    fs::write(folder.join("config.json"), settings.to_string())?;
    let tokenizer = json!({"model": {"type": "BPE", "vocab": {"a": 0}, "merges": []}});
    fs::write(folder.join("tokenizer.json"), tokenizer.to_string())?;

    let config @ LlamaConfig { vocabulary, width, inner, key_heads, head_size, .. } = &LlamaConfig::parse(settings)?;
    let (mut header, mut bytes, mut random) = (Map::new(), Vec::new(), fastrand::Rng::with_seed(1));
    for name in config.weight_names(layers).into_iter().filter(|it| it != "lm_head.weight") {
        let shape = match name.rsplit('.').nth(1).context("a weight belongs to a module")? {
            "embed_tokens" => vec![*vocabulary, *width],
            "q_proj" | "o_proj" => vec![*width, *width],
            "k_proj" | "v_proj" => vec![key_heads * head_size, *width],
            "gate_proj" | "up_proj" => vec![*inner, *width],
            "down_proj" => vec![*width, *inner],
            _ => vec![*width],
        };
        let start = bytes.len();
        for _ in 0..shape.iter().product::<usize>() {
            // In f16, a norm's weight is 1, and any other lies between 1/64 and 1/32 with either sign.
            let value: u16 = if shape.len() == 1 { 0x3c00 } else { random.u16(..) & 0x83ff | 0x2400 };
            bytes.extend_from_slice(&value.to_le_bytes());
        }
        header.insert(name, json!({"dtype": "F16", "shape": shape, "data_offsets": [start, bytes.len()]}));
    }
    let mut header = serde_json::to_vec(&header)?;
    header.resize(header.len().next_multiple_of(8), b' ');
    let file = [&(header.len() as u64).to_le_bytes()[..], &header, &bytes].concat();
    Ok(fs::write(folder.join("model.safetensors"), file)?)
}

/// The form and the weights are named as on the example's command line.
#[derive(Serialize, Deserialize)]
pub struct Case {
    pub folder: String,
    pub form: String,
    pub weights: String,
    pub tokens: usize,
}

pub struct Decoder {
    runner: Runner,
    text: Vec<u32>,
}

impl Decoder {
    pub fn load(case: &Case, device: &Device) -> Result<Self> {
        let storage = Storage::from_str(&case.weights, false).map_err(Error::msg)?;
        let (form, length) = (Form::from_str(&case.form, false).map_err(Error::msg)?, UNTIMED + case.tokens);
        let pretrained = PretrainedLlama::find(&case.folder, None, Some(storage))?;
        let text = (1..=length).map(|nth| (nth * 7919 % pretrained.config.vocabulary) as u32).collect();
        Ok(Self { runner: Runner::load(&pretrained, form, length.max(256), device)?, text })
    }

    /// Decodes the text from an empty cache. It gives the seconds of a token, and the last token's logits.
    pub fn decode(&mut self) -> Result<(f64, Vec<f32>)> {
        (1..=UNTIMED).try_for_each(|length| self.runner.logits(&self.text[..length], 1).map(drop))?;
        let (start, mut logits) = (Instant::now(), Vec::new());
        for length in UNTIMED + 1..=self.text.len() {
            logits = self.runner.logits(&self.text[..length], 1)?.remove(0);
        }
        Ok((start.elapsed().as_secs_f64() / (self.text.len() - UNTIMED) as f64, logits))
    }
}
