//! How Mistral, Qwen and Granite differ from Llama.

use anyhow::{Result, bail, ensure};

use crate::hub::settings::Settings;

/// As both `transformers` and llama.cpp name them, but that a GGUF file calls Mistral `llama`.
pub const ARCHITECTURES: [&str; 6] = ["llama", "mistral", "qwen2", "qwen3", "granite", "granitemoe"];
/// What `transformers` takes where a config has no such key.
const DEFAULT_WINDOW: usize = 4096;
const DEFAULT_FULL_LAYERS: usize = 28;

#[derive(Clone, Debug, Default)]
pub struct Variant {
    /// Whether the queries, the keys and the values have biases.
    pub has_biases: bool,
    /// Whether the layer after an attention has one.
    pub has_output_bias: bool,
    /// Whether each head's queries and keys pass through a norm.
    pub norms_heads: bool,
    /// For each of the first layers, how many keys a query sees. The last entry serves all further layers.
    pub windows: Vec<Option<usize>>,
    pub mixture: Option<Mixture>,
    pub multipliers: Multipliers,
}

#[derive(Clone, Copy, Debug)]
pub struct Mixture {
    pub experts: usize,
    /// For each token.
    pub chosen: usize,
}

#[derive(Clone, Copy, Debug)]
pub struct Multipliers {
    pub embedding: f64,
    /// Of the scores, in place of one over the root of a head's size.
    pub attention: Option<f64>,
    /// Of each branch that joins the residual stream.
    pub residual: f64,
    pub logits: f64,
}

impl Default for Multipliers {
    fn default() -> Self {
        Self { embedding: 1.0, attention: None, residual: 1.0, logits: 1.0 }
    }
}

impl Variant {
    /// From a `config.json`.
    pub fn read(architecture: &str, settings: &Settings, layers: usize) -> Result<Self> {
        let has_output_bias = architecture != "qwen2" && settings.get("attention_bias")?.unwrap_or(false);
        let number = |key: &str| anyhow::Ok(settings.get::<f64>(key)?.unwrap_or(1.0));
        let multipliers = || {
            anyhow::Ok(Multipliers {
                embedding: number("embedding_multiplier")?,
                attention: Some(number("attention_multiplier")?),
                residual: number("residual_multiplier")?,
                logits: number("logits_scaling")?.recip(),
            })
        };
        let mixture = || {
            anyhow::Ok(Mixture {
                experts: settings.require("num_local_experts")?,
                chosen: settings.require("num_experts_per_tok")?,
            })
        };
        Ok(Self {
            has_biases: has_output_bias || architecture == "qwen2",
            has_output_bias,
            norms_heads: architecture == "qwen3",
            windows: if slides(architecture) { windows(architecture, settings, layers)? } else { Vec::new() },
            mixture: (architecture == "granitemoe").then(mixture).transpose()?,
            multipliers: architecture.starts_with("granite").then(multipliers).transpose()?.unwrap_or_default(),
        })
    }

    pub fn window(&self, layer: usize) -> Option<usize> {
        *self.windows.get(layer).or(self.windows.last())?
    }

    pub fn check(&self) -> Result<()> {
        let Multipliers { embedding, attention, residual, logits } = self.multipliers;
        let are_positive = [embedding, residual, logits].iter().chain(&attention).all(|it| it.is_finite() && *it > 0.0);
        ensure!(are_positive, "one of its multipliers is not a positive number: {:?}", self.multipliers);
        ensure!(!self.windows.contains(&Some(0)), "its sliding_window is 0");
        if let Some(Mixture { experts, chosen }) = self.mixture {
            ensure!(
                (1..=experts).contains(&chosen) && experts < 1 << 16,
                "a token goes to {chosen} of its {experts} experts"
            );
        }
        Ok(())
    }
}

/// Whether `transformers` gives this architecture a sliding window.
pub fn slides(architecture: &str) -> bool {
    matches!(architecture, "mistral" | "qwen2" | "qwen3")
}

fn windows(architecture: &str, settings: &Settings, layers: usize) -> Result<Vec<Option<usize>>> {
    let is_mistral = architecture == "mistral";
    let is_used = is_mistral || settings.get("use_sliding_window")?.unwrap_or(false);
    let is_stated = settings.values.contains_key("sliding_window");
    let window = if is_stated { settings.get("sliding_window")? } else { Some(DEFAULT_WINDOW) }.filter(|_| is_used);
    let Some(types) = settings.get::<Vec<String>>("layer_types")? else {
        let full = if is_mistral { 0 } else { settings.get("max_window_layers")?.unwrap_or(DEFAULT_FULL_LAYERS) };
        // The count of layers has not been checked yet.
        return Ok(std::iter::repeat_n(None, full.min(layers).min(1 << 24)).chain([window]).collect());
    };
    ensure!(types.len() == layers, "it has {layers} layers and {} layer_types", types.len());
    let of_type = |name: &String| match name.as_str() {
        "full_attention" => Ok(None),
        "sliding_attention" if window.is_some() => Ok(window),
        "sliding_attention" => bail!("its layer_types have sliding_attention, and it uses no sliding_window"),
        other => bail!("its layer_types have {other}, which this example does not run"),
    };
    types.iter().map(of_type).collect()
}
