//! A model as `transformers` saves it: its config, its tokenizer and its weights.

use anyhow::{Context, Result, ensure};
use burn::prelude::*;
use serde_json::{Value, json};
use tokenizers::Tokenizer;

use super::model::{Gpt2, Gpt2Config};
use super::tokenizing;
use super::weights::Weights;
use crate::hub::{self, fetch, read_json};
use crate::runs::Origin;

pub struct Pretrained {
    name: String,
    pub config: Gpt2Config,
    tokenizer: Tokenizer,
    weights: Weights,
}

impl Pretrained {
    /// `model` is a folder, or else a name on the hub.
    pub fn find(model: &str) -> Result<Self> {
        let path = fetch(model, "config.json")?;
        let config = parse_config(read_json(&path)?).with_context(|| format!("cannot use {}", path.display()))?;
        let (path, tokenizer) = (fetch(model, "tokenizer.json")?, hub::tokenizer(model)?);
        let (known, embedded) = (tokenizer.get_vocab_size(true), config.vocab_size);
        ensure!(known <= embedded, "{} has {known} tokens, and the model only {embedded}", path.display());
        Ok(Self { name: model.into(), weights: Weights::find(model, &config)?, config, tokenizer })
    }

    pub fn load(&self, device: &Device) -> Result<Gpt2> {
        self.weights.load(&self.config, device)
    }

    /// Of a run that fine-tunes this model on `tokens`, which are those of the file `data`.
    pub fn origin(&self, data: &str, tokens: &[u32]) -> Result<Origin> {
        let mut text = blake3::Hasher::new();
        for token in tokens {
            text.update(&token.to_le_bytes());
        }
        Ok(Origin::default()
            .with_content("--data", data, text.finalize())
            .with_content("--model", &self.name, self.weights.hash()?)
            .with("layer_norm_epsilon", self.config.layer_norm_epsilon))
    }

    /// A checksum of what gives weights their meaning and does not show in their shapes. Checkpoints store it.
    pub fn fingerprint(&self) -> u32 {
        let tokens = (0..self.config.vocab_size as u32).map(|id| self.tokenizer.id_to_token(id).unwrap_or_default());
        let lines: Vec<String> = [self.config.n_head.to_string()].into_iter().chain(tokens).collect();
        crc32fast::hash(lines.join("\n").as_bytes())
    }

    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        tokenizing::encode(&self.tokenizer, text)
    }

    /// Gives each token's text, once it ends a character.
    pub fn speaker(&self) -> impl FnMut(u32) -> Result<String> {
        let mut stream = self.tokenizer.decode_stream(true);
        move |token| Ok(stream.step(token).map_err(anyhow::Error::from_boxed)?.unwrap_or_default())
    }
}

fn parse_config(config: Value) -> Result<Gpt2Config> {
    // Any other value would load, and give other numbers than the model was trained for.
    let allowed = [
        ("model_type", vec![json!("gpt2")]),
        // Three names for GELU's tanh form.
        ("activation_function", vec![json!("gelu_new"), json!("gelu_pytorch_tanh"), json!("gelu_fast")]),
        ("scale_attn_weights", vec![json!(true)]),
        ("scale_attn_by_inverse_layer_idx", vec![json!(false)]),
        ("tie_word_embeddings", vec![json!(true)]),
    ];
    for (key, values) in allowed {
        let found = config.get(key).unwrap_or(&values[0]);
        ensure!(values.contains(found), "its {key} is {found}, and this example runs only {}", values[0]);
    }
    let config: Gpt2Config = serde_json::from_value(config)?;
    let Gpt2Config { vocab_size, n_embd, n_head, layer_norm_epsilon: epsilon, .. } = config;
    ensure!(vocab_size > 0 && n_embd > 0, "its vocab_size or n_embd is 0");
    ensure!(n_embd.is_multiple_of(n_head), "its n_embd {n_embd} is not a multiple of its n_head {n_head}");
    ensure!(epsilon >= 0.0, "its layer_norm_epsilon {epsilon} is negative");
    Ok(config)
}
