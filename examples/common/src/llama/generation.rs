//! How a model asks for its answers to be drawn and ended, and the flags that overrule it.

use std::num::NonZeroUsize;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use super::vocabulary;
use crate::flags;
use crate::hub::settings::Settings;
use crate::sampling::Sampling;

const ANSWER_TOKENS: usize = 256;

#[derive(Default, clap::Args)]
pub struct Choices {
    /// The most tokens in an answer [default: the model's, or 256]
    #[arg(long)]
    pub tokens: Option<NonZeroUsize>,
    /// 0 takes the likeliest token, and more draws from a flatter distribution [default: the model's, or 0]
    #[arg(long, value_parser = flags::temperature, allow_hyphen_values = true)]
    pub temperature: Option<f32>,
    /// Draw among this many of the likeliest tokens, or with 0 among all [default: the model's, or 0]
    #[arg(long)]
    pub top_k: Option<usize>,
    /// Draw among the likeliest tokens that together have this probability [default: the model's, or 1]
    #[arg(long, value_parser = probability, allow_hyphen_values = true)]
    pub top_p: Option<f64>,
    /// Of the model's settings for generating, take only its end tokens
    #[arg(long)]
    pub ignore_generation_config: bool,
}

/// What the model's files say. All but the end tokens is read on demand, since logits do not depend on it.
pub struct Generation {
    pub end_tokens: Vec<u32>,
    settings: Settings,
    read: fn(&Settings) -> Result<Answering>,
}

/// What the model's files and the flags say together.
#[derive(Debug, Default)]
pub struct Answering {
    pub sampling: Sampling,
    pub end_tokens: Vec<u32>,
    answer_tokens: Option<NonZeroUsize>,
    /// The most tokens in a prompt and its answer, which counts only without `answer_tokens`.
    text_tokens: Option<usize>,
}

impl Generation {
    /// A model without a `generation_config.json` keeps the same settings in its `config`.
    pub fn find(model: &str, config: Settings) -> Result<Self> {
        let of_config = token_list(&config, "eos_token_id")?;
        let settings = Settings::read_if_any(model, "generation_config.json")?.unwrap_or(config);
        let end_tokens = token_list(&settings, "eos_token_id")?.or(of_config).unwrap_or_default();
        Ok(Self { end_tokens, settings, read: as_transformers })
    }

    pub fn from_gguf(metadata: &Settings) -> Result<Self> {
        let is_relevant = |key: &str| key.starts_with("general.sampling.") || key == "tokenizer.ggml.suppress_tokens";
        let values = metadata.values.iter().filter(|it| is_relevant(it.0)).map(|(key, it)| (key.clone(), it.clone()));
        let settings = Settings { file: None, values: values.collect() };
        Ok(Self { end_tokens: vocabulary::end_tokens(metadata)?, settings, read: as_llama_cpp })
    }

    pub fn answering(&self, choices: &Choices) -> Result<Answering> {
        let asked = match choices.ignore_generation_config {
            true => Answering::default(),
            false => (self.read)(&self.settings).context("the model runs only with --ignore-generation-config")?,
        };
        let sampling = Sampling {
            temperature: choices.temperature.unwrap_or(asked.sampling.temperature),
            top_k: choices.top_k.unwrap_or(asked.sampling.top_k),
            top_p: choices.top_p.unwrap_or(asked.sampling.top_p),
            ..asked.sampling
        };
        let (end_tokens, answer_tokens) = (self.end_tokens.clone(), choices.tokens.or(asked.answer_tokens));
        Ok(Answering { sampling, end_tokens, answer_tokens, text_tokens: asked.text_tokens })
    }
}

impl Answering {
    /// For an answer to a prompt of so many tokens. It is 1 at least.
    pub fn most_tokens_after(&self, prompt: usize) -> Result<usize> {
        if let Some(tokens) = self.answer_tokens {
            return Ok(tokens.get());
        }
        let most = self.text_tokens.unwrap_or(usize::MAX);
        ensure!(prompt < most, "{prompt} tokens fill the model's max_length of {most}; --tokens overrules it");
        Ok(ANSWER_TOKENS.min(most - prompt))
    }
}

