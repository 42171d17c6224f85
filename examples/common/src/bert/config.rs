//! The parts of a model's `config.json` that shape it.

use anyhow::Result;
use burn::nn::activation::ActivationConfig;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::hub::settings::Settings;
use crate::pretrained::{Architecture, Outline};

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

impl Architecture for BertConfig {
    /// Each pattern takes BERT's name or DistilBERT's.
    const RENAMES: &[(&str, &str)] = &[
        (r"^(bert|distilbert|roberta)\.", ""),
        (r"^embeddings\.(word|position)_embeddings", "${1}s"),
        (r"^embeddings\.token_type_embeddings", "types"),
        (r"^embeddings\.LayerNorm", "norm"),
        (r"^(encoder|transformer)\.layer\.", "encoder.layers."),
        (r"attention\.(self\.query|q_lin)", "mha.query"),
        (r"attention\.(self\.key|k_lin)", "mha.key"),
        (r"attention\.(self\.value|v_lin)", "mha.value"),
        (r"attention\.(output\.dense|out_lin)", "mha.output"),
        (r"attention\.output\.LayerNorm|sa_layer_norm", "norm_1"),
        (r"intermediate\.dense|ffn\.lin1", "pwff.linear_inner"),
        (r"output\.dense|ffn\.lin2", "pwff.linear_outer"),
        (r"output\.LayerNorm|output_layer_norm", "norm_2"),
        (r"(norm(_\d)?)\.weight$", "$1.gamma"),
        (r"(norm(_\d)?)\.bias$", "$1.beta"),
        (r"^embeddings\.", "unused."),
    ];

    fn supported() -> Vec<(&'static str, Value)> {
        let activations = json!(["gelu", "gelu_new", "gelu_pytorch_tanh", "relu"]);
        vec![
            ("model_type", json!(["bert", "distilbert", "roberta", "xlm-roberta"])),
            ("position_embedding_type", json!("absolute")),
            ("is_decoder", json!(false)),
            ("is_causal", json!(false)),
            ("add_cross_attention", json!(false)),
            ("hidden_act", activations.clone()),
            ("activation", activations),
        ]
    }

    fn read(settings: &Settings) -> Result<Self> {
        settings.fields()
    }

    fn outline(&self) -> Outline {
        let is_distilled = self.model_type == Family::Distilbert;
        Outline {
            vocabulary: ("vocab_size", self.vocab_size),
            width: (if is_distilled { "dim" } else { "hidden_size" }, self.hidden_size),
            heads: (if is_distilled { "n_heads" } else { "num_attention_heads" }, self.num_attention_heads),
            epsilon: ("layer_norm_eps", self.epsilon()),
            positions: self.most_tokens(),
            heads_share_width: true,
        }
    }
}

impl BertConfig {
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
