//! The parts of a model's `config.json` that shape it.

use anyhow::{Result, bail, ensure};
use burn::nn::activation::ActivationConfig;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::hub::settings::Settings;

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Family {
    Bert,
    Distilbert,
    Roberta,
    XlmRoberta,
}

#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Activation {
    Gelu,
    #[serde(alias = "gelu_pytorch_tanh")]
    GeluNew,
    Relu,
}

/// The aliases are DistilBERT's names.
#[derive(Clone, Debug, Deserialize)]
pub struct BertConfig {
    pub model_type: Family,
    pub vocab_size: usize,
    #[serde(alias = "dim")]
    pub hidden_size: usize,
    #[serde(alias = "hidden_dim")]
    pub intermediate_size: usize,
    #[serde(alias = "n_heads")]
    pub num_attention_heads: usize,
    #[serde(alias = "n_layers")]
    pub num_hidden_layers: usize,
    pub max_position_embeddings: usize,
    pub type_vocab_size: Option<usize>,
    #[serde(alias = "activation")]
    pub hidden_act: Option<Activation>,
    pub layer_norm_eps: Option<f64>,
    pub pad_token_id: Option<usize>,
}

impl BertConfig {
    pub fn parse(config: Value) -> Result<Self> {
        let family = config.get("model_type").cloned().unwrap_or_default();
        if Family::deserialize(&family).is_err() {
            bail!("its model_type is {family}, and this example runs bert, distilbert, roberta and xlm-roberta");
        }
        let settings = Settings::new(config.clone())?;
        // Any other value would load, and give other numbers than the model was trained for.
        settings.allow_only([
            ("position_embedding_type", json!("absolute")),
            ("is_decoder", json!(false)),
            ("is_causal", json!(false)),
            ("add_cross_attention", json!(false)),
        ])?;
        // Serde would name an unknown activation, and not its key.
        ["hidden_act", "activation"].into_iter().try_for_each(|key| settings.get::<Activation>(key).map(drop))?;
        let config = Self::deserialize(config)?;
        let Self { hidden_size: width, num_attention_heads: heads, .. } = config;
        ensure!(width > 0 && width.is_multiple_of(heads), "its {heads} heads do not divide its width of {width}");
        ensure!(config.epsilon() >= 0.0, "its layer_norm_eps {} is negative", config.epsilon());
        ensure!(config.most_tokens() > 0, "it has no positions");
        Ok(config)
    }

    pub fn epsilon(&self) -> f64 {
        self.layer_norm_eps.unwrap_or(1e-12)
    }

    pub fn activation(&self) -> ActivationConfig {
        match self.hidden_act {
            None | Some(Activation::Gelu) => ActivationConfig::Gelu,
            Some(Activation::GeluNew) => ActivationConfig::GeluApproximate,
            Some(Activation::Relu) => ActivationConfig::Relu,
        }
    }

    /// How many token types have an embedding. Every token is of the first.
    pub fn token_types(&self) -> Option<usize> {
        (self.model_type != Family::Distilbert).then(|| self.type_vocab_size.unwrap_or(2).max(1))
    }

    /// RoBERTa counts its positions from after the padding token's number.
    pub fn first_position(&self) -> usize {
        match self.model_type {
            Family::Bert | Family::Distilbert => 0,
            Family::Roberta | Family::XlmRoberta => self.pad_token_id.unwrap_or(1).saturating_add(1),
        }
    }

    pub fn most_tokens(&self) -> usize {
        self.max_position_embeddings.saturating_sub(self.first_position())
    }
}