fn as_transformers(settings: &Settings) -> Result<Answering> {
    let at_1 = ["num_beams", "num_beam_groups", "num_return_sequences", "typical_p", "guidance_scale"];
    let at_0 =
        ["min_length", "min_new_tokens", "no_repeat_ngram_size", "epsilon_cutoff", "eta_cutoff", "penalty_alpha"];
    let unset = [
        "bad_words_ids",
        "begin_suppress_tokens",
        "constraints",
        "dola_layers",
        "exponential_decay_length_penalty",
        "force_words_ids",
        "forced_bos_token_id",
        "forced_eos_token_id",
        "max_time",
        "sequence_bias",
        "stop_strings",
        "top_h",
        "watermarking_config",
    ];
    settings.allow_only(at_1.map(|key| (key, json!(1))))?;
    settings.allow_only(at_0.map(|key| (key, json!(0))))?;
    settings.allow_only(unset.map(|key| (key, Value::Null)))?;
    settings.allow_only([
        ("encoder_repetition_penalty", json!(1)),
        ("encoder_no_repeat_ngram_size", json!(0)),
        ("token_healing", json!(false)),
    ])?;
    let draws = settings.get("do_sample")?.unwrap_or(false);
    let temperature = settings.get_valid("temperature", |it: &f32| it.is_finite() && *it >= 0.0)?;
    let sampling = Sampling {
        suppressed: token_list(settings, "suppress_tokens")?.unwrap_or_default(),
        repetition_penalty: settings.get_valid("repetition_penalty", is_penalty)?.unwrap_or(1.0),
        penalty_window: usize::MAX,
        temperature: if draws { temperature.unwrap_or(1.0) } else { 0.0 },
        top_k: count(settings.get("top_k")?.unwrap_or(if draws { 50 } else { 0 })).unwrap_or(0),
        top_p: settings.get_valid("top_p", is_share)?.unwrap_or(1.0),
        min_p: settings.get_valid("min_p", is_share)?.unwrap_or(0.0),
    };
    // Older versions saved their own default of 20 with every model.
    let text_tokens = settings.get("max_length")?.filter(|it| *it != 20);
    Ok(Answering { sampling, end_tokens: Vec::new(), answer_tokens: settings.get("max_new_tokens")?, text_tokens })
}

fn as_llama_cpp(metadata: &Settings) -> Result<Answering> {
    let key = |name: &str| format!("general.sampling.{name}");
    let unbuilt = [("sequence", Value::Null), ("xtc_probability", json!(0)), ("mirostat", json!(0))];
    metadata.allow_only(unbuilt.map(|(name, only)| (key(name), only)))?;
    let sampling = Sampling {
        suppressed: token_list(metadata, "tokenizer.ggml.suppress_tokens")?.unwrap_or_default(),
        repetition_penalty: metadata.get_valid(&key("penalty_repeat"), is_penalty)?.unwrap_or(1.0),
        penalty_window: count(metadata.get(&key("penalty_last_n"))?.unwrap_or(64)).unwrap_or(usize::MAX),
        temperature: metadata.get(&key("temp"))?.unwrap_or(0f32).max(0.0),
        top_k: metadata.get(&key("top_k"))?.and_then(count).unwrap_or(0),
        top_p: metadata.get_valid(&key("top_p"), is_share)?.unwrap_or(1.0),
        min_p: metadata.get_valid(&key("min_p"), is_share)?.unwrap_or(0.0),
    };
    Ok(Answering { sampling, ..Default::default() })
}

/// A file gives one token or a list of them.
fn token_list(settings: &Settings, key: &str) -> Result<Option<Vec<u32>>> {
    match settings.values.get(key) {
        Some(Value::Array(_)) => settings.get(key),
        _ => Ok(settings.get(key)?.map(|token| vec![token])),
    }
}

/// A negative count stands for no limit.
fn count(stated: i64) -> Option<usize> {
    stated.try_into().ok()
}

fn is_penalty(value: &f32) -> bool {
    value.is_finite() && *value > 0.0
}

fn is_share(value: &f64) -> bool {
    (0.0..=1.0).contains(value)
}

fn probability(text: &str) -> Result<f64> {
    let probability: f64 = text.parse()?;
    ensure!(probability > 0.0 && probability <= 1.0, "it is not above 0 and at most 1");
    Ok(probability)
}
