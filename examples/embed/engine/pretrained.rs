//! A model as `transformers` or `sentence-transformers` saves it.

use anyhow::{Context, Result, anyhow, bail, ensure};
use burn::prelude::*;
use burn::tensor::DType;
use burn_store::{FloatCastAdapter, ModuleAdapter, PyTorchToBurnAdapter};
use serde_json::{Map, Value};
use tokenizers::{Tokenizer, TruncationParams};

use super::config::BertConfig;
use super::model::{Embedder, Pooling};
use crate::hub::{self, fetch, fetch_if_any, read_json};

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
    pooling: Pooling,
    tokenizer: Tokenizer,
    most_tokens: usize,
}

impl Pretrained {
    /// `model` is a folder, or else a name on the hub. If it `truncates`, a long line loses its end.
    pub fn find(model: &str, truncates: bool) -> Result<Self> {
        let path = fetch(model, "config.json")?;
        let config = BertConfig::parse(read_json(&path)?).with_context(|| format!("cannot use {}", path.display()))?;
        let mut tokenizer = hub::tokenizer(model)?;
        let (known, embedded) = (tokenizer.get_vocab_size(true), config.vocab_size);
        ensure!(known <= embedded, "{model}'s tokenizer has {known} tokens, and the model only {embedded}");
        let settings =
            fetch_if_any(model, "sentence_bert_config.json")?.map(|path| read_json::<Value>(&path)).transpose()?;
        let trained_for = settings.and_then(|it| it["max_seq_length"].as_u64()).map_or(usize::MAX, |it| it as usize);
        let most_tokens = config.most_tokens().min(trained_for);
        ensure!(most_tokens > 2, "{model} takes {most_tokens} tokens, which leaves no room for text");
        let truncation = truncates.then(|| TruncationParams { max_length: most_tokens, ..Default::default() });
        tokenizer.with_truncation(truncation).map_err(anyhow::Error::from_boxed)?;
        Ok(Self { name: model.into(), config, pooling: pooling(model)?, tokenizer, most_tokens })
    }

    pub fn encode(&self, line: &str) -> Result<Vec<u32>> {
        let tokens = self.tokenizer.encode(line, true).map_err(|cause| anyhow!("{cause}"))?.get_ids().to_vec();
        let (count, most) = (tokens.len(), self.most_tokens);
        ensure!(count > 0, "it has no tokens");
        ensure!(count <= most, "it has {count} tokens, and the model takes {most}; --truncate cuts it short");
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
        Ok(Embedder::new(load().with_context(|| format!("cannot use {}", path.display()))?, self.pooling, device))
    }
}

/// What `sentence-transformers` has noted, and otherwise the mean.
fn pooling(model: &str) -> Result<Pooling> {
    if let Some(path) = fetch_if_any(model, "modules.json")? {
        let modules: Vec<Map<String, Value>> = read_json(&path)?;
        let is_known = |kind: &&str| ["Transformer", "Pooling", "Normalize"].iter().any(|it| kind.ends_with(it));
        if let Some(kind) = modules.iter().filter_map(|it| it.get("type")?.as_str()).find(|it| !is_known(it)) {
            bail!("{} lists a {kind}, which this example does not run", path.display());
        }
    }
    let Some(path) = fetch_if_any(model, "1_Pooling/config.json")? else { return Ok(Pooling::Mean) };
    let settings: Map<String, Value> = read_json(&path)?;
    let chosen = settings.iter().filter(|it| it.1 == true).filter_map(|it| it.0.strip_prefix("pooling_mode_"));
    match chosen.chain(settings.get("pooling_mode").and_then(Value::as_str)).collect::<Vec<_>>()[..] {
        ["mean_tokens" | "mean"] => Ok(Pooling::Mean),
        ["cls_token" | "cls"] => Ok(Pooling::First),
        ref other => bail!("{} pools by {other:?}, and this example by the mean or the first token", path.display()),
    }
}
