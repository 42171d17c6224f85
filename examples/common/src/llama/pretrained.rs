//! A model as `transformers` or llama.cpp saves it.

use std::path::Path;

use anyhow::{Context, Error, Result, bail};
use tokenizers::Tokenizer;

use super::config::LlamaConfig;
use super::generation::Generation;
use super::gguf::Gguf;
use super::storage::Storage;
use super::template::Template;
use super::vocabulary;
use super::weights::{Matrices, WeightFile};
use crate::hub::tokenizing::{Configuration, configure, read_tokenizer};
use crate::pretrained::Pretrained;

pub type PretrainedLlama = Pretrained<LlamaConfig, Usage, Matrices>;

/// How a text is put to the model, and how its answer is drawn.
pub struct Usage {
    pub generation: Generation,
    /// The tokens that a GGUF file puts before and after a text. Any other tokenizer adds its own.
    pub around: [Option<u32>; 2],
    /// Only a chat needs a template, so only a chat fails for want of one.
    template: Result<Template>,
}

pub fn is_gguf(model: &str) -> bool {
    Path::new(model).is_file() || model.to_lowercase().ends_with(".gguf")
}

impl PretrainedLlama {
    /// `model` is a GGUF file, a folder, or else a name on the hub. `tokenizer` is a folder or a name on the hub.
    pub fn find(model: &str, tokenizer: Option<&str>, storage: Option<Storage>) -> Result<Self> {
        if is_gguf(model) {
            Self::from_gguf(model, tokenizer, storage)
        } else {
            Self::from_folder(model, tokenizer.unwrap_or(model), storage)
        }
    }

    fn from_gguf(model: &str, texts: Option<&str>, chosen: Option<Storage>) -> Result<Self> {
        let refusal = || format!("cannot use {model}");
        let file = Gguf::open(model.as_ref()).with_context(refusal)?;
        let read = || anyhow::Ok((file.config()?, Generation::from_gguf(&file.metadata)?));
        let (config, generation) = read().with_context(refusal)?;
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
        let weights = Matrices::new(WeightFile::Gguf(file.into(), model.into()), &config, chosen)?;
        Ok(Self { name: model.into(), config, tokenizer, usage: Usage { generation, around, template }, weights })
    }

    fn from_folder(model: &str, texts: &str, chosen: Option<Storage>) -> Result<Self> {
        let Pretrained { name, config, tokenizer, usage, weights } =
            Pretrained::<LlamaConfig, _>::open(model, texts, |_, saved, tokenizer| {
                let generation = Generation::find(model, saved)?;
                Ok(Usage { generation, around: [None; 2], template: configure_for_chat(tokenizer, texts)? })
            })?;
        let weights = Matrices::new(WeightFile::Safetensors(weights), &config, chosen)?;
        Ok(Self { name, config, tokenizer, usage, weights })
    }

    pub fn weights(&self) -> &Matrices {
        &self.weights
    }

    /// Keeps the activations, and each weight that is not quantized, in this type.
    pub fn with_floats(mut self, floats: Storage) -> Self {
        self.weights.floats = floats;
        self
    }

    /// Has a matrix of more bytes cut, as on a device with no larger buffer.
    pub fn with_largest_buffer(mut self, bytes: usize) -> Self {
        self.weights.largest_buffer = bytes;
        self
    }

    pub fn template(&self) -> Result<&Template> {
        match &self.usage.template {
            Ok(template) => Ok(template),
            Err(cause) => bail!("{cause:#}; --tokenizer takes that of another model, and `llama.sh --raw` needs none"),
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
}

/// The inner error says that the model has no usable template, which stops only a chat.
fn configure_for_chat(tokenizer: &mut Tokenizer, model: &str) -> Result<Result<Template>> {
    let Configuration { named_tokens, settings, .. } = configure(tokenizer, model)?;
    Ok(Template::find(model, &settings, named_tokens))
}
