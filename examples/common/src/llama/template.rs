//! A conversation as the text that a model was trained on.

use std::collections::BTreeMap;

use anyhow::{Context, Error, Result, anyhow};
use minijinja::value::Serde;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::jinja;
use crate::hub::fetch_if_any;
use crate::hub::settings::Settings;
use crate::text;

pub const FILE: &str = "chat_template.jinja";

#[derive(Clone, Serialize)]
pub struct Message {
    pub role: &'static str,
    pub content: String,
}

pub struct Template {
    pub source: String,
    adapted: String,
    /// The text of each token that has a name, such as `bos_token`.
    named_tokens: BTreeMap<String, String>,
}

#[derive(Deserialize)]
struct Named {
    name: String,
    template: String,
}

impl Template {
    pub fn new(source: &str, named_tokens: BTreeMap<String, String>) -> Self {
        Self { source: source.into(), adapted: jinja::adapted(source), named_tokens }
    }

    /// `model` is a folder, or else a name on the hub. A template's own file wins over the `tokenizer_config`.
    pub fn find(model: &str, tokenizer_config: &Settings, named_tokens: BTreeMap<String, String>) -> Result<Self> {
        for file in [FILE, "additional_chat_templates/default.jinja"] {
            if let Some(path) = fetch_if_any(model, file)? {
                return Ok(Self::new(&text::read(&path)?, named_tokens));
            }
        }
        let sources: BTreeMap<String, String> = match tokenizer_config.values.get("chat_template") {
            Some(Value::String(source)) => [("default".into(), source.clone())].into(),
            Some(Value::Array(_)) => {
                let listed: Vec<Named> = tokenizer_config.require("chat_template")?;
                listed.into_iter().map(|it| (it.name, it.template)).collect()
            }
            _ => tokenizer_config.get("chat_template")?.unwrap_or_default(),
        };
        let source = sources.get("default").ok_or_else(|| Self::absence(sources.keys().map(String::as_str)))?;
        Ok(Self::new(source, named_tokens))
    }

    /// The refusal of a model whose only templates have these names.
    pub fn absence<'a>(names: impl Iterator<Item = &'a str>) -> Error {
        match &names.collect::<Vec<_>>()[..] {
            [] => anyhow!("the model has no chat template"),
            names => anyhow!("the model has the chat templates {names:?}, and none named default"),
        }
    }

    /// If it `prompts`, the text goes on to where the assistant answers.
    pub fn render(&self, messages: &[Message], prompts: bool) -> Result<String> {
        self.render_marked(messages, prompts, None)
    }

    /// The same, with `mark` on both sides of each `generation` block.
    pub fn render_marked(&self, messages: &[Message], prompts: bool, mark: Option<char>) -> Result<String> {
        let mut given =
            json!({"messages": messages, "add_generation_prompt": prompts, "tools": null, "documents": null});
        self.named_tokens.iter().for_each(|(name, text)| given[name] = json!(text));
        jinja::environment(mark.into_iter().collect())?
            .render_str(&self.adapted, Serde(given))
            .context("the chat template failed")
    }
}
