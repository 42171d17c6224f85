//! Where a model and its tokenizer come from: what the user named, or else what the adapter was trained with.

use anyhow::{Context, Result};
use serde_json::json;

use super::{adapter, template};
use crate::hub::settings::Settings;
use crate::hub::{fetch, fetch_if_any, tokenizing};

const DEFAULT_MODEL: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";

pub fn model(named: Option<&str>, adapter: Option<&str>) -> Result<String> {
    let its_own = |adapter| {
        let settings = Settings::open(&fetch(adapter, adapter::CONFIG)?)?;
        settings.allow_only([("revision", json!("main"))]).context("download that revision, and name it in --model")?;
        settings.get::<String>("base_model_name_or_path")
    };
    let own = adapter.filter(|_| named.is_none()).map(its_own).transpose()?.flatten().filter(|it| !it.is_empty());
    Ok(named.or(own.as_deref()).unwrap_or(DEFAULT_MODEL).into())
}

/// It is `None` for the model's own. A trainer saves the tokenizer and the template beside an adapter, and may have changed them.
pub fn tokenizer<'a>(named: Option<&'a str>, adapter: Option<&'a str>) -> Result<Option<&'a str>> {
    let Some(adapter) = adapter.filter(|_| named.is_none()) else { return Ok(named) };
    for file in tokenizing::FILES.into_iter().chain([template::FILE]) {
        if fetch_if_any(adapter, file)?.is_some() {
            let advice = || format!("the adapter has a {file} of its own; name a whole tokenizer in --tokenizer");
            return fetch(adapter, "tokenizer.json").with_context(advice).map(|_| Some(adapter));
        }
    }
    Ok(None)
}
