//! A model as llama.cpp stores it.

mod parts;

use std::collections::BTreeSet;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use burn_tile::ops::Pairing;
use serde_json::json;

use super::config::LlamaConfig;
use super::matrix::Matrix;
use super::storage::Storage;
use super::variant::{ARCHITECTURES, Mixture, Multipliers, Variant};
use crate::hub::settings::Settings;
use crate::pretrained::Architecture;

/// Each part of a name in `transformers`, and what it is in a GGUF file.
const NAMES: [(&str, &str); 18] = [
    ("model.embed_tokens", "token_embd"),
    ("model.norm", "output_norm"),
    ("lm_head", "output"),
    ("model.layers", "blk"),
    ("input_layernorm", "attn_norm"),
    ("post_attention_layernorm", "ffn_norm"),
    ("self_attn.q_proj", "attn_q"),
    ("self_attn.k_proj", "attn_k"),
    ("self_attn.v_proj", "attn_v"),
    ("self_attn.o_proj", "attn_output"),
    ("mlp.gate_proj", "ffn_gate"),
    ("mlp.up_proj", "ffn_up"),
    ("mlp.down_proj", "ffn_down"),
    ("self_attn.q_norm", "attn_q_norm"),
    ("self_attn.k_norm", "attn_k_norm"),
    ("block_sparse_moe.router.layer", "ffn_gate_inp"),
    ("block_sparse_moe.input_linear", "ffn_gate_exps"),
    ("block_sparse_moe.output_linear", "ffn_down_exps"),
];
const SLOWDOWNS: &str = "rope_freqs.weight";
/// The keys under the architecture's name that [`Gguf::config`] reads, and then those that change no logit beside them.
const KNOWN_KEYS: [&str; 30] = [
    "attention.scale",
    "embedding_scale",
    "residual_scale",
    "logit_scale",
    "expert_shared_feed_forward_length",
    "expert_used_count",
    "block_count",
    "context_length",
    "embedding_length",
    "feed_forward_length",
    "expert_count",
    "attention.head_count",
    "attention.head_count_kv",
    "attention.key_length",
    "attention.value_length",
    "attention.layer_norm_rms_epsilon",
    "attention.causal",
    "attention.sliding_window",
    "rope.dimension_count",
    "rope.freq_base",
    "rope.scale_linear",
    "rope.scaling.type",
    "rope.scaling.factor",
    "rope.scaling.attn_factor",
    "rope.scaling.original_context_length",
    "rope.scaling.finetuned",
    "attention.layer_norm_epsilon",
    "pooling_type",
    "tensor_data_layout",
    "vocab_size",
];

pub struct Gguf {
    tensors: parts::Tensors,
    pub metadata: Settings,
    architecture: String,
}

impl Gguf {
    pub fn open(path: &Path) -> Result<Self> {
        let (metadata, tensors) = parts::open(path)?;
        metadata.allow_only([("general.type", json!("model"))])?;
        let architecture: String = metadata.get("general.architecture")?.unwrap_or("not stated".into());
        ensure!(
            ARCHITECTURES.contains(&&*architecture),
            "its architecture is {architecture}, and this example runs only {}",
            ARCHITECTURES.join(", ")
        );
        Ok(Self { tensors, metadata, architecture })
    }

    fn key(&self, name: &str) -> String {
        format!("{}.{name}", self.architecture)
    }

    pub fn config(&self) -> Result<LlamaConfig> {
        let metadata = &self.metadata;
        let size = |name: &str| metadata.require::<usize>(&self.key(name));
        let size_if_any = |name: &str| metadata.get::<usize>(&self.key(name));
        let (width, heads) = (size("embedding_length")?, size("attention.head_count")?);
        // llama.cpp slides no window in these architectures. A text that fits in one is attended to whole either way.
        let window = size_if_any("attention.sliding_window")?.filter(|it| *it > 0);
        let config = LlamaConfig {
            vocabulary: *self.tensor("token_embd.weight")?.shape.first().unwrap_or(&0),
            width,
            inner: size("feed_forward_length")?,
            layers: size("block_count")?,
            heads,
            key_heads: size_if_any("attention.head_count_kv")?.unwrap_or(heads),
            head_size: size_if_any("attention.key_length")?.unwrap_or(width / heads.max(1)),
            positions: size("context_length")?.min(window.unwrap_or(usize::MAX)),
            epsilon: metadata.require(&self.key("attention.layer_norm_rms_epsilon"))?,
            theta: metadata.get(&self.key("rope.freq_base"))?.unwrap_or(10_000.0),
            slowdowns: None,
            pairing: if self.architecture.starts_with("qwen") { Pairing::Halves } else { Pairing::Neighbours },
            is_tied: !self.has("output.weight"),
            variant: self.variant()?,
        }
        .checked()?;
        let slowdowns = self.slowdowns(config.head_size / 2)?;
        let fixed = [
            ("rope.dimension_count", json!(config.head_size)),
            ("attention.value_length", json!(config.head_size)),
            ("attention.causal", json!(true)),
            ("rope.scaling.attn_factor", json!(1)),
            ("expert_shared_feed_forward_length", json!(0)),
        ];
        metadata.allow_only(fixed.map(|(name, only)| (self.key(name), only)))?;
        // llama.cpp takes this key for whether Granite has a rotary embedding at all.
        metadata.allow_only(
            self.architecture.starts_with("granite").then(|| (self.key("rope.scaling.finetuned"), json!(true))),
        )?;
        metadata.allow_known(|key| key.strip_prefix(&self.key("")).is_none_or(|it| KNOWN_KEYS.contains(&it)))?;
        LlamaConfig { slowdowns, ..config }.checked()
    }

