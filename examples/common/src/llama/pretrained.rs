//! A model as `transformers` or llama.cpp saves it.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use anyhow::{Context, Error, Result, bail, ensure};
use burn::prelude::*;
use burn_store::bridge;
use burn_store::burn_pack::Tensor as Stored;
use tokenizers::Tokenizer;

use super::config::Config;
use super::generation::Generation;
use super::gguf::Gguf;
use super::matrix::Matrix;
use super::storage::Storage;
use super::template::Template;
use super::vocabulary;
use crate::hub;
use crate::hub::settings::model_config;
use crate::hub::tokenizing::{Configured, ensure_embedded};

const EMBEDDING: &str = "model.embed_tokens";

enum Source {
    Safetensors(BTreeMap<String, Stored>),
    Gguf(Box<Gguf>),
}

pub struct Pretrained {
    pub config: Config,
    pub generation: Generation,
    pub tokenizer: Tokenizer,
    /// The tokens that a GGUF file puts before and after a text. Any other tokenizer adds its own.
    pub around: [Option<u32>; 2],
    /// Only a chat needs a template, so only a chat fails for want of one.
    template: Result<Template>,
    path: PathBuf,
    source: Source,
    /// That of the weights. Without one, each stays as a GGUF file has it.
    chosen: Option<Storage>,
    pub activations: Storage,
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
    pub fn find(model: &str, tokenizer: Option<&str>, storage: Option<Storage>) -> Result<Self> {
        if Path::new(model).is_file() || model.to_lowercase().ends_with(".gguf") {
            Self::from_gguf(model, tokenizer, storage)
        } else {
            Self::from_folder(model, tokenizer.unwrap_or(model), storage)
        }
    }

    fn from_gguf(model: &str, texts: Option<&str>, chosen: Option<Storage>) -> Result<Self> {
        let refusal = || format!("cannot use {model}");
        let file = Gguf::open(model.as_ref()).with_context(refusal)?;
        let read = || anyhow::Ok((file.config()?, Generation::from_gguf(&file.metadata)?, file.storage()?));
        let (config, generation, stored) = read().with_context(refusal)?;
        let (tokenizer, template, around) = match texts {
            Some(texts) => tokenizer_and_template(texts, &config).map(|it| (it.0, it.1, [None; 2]))?,
            None => {
                let tokenizer = vocabulary::tokenizer(&file.metadata, config.vocabulary).with_context(refusal)?;
                let template = vocabulary::template(&file.metadata, &tokenizer);
                (tokenizer, template, vocabulary::around(&file.metadata).with_context(refusal)?)
            }
        };
        let (path, source, activations) = (model.into(), Source::Gguf(file.into()), beside(chosen.unwrap_or(stored)));
        Ok(Self { config, generation, tokenizer, around, template, path, source, chosen, activations })
    }

    fn from_folder(model: &str, texts: &str, chosen: Option<Storage>) -> Result<Self> {
        let saved = model_config(model)?;
        let config = Config::from_json(saved.values.clone().into()).map_err(|it| saved.refusal(format!("{it:#}")))?;
        let generation = Generation::find(model, saved)?;
        let (tokenizer, template) = tokenizer_and_template(texts, &config)?;
        let (path, tensors) = hub::tensors(model, &[])?;
        ensure_all_used(&tensors, &config).with_context(|| format!("cannot use {}", path.display()))?;
        // `transformers` does not tie a head that has been saved with values of its own.
        let config = Config { is_tied: config.is_tied && !tensors.contains_key("lm_head.weight"), ..config };
        let (source, activations) = (Source::Safetensors(tensors), beside(chosen.unwrap_or(Storage::F32)));
        Ok(Self { config, generation, tokenizer, around: [None; 2], template, path, source, chosen, activations })
    }

    pub fn template(&self) -> Result<&Template> {
        match &self.template {
            Ok(template) => Ok(template),
            Err(cause) => bail!("{cause:#}; --raw continues a text without a chat template"),
        }
    }

    /// A text that is no chat, with the special tokens that the model expects around it.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        let (encoding, [first, last]) =
            (self.tokenizer.encode_fast(text, true).map_err(Error::from_boxed)?, self.around);
        let tokens: Vec<u32> = first.into_iter().chain(encoding.get_ids().iter().copied()).chain(last).collect();
        ensure_embedded(&self.tokenizer, &tokens, self.config.vocabulary)?;
        Ok(tokens)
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
        let values: Vec<f32> = self.stored(name, &[self.config.width], Some(Storage::F32))?.row(0).collect();
        Ok(Tensor::from_data(&values[..], (device, self.activations.activations())))
    }

    fn weight(&self, name: &str, shape: [usize; 2]) -> Result<Matrix> {
        let matrix = self.stored(name, &shape, self.chosen)?;
        if matrix.storage.is_quantized() { Ok(matrix) } else { matrix.converted(self.activations) }
    }

    fn stored(&self, name: &str, shape: &[usize], storage: Option<Storage>) -> Result<Matrix> {
        let name = format!("{name}.weight");
        let read = || match &self.source {
            Source::Gguf(file) => file.matrix(&name, shape).and_then(|it| {
                let storage = storage.unwrap_or(it.storage);
                it.converted(storage)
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
                    storage.unwrap_or(Storage::F32),
                )
            }
        };
        read().with_context(|| format!("cannot use {}", self.path.display()))
    }
}

/// The activations' storage beside weights of this one.
fn beside(weights: Storage) -> Storage {
    if weights == Storage::F16 { Storage::F16 } else { Storage::F32 }
}

fn tokenizer_and_template(model: &str, config: &Config) -> Result<(Tokenizer, Result<Template>)> {
    let Configured { tokenizer, named_tokens, settings, .. } = Configured::find(model, config.vocabulary)?;
    Ok((tokenizer, Template::find(model, &settings, named_tokens)))
}

/// Older checkpoints also hold the rotary frequencies, which follow from the config.
fn ensure_all_used(tensors: &BTreeMap<String, Stored>, config: &Config) -> Result<()> {
    let used: BTreeSet<String> = config.weight_names(tensors.len()).collect();
    match tensors.keys().find(|it| !used.contains(*it) && !it.ends_with("rotary_emb.inv_freq")) {
        Some(name) => bail!("its {name} has no place in the config's model"),
        None => Ok(()),
    }
}
