//! GPT-2 as `transformers` saves it.

use anyhow::{Context, Result, ensure};
use burn::prelude::*;
use burn::tensor::DType;
use burn_store::{FloatCastAdapter, bridge};

use super::config::Gpt2Config;
use super::model::Gpt2;
use super::tokenizing;
use crate::hub::tokenizing::keep_lengths;
use crate::pretrained::{Pretrained, fill};
use crate::runs::Origin;

const EMBEDDING: &str = "wte.weight";
const HEAD: &str = "lm_head.weight";
/// These are attention's causal mask, which `transformers` used to save among the weights.
const MASKS: [&str; 2] = [".attn.bias", ".attn.masked_bias"];

pub type PretrainedGpt2 = Pretrained<Gpt2Config>;

impl PretrainedGpt2 {
    /// `model` is a folder, or else a name on the hub.
    pub fn find(model: &str) -> Result<Self> {
        // Checkpoints store checksums of the tokens as `tokenizer.json` alone gives them, so no other file may change them.
        let mut found = Self::open(model, model, |_, _, tokenizer| keep_lengths(tokenizer))?;
        found.weights.tensors.retain(|name, _| !MASKS.iter().any(|mask| name.ends_with(mask)));
        found.tie_head().and_then(|()| found.ensure_sizes()).with_context(|| found.weights.refusal())?;
        Ok(found)
    }

    pub fn load(&self, device: &Device) -> Result<Gpt2> {
        self.load_in_shards(device).with_context(|| self.weights.refusal())
    }

    /// Of a run that fine-tunes this model on `tokens`, which are those of the file `data`.
    pub fn origin(&self, data: &str, tokens: &[u32]) -> Result<Origin> {
        let mut text = blake3::Hasher::new();
        for token in tokens {
            text.update(&token.to_le_bytes());
        }
        Ok(Origin::default()
            .with_content("--data", data, text.finalize())
            .with_content("--model", &self.name, self.weights.hash().with_context(|| self.weights.refusal())?)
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

    /// The embedding is also the head, and a file may have it under either name or both.
    fn tie_head(&mut self) -> Result<()> {
        let Some(head) = self.weights.tensors.remove(HEAD) else { return Ok(()) };
        let embedding = self.weights.tensors.entry(EMBEDDING.into()).or_insert_with(|| head.clone());
        let is_tied = embedding.to_bytes()?[..] == head.to_bytes()?[..];
        ensure!(is_tied, "its {HEAD} differs from its {EMBEDDING}, and this example runs only a tied head");
        Ok(())
    }

    /// Checks the sizes that the model's skeleton is built from, so that a wrong config allocates nothing.
    fn ensure_sizes(&self) -> Result<()> {
        let Self { config, weights, .. } = self;
        weights.get_shaped(EMBEDDING, &[config.vocab_size, config.n_embd])?;
        (0..config.n_layer).try_for_each(|layer| weights.get(&format!("h.{layer}.attn.c_attn.weight")).map(drop))
    }

    fn load_in_shards(&self, device: &Device) -> Result<Gpt2> {
        let (config, tensors) = (&self.config, &self.weights.tensors);
        // The whole embedding stays on the host, since it may pass the device's largest buffer.
        let whole = bridge::to_data(&tensors[EMBEDDING])?.convert::<f32>();
        let shards = whole.as_slice::<f32>()?.chunks(config.shard_rows() * config.n_embd).enumerate();
        let shards = shards.map(|(nth, rows)| {
            let shard = TensorData::new(rows.to_vec(), [rows.len() / config.n_embd, config.n_embd]);
            bridge::from_data(shard, format!("wte.{nth}.weight"), None)
        });
        let others = tensors.iter().filter(|(name, _)| *name != EMBEDDING).map(|(_, tensor)| tensor.clone());
        fill(config.init(device), others.chain(shards).collect(), FloatCastAdapter::to(DType::F32))
    }
}
