//! A Llama's sizes, under the names of `transformers`.

use std::f64::consts::TAU;

use anyhow::{Result, bail, ensure};
use burn_tile::ops::Pairing;
use serde::Deserialize;
use serde_json::{Value, json};

#[derive(Clone, Debug)]
pub struct Config {
    pub vocabulary: usize,
    pub width: usize,
    pub inner: usize,
    pub layers: usize,
    pub heads: usize,
    pub key_heads: usize,
    pub head_size: usize,
    pub positions: usize,
    pub epsilon: f64,
    pub theta: f64,
    /// What each rotary frequency is divided by, if they are scaled.
    pub slowdowns: Option<Vec<f32>>,
    pub pairing: Pairing,
    pub is_tied: bool,
    pub end_tokens: Vec<u32>,
}

#[derive(Deserialize)]
struct Published {
    vocab_size: usize,
    hidden_size: usize,
    intermediate_size: usize,
    num_hidden_layers: usize,
    num_attention_heads: usize,
    num_key_value_heads: Option<usize>,
    head_dim: Option<usize>,
    max_position_embeddings: usize,
    rms_norm_eps: f64,
    rope_theta: Option<f64>,
    rope_scaling: Option<Value>,
    /// Where newer versions of `transformers` keep the last two.
    rope_parameters: Option<Value>,
    #[serde(default)]
    tie_word_embeddings: bool,
    #[serde(default)]
    eos_token_id: Value,
}

#[derive(Deserialize)]
struct Llama3Scaling {
    factor: f64,
    low_freq_factor: f64,
    high_freq_factor: f64,
    original_max_position_embeddings: f64,
}

impl Config {
    pub fn from_json(config: Value) -> Result<Self> {
        // Any other value would load, and give other numbers than the model was trained for.
        let served = [
            ("model_type", json!("llama")),
            ("hidden_act", json!("silu")),
            ("attention_bias", json!(false)),
            ("mlp_bias", json!(false)),
        ];
        for (key, value) in served {
            let found = config.get(key).unwrap_or(&value);
            ensure!(*found == value, "its {key} is {found}, and this example runs only {value}");
        }
        let it: Published = serde_json::from_value(config)?;
        let rope = it.rope_parameters.or(it.rope_scaling).unwrap_or_default();
        let ends = it.eos_token_id.as_array().cloned().unwrap_or_else(|| vec![it.eos_token_id.clone()]);
        let config = Self {
            vocabulary: it.vocab_size,
            width: it.hidden_size,
            inner: it.intermediate_size,
            layers: it.num_hidden_layers,
            heads: it.num_attention_heads,
            key_heads: it.num_key_value_heads.unwrap_or(it.num_attention_heads),
            head_size: it.head_dim.unwrap_or(it.hidden_size / it.num_attention_heads.max(1)),
            positions: it.max_position_embeddings,
            epsilon: it.rms_norm_eps,
            theta: rope["rope_theta"].as_f64().or(it.rope_theta).unwrap_or(10_000.0),
            slowdowns: None,
            pairing: Pairing::Halves,
            is_tied: it.tie_word_embeddings,
            end_tokens: ends.iter().filter_map(|it| it.as_u64()?.try_into().ok()).collect(),
        }
        .checked()?;
        let slowdowns = match rope["rope_type"].as_str().or(rope["type"].as_str()) {
            None | Some("default") => None,
            Some("llama3") => Some(config.slowed_as(&serde_json::from_value(rope)?)),
            Some(other) => bail!("its rotary scaling is {other}, and this example runs only llama3"),
        };
        Ok(Self { slowdowns, ..config })
    }

    pub fn checked(self) -> Result<Self> {
        let Self { vocabulary, width, inner, layers, heads, key_heads, head_size, positions, epsilon, theta, .. } =
            self;
        let sizes = [vocabulary, width, inner, layers, heads, key_heads, head_size];
        ensure!(
            sizes.iter().all(|it| (1..1 << 24).contains(it)) && positions > 0,
            "one of its sizes is 0, or past 2^24: {self:?}"
        );
        ensure!(heads.is_multiple_of(key_heads), "its {heads} heads are no multiple of its {key_heads} key heads");
        ensure!(head_size.is_multiple_of(2), "its heads have {head_size} features, which make no pairs");
        ensure!(epsilon > 0.0 && theta > 0.0, "its epsilon {epsilon} or its rotary base {theta} is not positive");
        Ok(self)
    }

    /// The angle by which each pair of features turns at each position.
    pub fn frequencies(&self) -> Vec<f64> {
        let slowdown = |pair: usize| self.slowdowns.as_ref().map_or(1.0, |it| f64::from(it[pair]));
        (0..self.head_size / 2)
            .map(|pair| self.theta.powf(-2.0 * pair as f64 / self.head_size as f64) / slowdown(pair))
            .collect()
    }

    /// Long waves are slowed by the whole factor, short ones not at all, and those between by a blend.
    fn slowed_as(&self, it: &Llama3Scaling) -> Vec<f32> {
        let slowdown = |frequency: f64| {
            let turns = it.original_max_position_embeddings * frequency / TAU;
            let kept = ((turns - it.low_freq_factor) / (it.high_freq_factor - it.low_freq_factor)).clamp(0.0, 1.0);
            (kept + (1.0 - kept) / it.factor).recip() as f32
        };
        self.frequencies().into_iter().map(slowdown).collect()
    }
}
