//! A model as `transformers` or `sentence-transformers` saves it.

use anyhow::{Context, Result, anyhow, ensure};
use burn::prelude::*;
use burn::tensor::DType;
use burn_store::{FloatCastAdapter, ModuleAdapter, PyTorchToBurnAdapter};
use tokenizers::normalizers::{Lowercase, Sequence};
use tokenizers::{Tokenizer, TruncationParams};

use super::config::BertConfig;
use super::model::Embedder;
use super::modules::Modules;
use super::usage::{Similarity, Usage};
use crate::hub;
use crate::hub::settings::model_config;
use crate::hub::tokenizing::{Configured, ensure_embedded};

/// Each pattern takes BERT's name or DistilBERT's.
const RENAMES: [(&str, &str); 16] = [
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
/// The rest are heads for other tasks, and constants.
const PARTS: [&str; 5] = ["words.", "positions.", "types.", "norm.", "encoder."];

pub struct Pretrained {
    name: String,
    pub config: BertConfig,
    pub usage: Usage,
    modules: Modules,
    tokenizer: Tokenizer,
    most_tokens: usize,
}

impl Pretrained {
    /// `model` is a folder, or else a name on the hub. If it `truncates`, a long line is cut short.
    pub fn find(model: &str, truncates: bool) -> Result<Self> {
        let modules = Modules::find(model)?;
        let (usage, saved) = (Usage::find(model, &modules)?, model_config(model)?);
        let config = BertConfig::parse(saved.values.clone().into()).map_err(|it| saved.refusal(format!("{it:#}")))?;
        let Configured { mut tokenizer, truncation_side, settings, .. } = Configured::find(model, config.vocab_size)?;
        if modules.lowers_case {
            let steps = [Lowercase.into()].into_iter().chain(tokenizer.get_normalizer().cloned());
            let steps = Sequence::new(steps.collect());
            tokenizer.with_normalizer(Some(steps));
        }
        // A tokenizer with no limit is saved with 1e30, which only a float holds.
        let of_tokenizer = settings.get::<f64>("model_max_length")?.or(settings.get("max_len")?);
        let trained_for = modules.most_tokens.or(of_tokenizer.map(|it| it as usize));
        let most_tokens = config.most_tokens().min(trained_for.unwrap_or(usize::MAX));
        ensure!(most_tokens > 2, "{model} takes {most_tokens} tokens, which leaves no room for text");
        let truncation = TruncationParams { max_length: most_tokens, direction: truncation_side, ..Default::default() };
        tokenizer.with_truncation(truncates.then_some(truncation)).map_err(anyhow::Error::from_boxed)?;
        Ok(Self { name: model.into(), config, usage, modules, tokenizer, most_tokens })
    }

    pub fn encode(&self, line: &str) -> Result<Vec<u32>> {
        let tokens = self.tokenizer.encode(line, true).map_err(|cause| anyhow!("{cause}"))?.get_ids().to_vec();
        let (count, most) = (tokens.len(), self.most_tokens);
        ensure!(count > 0, "it has no tokens");
        ensure!(count <= most, "it has {count} tokens, and the model takes {most}; --truncate cuts it short");
        ensure_embedded(&self.tokenizer, &tokens, self.config.vocab_size)?;
        Ok(tokens)
    }

    pub fn load(&self, device: &Device) -> Result<Embedder> {
        let (path, mut tensors) = hub::tensors(&self.name, &RENAMES)?;
        tensors.retain(|name, _| PARTS.iter().any(|part| name.starts_with(part)));
        let load = || {
            // A wrong config must not build a skeleton of its size.
            let last = format!("encoder.layers.{}.mha.query.weight", self.config.num_hidden_layers.max(1) - 1);
            ensure!(tensors.contains_key(&last), "it has no {last}");
            let adapter = PyTorchToBurnAdapter.chain(FloatCastAdapter::to(DType::F32));
            hub::apply(self.config.init(device), tensors.into_values().collect(), adapter)
        };
        let stock = load().with_context(|| format!("cannot use {}", path.display()))?;
        let is_normalized = self.modules.normalizes || self.usage.similarity == Similarity::Cosine;
        Ok(Embedder::new(stock, self.modules.pooling, device).normalized(is_normalized))
    }
}
