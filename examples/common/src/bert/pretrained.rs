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
use crate::hub::tokenizing::{Configuration, configure};
use crate::pretrained::{Pretrained, fill};

/// The encoder's tensors begin with these. Any others are constants, or heads for other tasks.
const PARTS: [&str; 5] = ["words.", "positions.", "types.", "norm.", "encoder."];

pub type PretrainedBert = Pretrained<BertConfig, Usage>;

impl PretrainedBert {
    /// `model` is a folder, or else a name on the hub. If it `truncates`, a long line is cut short.
    pub fn find(model: &str, truncates: bool) -> Result<Self> {
        // The modules come first, since they may say that the encoder's own files lie in another folder.
        let modules = Modules::find(model)?;
        let mut found = Self::open(model, model, |config, _, tokenizer| {
            let most_tokens = set_case_and_length(tokenizer, model, config, &modules, truncates)?;
            Usage::find(model, modules, most_tokens)
        })?;
        found.weights.tensors.retain(|name, _| PARTS.iter().any(|part| name.starts_with(part)));
        Ok(found)
    }

    pub fn encode(&self, line: &str) -> Result<Vec<u32>> {
        let tokens = self.tokenizer.encode(line, true).map_err(|cause| anyhow!("{cause}"))?.get_ids().to_vec();
        let (count, most) = (tokens.len(), self.usage.most_tokens);
        ensure!(count > 0, "it has no tokens");
        ensure!(count <= most, "it has {count} tokens, and the model takes {most}; --truncate cuts it short");
        self.ensure_embedded(&tokens)?;
        Ok(tokens)
    }

    pub fn load(&self, device: &Device) -> Result<Embedder> {
        let Self { config, weights, usage, .. } = self;
        let load = || {
            // A wrong config must not build a skeleton of its size.
            weights.get(&format!("encoder.layers.{}.mha.query.weight", config.num_hidden_layers.max(1) - 1))?;
            let adapter = PyTorchToBurnAdapter.chain(FloatCastAdapter::to(DType::F32));
            fill(config.init(device), weights.tensors.values().cloned().collect(), adapter)
        };
        let stock = load().with_context(|| weights.refusal())?;
        let is_normalized = usage.modules.normalizes || usage.similarity == Similarity::Cosine;
        Ok(Embedder::new(stock, usage.modules.pooling, device).normalized(is_normalized))
    }
}

/// Returns the most tokens that a line may have.
fn set_case_and_length(
    tokenizer: &mut Tokenizer,
    model: &str,
    config: &BertConfig,
    modules: &Modules,
    truncates: bool,
) -> Result<usize> {
    let Configuration { truncation_side, settings, .. } = configure(tokenizer, model)?;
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
    Ok(most_tokens)
}
