//! A model's files, from the Hugging Face hub or a folder.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use burn::prelude::*;
use burn::tensor::DType;
use burn_store::{FloatCastAdapter, ModuleSnapshot, ModuleStore, SafetensorsStore, bridge};
use hf_hub::HFClientSync;
use serde_json::{Value, json};
use tokenizers::Tokenizer;

use super::model::{Gpt2, Gpt2Config};

pub struct Pretrained {
    pub config: Gpt2Config,
    tokenizer: Tokenizer,
    weights: PathBuf,
}

impl Pretrained {
    /// `model` is a folder, or else a name on the hub.
    pub fn find(model: &str) -> Result<Self> {
        let config = fetch(model, "config.json")?;
        let config = read_config(&config).with_context(|| format!("cannot use {}", config.display()))?;
        let path = fetch(model, "tokenizer.json")?;
        let mut tokenizer =
            Tokenizer::from_file(&path).map_err(|cause| anyhow!("cannot use {}: {cause}", path.display()))?;
        // Fine-tuned models often keep the settings that cut their examples to one length.
        tokenizer.with_padding(None).with_truncation(None).map_err(anyhow::Error::from_boxed)?;
        let (known, embedded) = (tokenizer.get_vocab_size(true), config.vocab_size);
        ensure!(known <= embedded, "{} has {known} tokens, and the model only {embedded}", path.display());
        Ok(Self { config, tokenizer, weights: fetch(model, "model.safetensors")? })
    }

    pub fn load(&self, device: &Device) -> Result<Gpt2> {
        load_weights(&self.config, &self.weights, device)
            .with_context(|| format!("cannot use {}", self.weights.display()))
    }

    /// A checksum of what gives weights their meaning and does not show in their shapes. Checkpoints store it.
    pub fn fingerprint(&self) -> u32 {
        let tokens = (0..self.config.vocab_size as u32).map(|id| self.tokenizer.id_to_token(id).unwrap_or_default());
        let lines: Vec<String> = [self.config.n_head.to_string()].into_iter().chain(tokens).collect();
        crc32fast::hash(lines.join("\n").as_bytes())
    }

    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        Ok(self.tokenizer.encode(text, false).map_err(anyhow::Error::from_boxed)?.get_ids().to_vec())
    }

    /// Gives each token's text, once it ends a character.
    pub fn speaker(&self) -> impl FnMut(u32) -> Result<String> {
        let mut stream = self.tokenizer.decode_stream(true);
        move |token| Ok(stream.step(token).map_err(anyhow::Error::from_boxed)?.unwrap_or_default())
    }
}

fn fetch(model: &str, file: &str) -> Result<PathBuf> {
    let folder = Path::new(model);
    if folder.exists() || folder.is_absolute() || model.starts_with('.') {
        ensure!(folder.is_dir(), "{model} is not a folder");
        ensure!(folder.join(file).is_file(), "{model} has no {file}");
        return Ok(folder.join(file));
    }
    let (owner, name) = hf_hub::split_id(model);
    let download = HFClientSync::new()?.model(owner, name).download_file().filename(file).send();
    download.map_err(|cause| anyhow!("{model} is not a folder, and the hub did not give its {file}: {cause}"))
}

fn read_config(path: &Path) -> Result<Gpt2Config> {
    let config: Value = serde_json::from_slice(&fs::read(path)?)?;
    // Each of these would load, and give other numbers than the model was trained for.
    let assumed = [
        ("model_type", json!("gpt2")),
        ("activation_function", json!("gelu_new")),
        ("scale_attn_weights", json!(true)),
        ("scale_attn_by_inverse_layer_idx", json!(false)),
        ("tie_word_embeddings", json!(true)),
    ];
    for (key, value) in assumed {
        let found = config.get(key).unwrap_or(&value);
        ensure!(*found == value, "its {key} is {found}, and this example runs only {value}");
    }
    let config: Gpt2Config = serde_json::from_value(config)?;
    let Gpt2Config { vocab_size, n_embd, n_head, .. } = config;
    ensure!(vocab_size > 0 && n_embd > 0, "its vocab_size or n_embd is 0");
    ensure!(n_embd.is_multiple_of(n_head), "its n_embd {n_embd} is not a multiple of its n_head {n_head}");
    Ok(config)
}

pub fn load_weights(config: &Gpt2Config, path: &Path, device: &Device) -> Result<Gpt2> {
    let mut store = SafetensorsStore::from_file(path)
        .with_key_remapping(r"^transformer\.", "")
        .with_key_remapping(r"(ln_\w+)\.weight$", "$1.gamma")
        .with_key_remapping(r"(ln_\w+)\.bias$", "$1.beta");
    let mut tensors = store.get_all_tensors()?.clone();

    // The whole embedding stays on the host.
    let whole = bridge::into_data(tensors.remove("wte.weight").context("it has no wte.weight")?)?.convert::<f32>();
    let expected = Shape::new([config.vocab_size, config.n_embd]);
    ensure!(*whole.shape() == expected, "its wte.weight is {}, and the config says {expected}", whole.shape());
    let shards = whole.as_slice::<f32>()?.chunks(config.shard_rows() * config.n_embd).enumerate().map(|(nth, rows)| {
        let shard = TensorData::new(rows.to_vec(), [rows.len() / config.n_embd, config.n_embd]);
        bridge::from_data(shard, format!("wte.{nth}.weight"), None)
    });

    let (mut model, adapter) = (config.init(device), Box::new(FloatCastAdapter::to(DType::F32)));
    let outcome = model.apply(tensors.into_values().chain(shards).collect(), None, Some(adapter), false);
    let missing = outcome.missing.iter().map(|(name, _)| format!("it has no {name}"));
    match outcome.errors.iter().map(ToString::to_string).chain(missing).next() {
        Some(fault) => Err(anyhow!(fault)),
        None => Ok(model),
    }
}
