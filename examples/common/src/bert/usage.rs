//! How a model's embeddings are asked for and compared, from `config_sentence_transformers.json`.

use std::collections::BTreeMap;
use std::num::NonZeroUsize;

use anyhow::{Result, ensure};
use serde::Deserialize;
use serde_json::json;

use super::modules::Modules;
use crate::hub::settings::Settings;

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Similarity {
    Cosine,
    #[serde(alias = "dot_product")]
    Dot,
    Euclidean,
    Manhattan,
}

impl Similarity {
    /// A distance is negated, so that more is always closer. A cosine takes embeddings of length 1.
    pub fn between(self, one: &[f32], other: &[f32]) -> f32 {
        let pairs = one.iter().zip(other);
        match self {
            Self::Cosine | Self::Dot => pairs.map(|(a, b)| a * b).sum(),
            Self::Euclidean => -pairs.map(|(a, b)| (a - b).powi(2)).sum::<f32>().sqrt(),
            Self::Manhattan => -pairs.map(|(a, b)| (a - b).abs()).sum::<f32>(),
        }
    }
}

pub struct Usage {
    pub similarity: Similarity,
    /// How many of an embedding's first values are kept.
    width: Option<NonZeroUsize>,
    prompts: BTreeMap<String, Option<String>>,
    default_prompt: Option<String>,
    pub(super) modules: Modules,
    /// The most tokens that a line may have.
    pub(super) most_tokens: usize,
    settings: Settings,
}

impl Usage {
    pub(super) fn find(model: &str, modules: Modules, most_tokens: usize) -> Result<Self> {
        let settings = Settings::read(model, "config_sentence_transformers.json")?;
        settings.allow_only([("model_type", json!("SentenceTransformer"))])?;
        Ok(Self {
            similarity: settings.get("similarity_fn_name")?.unwrap_or(Similarity::Cosine),
            width: settings.get("truncate_dim")?,
            prompts: settings.get("prompts")?.unwrap_or_default(),
            default_prompt: settings.get("default_prompt_name")?,
            modules,
            most_tokens,
            settings,
        })
    }

    /// The texts that go before each line and before the query. `chosen` names the lines' prompt.
    pub fn prompts(&self, chosen: Option<&str>, has_query: bool) -> Result<[&str; 2]> {
        let for_role = |names: &[&'static str]| {
            let named = names.iter().copied().find(|it| has_query && self.prompts.contains_key(*it));
            named.or(self.default_prompt.as_deref())
        };
        let for_lines = self.prompt(chosen.or(for_role(&["document", "passage", "corpus"])))?;
        let for_query = if has_query { self.prompt(for_role(&["query"]))? } else { "" };
        let is_prompted = !for_lines.is_empty() || !for_query.is_empty();
        ensure!(
            self.modules.pools_prompt || !is_prompted,
            "the model's pooling sets include_prompt to false, and this example pools a prompt with its text"
        );
        let offered = self.prompts.iter().filter(|it| it.1.as_ref().is_some_and(|text| !text.is_empty()));
        let offered: Vec<&String> = offered.map(|it| it.0).collect();
        if !is_prompted && chosen.is_none() && !offered.is_empty() {
            self.settings.warn(format!("none of its prompts {offered:?} is used; --prompt-name chooses one"));
        }
        Ok([for_lines, for_query])
    }

    /// An embedding that is compared by its cosine keeps its length of 1.
    pub fn shortened(&self, embedding: &[f32]) -> Vec<f32> {
        let Some(kept) = self.width.and_then(|it| embedding.get(..it.get())) else { return embedding.to_vec() };
        let length = match self.similarity {
            Similarity::Cosine => Similarity::Dot.between(kept, kept).sqrt().max(1e-12),
            _ => 1.0,
        };
        kept.iter().map(|it| it / length).collect()
    }

    fn prompt(&self, name: Option<&str>) -> Result<&str> {
        match name.map(|name| (name, self.prompts.get(name))) {
            None => Ok(""),
            Some((_, Some(text))) => Ok(text.as_deref().unwrap_or_default()),
            // The library gives every model these two, empty unless the file fills them.
            Some(("query" | "document", None)) if name == self.default_prompt.as_deref() => Ok(""),
            Some((name, None)) => Err(self
                .settings
                .refusal(format!("no prompt is named {name}; the model has {:?}", self.prompts.keys()))),
        }
    }
}