    /// Only Granite has multipliers, and one of 0 is unset.
    fn variant(&self) -> Result<Variant> {
        let metadata = &self.metadata;
        let [embedding, attention, residual, logits] =
            ["embedding_scale", "attention.scale", "residual_scale", "logit_scale"].map(|name| {
                if !self.architecture.starts_with("granite") {
                    metadata.allow_only([(self.key(name), json!(0))])?;
                }
                anyhow::Ok(metadata.get::<f64>(&self.key(name))?.filter(|it| *it != 0.0))
            });
        let experts = metadata.get(&self.key("expert_count"))?.filter(|it| *it > 0);
        let mixture =
            |experts| anyhow::Ok(Mixture { experts, chosen: metadata.require(&self.key("expert_used_count"))? });
        Ok(Variant {
            has_biases: self.has("blk.0.attn_q.bias"),
            has_output_bias: self.has("blk.0.attn_output.bias"),
            norms_heads: self.architecture == "qwen3",
            windows: Vec::new(),
            mixture: experts.map(mixture).transpose()?,
            multipliers: Multipliers {
                embedding: embedding?.unwrap_or(1.0),
                attention: attention?,
                residual: residual?.unwrap_or(1.0),
                logits: logits?.map_or(1.0, f64::recip),
            },
        })
    }

    /// A factor with no type of scaling is linear, and a factor of 0 is unset. A tensor may hold one more for each pair.
    fn slowdowns(&self, pairs: usize) -> Result<Option<Vec<f32>>> {
        let number = |name: &str| self.metadata.get::<f32>(&self.key(name));
        let factor = number("rope.scaling.factor")?.or(number("rope.scale_linear")?);
        let factor = match self.metadata.get::<String>(&self.key("rope.scaling.type"))?.as_deref() {
            None | Some("linear") => factor.filter(|it| *it != 0.0),
            Some("none") => None,
            Some(other) => bail!("its rotary scaling is {other}, and this example runs only linear and llama3"),
        };
        if !self.has(SLOWDOWNS) {
            return Ok(factor.map(|it| vec![it; pairs]));
        }
        Ok(Some(self.matrix(SLOWDOWNS, &[pairs])?.values().iter().map(|it| it * factor.unwrap_or(1.0)).collect()))
    }

    fn has(&self, name: &str) -> bool {
        self.tensors.contains_key(name)
    }

    fn tensor(&self, name: &str) -> Result<&parts::Stored> {
        self.tensors.get(name).with_context(|| format!("it has no {name}"))
    }

    /// `used` gives the names in `transformers` of the weights of a model with at most so many layers.
    pub fn ensure_all_used(&self, used: impl FnOnce(usize) -> Vec<String>) -> Result<()> {
        let used: BTreeSet<_> = used(self.tensors.len()).iter().map(|it| stored_name(it)).collect();
        let is_used = |name: &str| name == SLOWDOWNS || used.contains(&name.replace("ffn_up_exps", "ffn_gate_exps"));
        match self.tensors.keys().find(|it| !is_used(it)) {
            Some(name) => bail!("its {name} has no place in the model that its sizes describe"),
            None => Ok(()),
        }
    }

    /// That of the first layer's queries.
    pub fn storage(&self) -> Result<Storage> {
        Ok(self.tensor("blk.0.attn_q.weight")?.storage)
    }

    /// By its name in `transformers`. All dimensions but the last are rows.
    pub fn matrix(&self, name: &str, shape: &[usize]) -> Result<Matrix> {
        let name = stored_name(name);
        let (tensor, columns) = (self.tensor(&name)?, shape[shape.len() - 1]);
        ensure!(tensor.shape == shape, "its {name} is {:?}, and its sizes say {shape:?}", tensor.shape);
        let shape = [shape.iter().product::<usize>() / columns, columns];
        Ok(Matrix { shape, storage: tensor.storage, bytes: tensor.read()? })
    }
}

fn stored_name(name: &str) -> String {
    NAMES.iter().fold(name.to_owned(), |name, (from, to)| name.replace(from, to))
}
