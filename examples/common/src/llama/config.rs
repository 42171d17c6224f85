//! A Llama's sizes, under the names of `transformers`.

use std::f64::consts::TAU;

use anyhow::{Result, bail, ensure};
use burn::tensor::{DType, Device, Tensor, TensorData};
use burn_tile::ops::Pairing;
use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::variant::{ARCHITECTURES, Variant, slides};
use crate::hub::settings::Settings;
use crate::pretrained::{Architecture, Outline};

#[derive(Clone, Debug)]
pub struct LlamaConfig {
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
    pub variant: Variant,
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
    #[serde(default)]
    tie_word_embeddings: bool,
}

#[derive(Deserialize)]
struct Llama3Scaling {
    factor: f64,
    low_freq_factor: f64,
    high_freq_factor: f64,
    original_max_position_embeddings: f64,
}

impl Architecture for LlamaConfig {
    /// Later versions of `transformers` have other names for Granite's experts.
    const RENAMES: &[(&str, &str)] = &[
        (r"moe\.experts\.gate_up_proj$", "moe.input_linear.weight"),
        (r"moe\.experts\.down_proj$", "moe.output_linear.weight"),
        (r"moe\.router\.weight$", "moe.router.layer.weight"),
    ];

    fn supported() -> Vec<(&'static str, Value)> {
        vec![
            ("model_type", json!(ARCHITECTURES)),
            ("hidden_act", json!("silu")),
            ("mlp_bias", json!(false)),
            ("is_causal", json!(true)),
        ]
    }

    fn read(settings: &Settings) -> Result<Self> {
        let (it, rope): (Published, _) = (settings.fields()?, rotary_settings(settings)?);
        let architecture: String = settings.get("model_type")?.unwrap_or("llama".into());
        // Where an architecture has no such window, a text that fits in one is still attended to rightly.
        let windows =
            [settings.get("sliding_window")?.filter(|_| !slides(&architecture)), settings.get("attention_chunk_size")?];
        // The sizes are checked before the rotary scaling allocates by them.
        let config = Self {
            vocabulary: it.vocab_size,
            width: it.hidden_size,
            inner: it.intermediate_size,
            layers: it.num_hidden_layers,
            heads: it.num_attention_heads,
            key_heads: it.num_key_value_heads.unwrap_or(it.num_attention_heads),
            head_size: it
                .head_dim
                .or((architecture == "qwen3").then_some(128))
                .unwrap_or(it.hidden_size / it.num_attention_heads.max(1)),
            positions: windows.into_iter().flatten().fold(it.max_position_embeddings, usize::min),
            epsilon: it.rms_norm_eps,
            theta: rope.get("rope_theta")?.unwrap_or(10_000.0),
            slowdowns: None,
            pairing: Pairing::Halves,
            is_tied: it.tie_word_embeddings,
            variant: Variant::read(&architecture, settings, it.num_hidden_layers)?,
        }
        .checked()?;
        let slowdowns = match rope.get::<String>("rope_type")?.or(rope.get("type")?).as_deref() {
            None | Some("default") => None,
            Some("linear") => Some(vec![rope.require("factor")?; config.head_size / 2]),
            Some("llama3") => Some(config.slowed_as(&rope.fields()?)),
            Some(other) => bail!("its rotary scaling is {other}, and this example runs only linear and llama3"),
        };
        Ok(Self { slowdowns, ..config })
    }

    /// The names are plain words, since a GGUF file has other keys than a `config.json`.
    fn outline(&self) -> Outline {
        Outline {
            vocabulary: ("vocabulary", self.vocabulary),
            width: ("width", self.width),
            heads: ("count of heads", self.heads),
            epsilon: ("epsilon", self.epsilon),
            positions: self.positions,
            heads_share_width: false,
        }
    }

    fn check_details(&self) -> Result<()> {
        let Self { vocabulary, width, inner, layers, heads, key_heads, head_size, epsilon, theta, .. } = *self;
        let sizes = [vocabulary, width, inner, layers, heads, key_heads, head_size];
        ensure!(sizes.iter().all(|it| (1..1 << 24).contains(it)), "one of its sizes is 0, or past 2^24: {self:?}");
        ensure!(heads.is_multiple_of(key_heads), "its {heads} heads are no multiple of its {key_heads} key heads");
        ensure!(head_size.is_multiple_of(2), "its heads have {head_size} features, which make no pairs");
        ensure!(epsilon > 0.0 && theta > 0.0, "its epsilon {epsilon} or its rotary base {theta} is not positive");
        let mut slowdowns = self.slowdowns.iter().flatten();
        ensure!(slowdowns.all(|it| it.is_finite() && *it > 0.0), "a factor of its rotary scaling is not positive");
        self.variant.check()
    }
}

impl LlamaConfig {
    /// The residual stream is kept divided by the branches' multiplier, so that a branch is only added. A norm of it is the
    /// same but for its epsilon.
    pub fn stream_epsilon(&self) -> f64 {
        self.epsilon / self.variant.multipliers.residual.powi(2)
    }

    /// What an embedding is multiplied by to start that stream.
    pub fn embedding_scale(&self) -> f32 {
        (self.variant.multipliers.embedding / self.variant.multipliers.residual) as f32
    }

    pub fn attention_scale(&self) -> f64 {
        self.variant.multipliers.attention.unwrap_or((self.head_size as f64).sqrt().recip())
    }

    /// The cosines and the sines of these positions' angles, shaped `[positions, pairs]`.
    pub fn rotary_tables(
        &self,
        positions: impl Iterator<Item = usize> + Clone,
        dtype: DType,
        device: &Device,
    ) -> [Tensor<2>; 2] {
        let frequencies = self.frequencies();
        [f64::cos, f64::sin].map(|function| {
            let values =
                positions.clone().flat_map(|at| frequencies.iter().map(move |it| function(at as f64 * it) as f32));
            let values = Vec::from_iter(values);
            let shape = [values.len() / frequencies.len(), frequencies.len()];
            Tensor::from_data(TensorData::new(values, shape), (device, dtype))
        })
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

/// `transformers` 5 saves these in `rope_parameters`. Earlier versions have `rope_scaling`, which wins, and keep the
/// rest among the other settings.
fn rotary_settings(config: &Settings) -> Result<Settings> {
    let scaling = config.get::<Map<_, _>>("rope_scaling")?.filter(|it| !it.is_empty());
    let values = scaling.or(config.get("rope_parameters")?).unwrap_or_default();
    let mut rope = Settings { file: None, values };
    for (key, outer) in [
        ("rope_theta", "rope_theta"),
        ("partial_rotary_factor", "partial_rotary_factor"),
        ("original_max_position_embeddings", "max_position_embeddings"),
    ] {
        rope.values.entry(key).or_insert(config.get(outer)?.unwrap_or_default());
    }
    if let Some(original) = config.get("original_max_position_embeddings")? {
        rope.values.insert("original_max_position_embeddings".into(), original);
    }
    rope.allow_only([("partial_rotary_factor", json!(1))])?;
    // A map within would hold the settings of one type of layer.
    rope.allow_known(|key| !rope.values[key].is_object())?;
    Ok(rope)
}
