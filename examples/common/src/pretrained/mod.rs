//! Loads a model as `transformers` saves it: its config, its tokenizer and its weights.

mod architecture;
mod weights;

use anyhow::{Error, Result, ensure};
pub use architecture::{Architecture, Outline};
use tokenizers::Tokenizer;
pub use weights::{Weights, fill};

use crate::hub::settings::Settings;
use crate::hub::tokenizing::read_tokenizer;

/// A model whose files have been found and checked. No weight has been read yet.
///
/// Each family names its own types for the parameters, and adds the methods that build its modules.
pub struct Pretrained<C, U = (), W = Weights> {
    /// The folder, the file or the name on the hub, as the user gave it.
    pub name: String,
    pub config: C,
    pub tokenizer: Tokenizer,
    /// What the family's further files say about how the model is used.
    pub usage: U,
    pub(crate) weights: W,
}

impl<C: Architecture, U> Pretrained<C, U> {
    /// `model` is a folder, or else a name on the hub. So is `texts`, which has the tokenizer and is mostly the same.
    ///
    /// `read_usage` reads the family's further files, and may adjust the tokenizer to them. It is given all of
    /// `config.json` too. It runs before the weights are fetched, so that a refusal never waits for that download.
    pub(crate) fn open(
        model: &str,
        texts: &str,
        read_usage: impl FnOnce(&C, Settings, &mut Tokenizer) -> Result<U>,
    ) -> Result<Self> {
        let saved = architecture::read_config(model)?;
        let config = C::parse(saved.values.clone().into()).map_err(|cause| saved.refusal(format!("{cause:#}")))?;
        let mut tokenizer = read_tokenizer(texts, config.outline().vocabulary.1)?;
        let usage = read_usage(&config, saved, &mut tokenizer)?;
        Ok(Self { name: model.into(), config, tokenizer, usage, weights: Weights::find(model, C::RENAMES)? })
    }
}

impl<C: Architecture, U, W> Pretrained<C, U, W> {
    /// The files may add a token that the model was never resized for, which matters only once a text has it.
    pub(crate) fn ensure_embedded(&self, tokens: &[u32]) -> Result<()> {
        let (_, vocabulary) = self.config.outline().vocabulary;
        for token in tokens {
            let text = || self.tokenizer.id_to_token(*token).unwrap_or_else(|| token.to_string());
            ensure!((*token as usize) < vocabulary, "the model has no embedding for the token {}", text());
        }
        Ok(())
    }

    /// Makes a function that gives each token's text. That is empty until a token ends a character.
    pub fn speaker(&self) -> impl FnMut(u32) -> Result<String> {
        let mut stream = self.tokenizer.decode_stream(true);
        move |token| Ok(stream.step(token).map_err(Error::from_boxed)?.unwrap_or_default())
    }
}
