//! What a run began with, and goes on only with.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

use anyhow::Result;
use serde::Serialize;

use super::Options;
use super::chats::Conversation;
use super::examples::Example;
use crate::hub::fetch;
use crate::llama::adapter::{self, Adapter};
use crate::llama::pretrained::PretrainedLlama;
use crate::llama::variant::Multipliers;
use crate::runs::Origin;

/// Only the answers count as tokens, since a template may write today's date before them.
pub fn of_data(file: &Path, chats: &[Conversation], examples: &[Example]) -> Result<Origin> {
    let counted =
        examples.iter().flat_map(|it| it.tokens.iter().zip(&it.are_counted)).filter(|it| *it.1).map(|it| it.0);
    Ok(Origin::default()
        .with_content("--data", file.display(), hash(chats.iter().map(|it| (&it.messages, it.first_learnt)))?)
        .with("a count of chats within --context of", examples.len())
        .with_content("the tokenizer's", "spelling of the answers", hash(counted)?))
}

pub fn with_model(origin: Origin, pretrained: &PretrainedLlama) -> Result<Origin> {
    let (config, template) = (&pretrained.config, pretrained.template()?.source.trim_end());
    let Multipliers { embedding, attention, residual, logits } = config.variant.multipliers;
    let slowdowns = config.slowdowns.iter().flatten().map(|it| format!("{it:.3}"));
    Ok(origin
        .with_content("--model", &pretrained.name, pretrained.weights().hash()?)
        .with_content("the model's", "chat template", hash(template.lines())?)
        .with_content("the config's", "rope_scaling", hash(slowdowns)?)
        .with_content("the layers'", "sliding_window", hash((0..config.layers).map(|it| config.variant.window(it)))?)
        .with("the multipliers", serde_json::to_string(&(embedding, attention, residual, logits))?)
        .with("num_attention_heads", config.heads)
        .with("num_experts_per_tok", config.variant.mixture.map_or(0, |it| it.chosen))
        .with("rms_norm_eps", config.epsilon)
        .with("rope_theta", config.theta))
}

pub fn with_flags(origin: Origin, options: &Options, start: &Adapter) -> Result<Origin> {
    let origin = match &options.adapter {
        Some(it) => origin.with_content("--adapter", it, blake3::hash(&fs::read(fetch(it, adapter::WEIGHTS)?)?)),
        None => origin.with("--adapter", "unset"),
    };
    let targets = BTreeSet::from_iter(start.pairs.iter().map(|it| it.projection));
    Ok(origin
        .with("--rank", start.size.rank)
        .with("--alpha", start.size.alpha)
        .with("--targets", Vec::from_iter(targets.iter().map(|it| it.name())).join(","))
        .with("--quantize", options.quantize.map_or("unset".into(), |it| it.to_string()))
        .with("--held-out", options.held_out)
        .with("--seed", options.seed)
        .with("--no-shuffle", options.no_shuffle))
}

fn hash(items: impl Iterator<Item: Serialize>) -> Result<blake3::Hash> {
    Ok(blake3::hash(&serde_json::to_vec(&Vec::from_iter(items))?))
}
