//! A model as `transformers` or llama.cpp saves it.

use std::collections::BTreeSet;
use std::path::Path;

use anyhow::{Context, Error, Result, bail, ensure};
use burn::prelude::*;
use burn::tensor::DType;
use burn_store::bridge;
use tokenizers::Tokenizer;

use super::config::LlamaConfig;
use super::generation::Generation;
use super::gguf::Gguf;
use super::matrix::Matrix;
use super::storage::Storage;
use super::template::Template;
use super::vocabulary;
use crate::hub::tokenizing::{Configuration, configure, read_tokenizer};
use crate::pretrained::{Pretrained, Weights};

const EMBEDDING: &str = "model.embed_tokens";

pub type PretrainedLlama = Pretrained<LlamaConfig, Usage, Matrices>;

/// How a text is put to the model, and how its answer is drawn.
pub struct Usage {
    pub generation: Generation,
    /// The tokens that a GGUF file puts before and after a text. Any other tokenizer adds its own.
    pub around: [Option<u32>; 2],
    /// Only a chat needs a template, so only a chat fails for want of one.
    template: Result<Template>,
}

/// Where the weights are read from, and what they are converted to.
pub struct Matrices {
    file: WeightFile,
    /// What the user chose for the weights. Without a choice, each stays as a GGUF file has it.
    chosen: Option<Storage>,
    /// The storage of each weight that is not quantized, which is also the type of the activations.
    floats: Storage,
}

enum WeightFile {
    Safetensors(Weights),
    Gguf(Box<Gguf>),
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

impl PretrainedLlama {
    /// `model` is a GGUF file, a folder, or else a name on the hub. `tokenizer` is a folder or a name on the hub.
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
            Some(texts) => {
                let mut tokenizer = read_tokenizer(texts, config.vocabulary)?;
                let template = configure_for_chat(&mut tokenizer, texts)?;
                (tokenizer, template, [None; 2])
            }
            None => {
                let tokenizer = vocabulary::tokenizer(&file.metadata, config.vocabulary).with_context(refusal)?;
                let template = vocabulary::template(&file.metadata, &tokenizer);
                (tokenizer, template, vocabulary::around(&file.metadata).with_context(refusal)?)
            }
        };
        let weights = Matrices::new(WeightFile::Gguf(file.into()), chosen, stored);
        Ok(Self { name: model.into(), config, tokenizer, usage: Usage { generation, around, template }, weights })
    }

    fn from_folder(model: &str, texts: &str, chosen: Option<Storage>) -> Result<Self> {
        let Pretrained { name, mut config, tokenizer, usage, weights } =
            Pretrained::<LlamaConfig, _>::open(model, texts, |_, saved, tokenizer| {
                let generation = Generation::find(model, saved)?;
                Ok(Usage { generation, around: [None; 2], template: configure_for_chat(tokenizer, texts)? })
            })?;
        let used: BTreeSet<String> = config.weight_names(weights.tensors.len()).collect();
        // Older checkpoints also hold the rotary frequencies, which follow from the config.
        let is_used = |name: &str| used.contains(name) || name.ends_with("rotary_emb.inv_freq");
        weights.ensure_all_used(is_used).with_context(|| weights.refusal())?;
        // `transformers` does not tie a head that has been saved with values of its own.
        config.is_tied &= !weights.tensors.contains_key("lm_head.weight");
        let weights = Matrices::new(WeightFile::Safetensors(weights), chosen, Storage::F32);
        Ok(Self { name, config, tokenizer, usage, weights })
    }

    pub fn activations(&self) -> DType {
        self.weights.floats.activations()
    }

    pub fn template(&self) -> Result<&Template> {
        match &self.usage.template {
            Ok(template) => Ok(template),
            Err(cause) => bail!("{cause:#}; --raw continues a text without a chat template"),
        }
    }

    /// A text that is no chat, with the special tokens that the model expects around it.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        let (encoding, [first, last]) =
            (self.tokenizer.encode_fast(text, true).map_err(Error::from_boxed)?, self.usage.around);
        let tokens: Vec<u32> = first.into_iter().chain(encoding.get_ids().iter().copied()).chain(last).collect();
        self.ensure_embedded(&tokens)?;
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
        let LlamaConfig { width, inner, heads, key_heads, head_size, .. } = self.config;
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
                (device, self.activations()),
            )
        })
    }

    fn norm(&self, name: &str, device: &Device) -> Result<Tensor<1>> {
        let values: Vec<f32> = self.stored(name, &[self.config.width], Some(Storage::F32))?.row(0).collect();
        Ok(Tensor::from_data(&values[..], (device, self.activations())))
    }

    fn weight(&self, name: &str, shape: [usize; 2]) -> Result<Matrix> {
        let matrix = self.stored(name, &shape, self.weights.chosen)?;
        if matrix.storage.is_quantized() { Ok(matrix) } else { matrix.converted(self.weights.floats) }
    }

    fn stored(&self, name: &str, shape: &[usize], storage: Option<Storage>) -> Result<Matrix> {
        let name = format!("{name}.weight");
        match &self.weights.file {
            WeightFile::Gguf(file) => {
                let matrix = file.matrix(&name, shape).and_then(|it| {
                    let storage = storage.unwrap_or(it.storage);
                    it.converted(storage)
                });
                matrix.with_context(|| format!("cannot use {}", self.name))
            }
            WeightFile::Safetensors(weights) => {
                read_matrix(weights, &name, shape, storage.unwrap_or(Storage::F32)).with_context(|| weights.refusal())
            }
        }
    }
}

impl Matrices {
    /// `stored` stands for the file's own storage, which counts unless the user has chosen one.
    fn new(file: WeightFile, chosen: Option<Storage>, stored: Storage) -> Self {
        let floats = if chosen.unwrap_or(stored) == Storage::F16 { Storage::F16 } else { Storage::F32 };
        Self { file, chosen, floats }
    }
}

fn read_matrix(weights: &Weights, name: &str, shape: &[usize], storage: Storage) -> Result<Matrix> {
    let tensor = weights.get_shaped(name, shape)?;
    ensure!(tensor.dtype.is_float(), "its {name} is in {}, and this example reads only floats", tensor.dtype.name());
    let (values, columns) = (bridge::to_data(tensor)?.convert::<f32>(), shape[shape.len() - 1]);
    Matrix::from_values([values.num_elements() / columns, columns], values.as_slice()?, storage)
}

/// The inner error says that the model has no usable template, which stops only a chat.
fn configure_for_chat(tokenizer: &mut Tokenizer, model: &str) -> Result<Result<Template>> {
    let Configuration { named_tokens, settings, .. } = configure(tokenizer, model)?;
    Ok(Template::find(model, &settings, named_tokens))
}
