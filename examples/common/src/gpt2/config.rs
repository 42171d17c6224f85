//! GPT-2's sizes, under the names of `transformers`.

use anyhow::Result;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::hub::settings::Settings;
use crate::pretrained::{Architecture, Outline};

/// The largest buffer that WebGPU grants and software Vulkan has. The embedding is cut to it on every device, so
/// that a checkpoint opens on any.
const SHARD_BYTES: usize = 128 << 20;

fn shard_bytes() -> usize {
    SHARD_BYTES
}

/// The default of `transformers`.
fn epsilon() -> f64 {
    1e-5
}

/// The part of `config.json` that shapes the model.
#[derive(Clone, Debug, Deserialize)]
pub struct Gpt2Config {
    pub vocab_size: usize,
    pub n_positions: usize,
    pub n_embd: usize,
    pub n_head: usize,
    pub n_layer: usize,
    pub n_inner: Option<usize>,
    #[serde(default = "epsilon")]
    pub layer_norm_epsilon: f64,
    eos_token_id: Option<EndTokens>,
    #[serde(skip, default = "shard_bytes")]
    pub shard_bytes: usize,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(untagged, expecting = "its eos_token_id is neither a token nor a list of tokens")]
enum EndTokens {
    One(u32),
    Several(Vec<u32>),
}

impl Architecture for Gpt2Config {
    const RENAMES: &[(&str, &str)] =
        &[(r"^transformer\.", ""), (r"(ln_\w+)\.weight$", "$1.gamma"), (r"(ln_\w+)\.bias$", "$1.beta")];

    fn supported() -> Vec<(&'static str, Value)> {
        vec![
            ("model_type", json!("gpt2")),
            // All three are names of GELU's tanh form.
            ("activation_function", json!(["gelu_new", "gelu_pytorch_tanh", "gelu_fast"])),
            ("scale_attn_weights", json!(true)),
            ("scale_attn_by_inverse_layer_idx", json!(false)),
            ("tie_word_embeddings", json!(true)),
        ]
    }

    fn read(settings: &Settings) -> Result<Self> {
        settings.fields()
    }

    fn outline(&self) -> Outline {
        Outline {
            vocabulary: ("vocab_size", self.vocab_size),
            width: ("n_embd", self.n_embd),
            heads: ("n_head", self.n_head),
            epsilon: ("layer_norm_epsilon", self.layer_norm_epsilon),
            positions: self.n_positions,
            heads_share_width: true,
        }
    }
}

impl Gpt2Config {
    pub fn end_tokens(&self) -> &[u32] {
        match &self.eos_token_id {
            None => &[],
            Some(EndTokens::One(token)) => std::slice::from_ref(token),
            Some(EndTokens::Several(tokens)) => tokens,
        }
    }

    /// The width inside a feed-forward network.
    pub fn inner(&self) -> usize {
        self.n_inner.unwrap_or(4 * self.n_embd)
    }

    /// Rows of each shard but the last. They are about equal, so that their products share plans.
    pub fn shard_rows(&self) -> usize {
        self.vocab_size.div_ceil(self.vocab_size.div_ceil((self.shard_bytes / (4 * self.n_embd)).max(1)))
    }
}
