//! A model as `transformers` or llama.cpp saves it.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Error, Result, ensure};
use burn::prelude::*;
use burn_store::bridge;
use burn_store::burn_pack::Tensor as Stored;
use tokenizers::Tokenizer;

use super::chat::Template;
use super::config::Config;
use super::gguf::Gguf;
use super::matrix::{Matrix, Precision};
use super::vocabulary;
use crate::hub::{self, fetch, read_json};

const EMBEDDING: &str = "model.embed_tokens";

enum Source {
    Safetensors(BTreeMap<String, Stored>),
    Gguf(Box<Gguf>),
}

pub struct Pretrained {
    pub config: Config,
    pub tokenizer: Tokenizer,
    /// Where the tokenizer came from, unless from the GGUF file.
    texts: Option<String>,
    path: PathBuf,
    source: Source,
    /// That of the weights. Without one, each stays as a GGUF file has it.
    chosen: Option<Precision>,
    pub activations: Precision,
}

/// One layer's weights.
pub struct Block {
    /// Before the attention, and before the MLP.
    pub norms: [Tensor<1>; 2],
    /// Of the queries, the keys and the values.
    pub projections: [Matrix; 3],
    pub output: Matrix,
    pub gate: Matrix,
    pub up: Matrix,
    pub down: Matrix,
}

impl Pretrained {
    /// `model` is a GGUF file, a folder, or else a name on the hub. So is `tokenizer`, but for the first.
    pub fn find(model: &str, tokenizer: Option<&str>, precision: Option<Precision>) -> Result<Self> {
        let is_gguf = Path::new(model).is_file() || model.to_lowercase().ends_with(".gguf");
        let (config, path, source, stored) = if is_gguf {
            let open = || Gguf::open(model.as_ref()).and_then(|it| Ok((it.config()?, it.precision()?, it)));
            let (config, stored, file) = open().with_context(|| format!("cannot use {model}"))?;
            (config, model.into(), Source::Gguf(file.into()), stored)
        } else {
            let path = fetch(model, "config.json")?;
            let config =
                Config::from_json(read_json(&path)?).with_context(|| format!("cannot use {}", path.display()))?;
            let (path, tensors) = hub::tensors(model, &[])?;
            (config, path, Source::Safetensors(tensors), Precision::F32)
        };
        let texts = tokenizer.or((!is_gguf).then_some(model));
        let tokenizer = match (texts, &source) {
            (None, Source::Gguf(file)) => {
                vocabulary::tokenizer(&file.metadata).with_context(|| format!("cannot use {model}"))?
            }
            _ => hub::tokenizer(texts.unwrap_or(model))?,
        };
        let (known, embedded) = (tokenizer.get_vocab_size(true), config.vocabulary);
        ensure!(known <= embedded, "the tokenizer has {known} tokens, and the model only {embedded}");
        let activations = if precision.unwrap_or(stored) == Precision::F16 { Precision::F16 } else { Precision::F32 };
        Ok(Self { config, tokenizer, texts: texts.map(Into::into), path, source, chosen: precision, activations })
    }

    pub fn template(&self) -> Result<Template> {
        let found = match (&self.texts, &self.source) {
            (None, Source::Gguf(file)) => vocabulary::template(&file.metadata).context("the file holds none"),
            (model, _) => Template::find(model.as_deref().unwrap_or_default()),
        };
        found.context("the model has no chat template; --raw continues a text without one")
    }

    /// A chat's text holds its special tokens itself, and any other is given those that the model expects.
    pub fn encode(&self, text: &str, is_chat: bool) -> Result<Vec<u32>> {
        let first = match (&self.texts, &self.source) {
            (None, Source::Gguf(file)) if !is_chat => vocabulary::first_token(&file.metadata),
            _ => None,
        };
        let encoding = self.tokenizer.encode_fast(text, !is_chat).map_err(Error::from_boxed)?;
        Ok(first.into_iter().chain(encoding.get_ids().iter().copied()).collect())
    }

    pub fn embedding(&self) -> Result<Matrix> {
        self.weight(EMBEDDING, [self.config.vocabulary, self.config.width])
    }

    /// The last norm's weight, and the head's.
    pub fn head(&self, device: &Device) -> Result<(Tensor<1>, Tensor<2>)> {
        let name = if self.config.is_tied { EMBEDDING } else { "lm_head" };
        Ok((
            self.norm("model.norm", device)?,
            self.weight(name, [self.config.vocabulary, self.config.width])?.upload(device),
        ))
    }

    pub fn block(&self, layer: usize, device: &Device) -> Result<Block> {
        let Config { width, inner, heads, key_heads, head_size, .. } = self.config;
        let weight = |name: &str, shape| self.weight(&format!("model.layers.{layer}.{name}_proj"), shape);
        let norm = |name: &str| self.norm(&format!("model.layers.{layer}.{name}_layernorm"), device);
        let projection = |name: &str, heads: usize| weight(&format!("self_attn.{name}"), [heads * head_size, width]);
        Ok(Block {
            norms: [norm("input")?, norm("post_attention")?],
            projections: [projection("q", heads)?, projection("k", key_heads)?, projection("v", key_heads)?],
            output: weight("self_attn.o", [width, heads * head_size])?,
            gate: weight("mlp.gate", [inner, width])?,
            up: weight("mlp.up", [inner, width])?,
            down: weight("mlp.down", [width, inner])?,
        })
    }

    /// The cosines and the sines of each position's angles, shaped `[positions, pairs]`.
    pub fn rotary_tables(&self, positions: usize, device: &Device) -> [Tensor<2>; 2] {
        let frequencies = self.config.frequencies();
        [f64::cos, f64::sin].map(|function| {
            let values =
                (0..positions).flat_map(|at| frequencies.iter().map(move |it| function(at as f64 * it) as f32));
            Tensor::from_data(
                TensorData::new(values.collect(), [positions, frequencies.len()]),
                (device, self.activations.activations()),
            )
        })
    }

    fn norm(&self, name: &str, device: &Device) -> Result<Tensor<1>> {
        let values: Vec<f32> = self.stored(name, &[self.config.width], Some(Precision::F32))?.row(0).collect();
        Ok(Tensor::from_data(&values[..], (device, self.activations.activations())))
    }

    fn weight(&self, name: &str, shape: [usize; 2]) -> Result<Matrix> {
        let matrix = self.stored(name, &shape, self.chosen)?;
        if matrix.precision.is_quantized() { Ok(matrix) } else { matrix.converted(self.activations) }
    }

    fn stored(&self, name: &str, shape: &[usize], precision: Option<Precision>) -> Result<Matrix> {
        let name = format!("{name}.weight");
        let read = || match &self.source {
            Source::Gguf(file) => file.matrix(&name, shape).and_then(|it| {
                let precision = precision.unwrap_or(it.precision);
                it.converted(precision)
            }),
            Source::Safetensors(tensors) => {
                let tensor = tensors.get(&name).with_context(|| format!("it has no {name}"))?;
                ensure!(tensor.shape[..] == *shape, "its {name} is {}, and the config says {shape:?}", tensor.shape);
                ensure!(
                    tensor.dtype.is_float(),
                    "its {name} is in {}, and this example reads only floats",
                    tensor.dtype.name()
                );
                let (values, columns) = (bridge::to_data(tensor)?.convert::<f32>(), shape[shape.len() - 1]);
                Matrix::from_values(
                    [values.num_elements() / columns, columns],
                    values.as_slice()?,
                    precision.unwrap_or(Precision::F32),
                )
            }
        };
        read().with_context(|| format!("cannot use {}", self.path.display()))
    }
}
