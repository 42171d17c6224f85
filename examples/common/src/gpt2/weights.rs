//! A model's tensors, from one safetensors file or several.

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use burn::prelude::*;
use burn::tensor::DType;
use burn_store::burn_pack::Tensor as Stored;
use burn_store::{FloatCastAdapter, bridge};

use super::model::{Gpt2, Gpt2Config};
use crate::hub;

const EMBEDDING: &str = "wte.weight";
const HEAD: &str = "lm_head.weight";
/// Attention's causal mask, which `transformers` used to save among the weights.
const MASKS: [&str; 2] = [".attn.bias", ".attn.masked_bias"];
const RENAMES: [(&str, &str); 3] =
    [(r"^transformer\.", ""), (r"(ln_\w+)\.weight$", "$1.gamma"), (r"(ln_\w+)\.bias$", "$1.beta")];

pub struct Weights {
    /// The one file, or the index of several.
    path: PathBuf,
    /// By the model's names. Their bytes are read on demand.
    tensors: BTreeMap<String, Stored>,
}

impl Weights {
    pub fn find(model: &str, config: &Gpt2Config) -> Result<Self> {
        let (path, mut tensors) = hub::tensors(model, &RENAMES)?;
        tensors.retain(|name, _| !MASKS.iter().any(|mask| name.ends_with(mask)));
        let mut weights = Self { path, tensors };
        weights.tie_head().and_then(|()| weights.ensure_sizes(config)).with_context(|| weights.refusal())?;
        Ok(weights)
    }

    pub fn load(&self, config: &Gpt2Config, device: &Device) -> Result<Gpt2> {
        self.apply(config, device).with_context(|| self.refusal())
    }

    /// The same however the tensors are spread over files.
    pub fn hash(&self) -> Result<blake3::Hash> {
        let mut hasher = blake3::Hasher::new();
        for (name, tensor) in &self.tensors {
            hasher.update(name.as_bytes()).update(&tensor.to_bytes().with_context(|| self.refusal())?);
        }
        Ok(hasher.finalize())
    }

    fn refusal(&self) -> String {
        format!("cannot use {}", self.path.display())
    }

    /// The embedding is also the head, and a file may have it under either name or both.
    fn tie_head(&mut self) -> Result<()> {
        let Some(head) = self.tensors.remove(HEAD) else { return Ok(()) };
        let embedding = self.tensors.entry(EMBEDDING.into()).or_insert_with(|| head.clone());
        let is_tied = embedding.to_bytes()?[..] == head.to_bytes()?[..];
        ensure!(is_tied, "its {HEAD} differs from its {EMBEDDING}, and this example runs only a tied head");
        Ok(())
    }

    /// Those that the model's skeleton is built from, so that a wrong config allocates nothing.
    fn ensure_sizes(&self, config: &Gpt2Config) -> Result<()> {
        let found = &self.tensors.get(EMBEDDING).with_context(|| format!("it has no {EMBEDDING}"))?.shape;
        let expected = Shape::new([config.vocab_size, config.n_embd]);
        ensure!(*found == expected, "its {EMBEDDING} is {found}, and the config says {expected}");
        (0..config.n_layer).map(|layer| format!("h.{layer}.attn.c_attn.weight")).try_for_each(|name| {
            ensure!(self.tensors.contains_key(&name), "it has no {name}");
            Ok(())
        })
    }

    fn apply(&self, config: &Gpt2Config, device: &Device) -> Result<Gpt2> {
        // The whole embedding stays on the host.
        let whole = bridge::to_data(&self.tensors[EMBEDDING])?.convert::<f32>();
        let shards = whole.as_slice::<f32>()?.chunks(config.shard_rows() * config.n_embd).enumerate();
        let shards = shards.map(|(nth, rows)| {
            let shard = TensorData::new(rows.to_vec(), [rows.len() / config.n_embd, config.n_embd]);
            bridge::from_data(shard, format!("wte.{nth}.weight"), None)
        });
        let others = self.tensors.iter().filter(|(name, _)| *name != EMBEDDING).map(|(_, tensor)| tensor.clone());

        hub::apply(config.init(device), others.chain(shards).collect(), FloatCastAdapter::to(DType::F32))
    }
}
