//! A conversation as the text that a model was trained on.

use anyhow::{Context, Result};
use minijinja::syntax::SyntaxConfig;
use minijinja::value::Serde;
use minijinja::{Environment, Error, ErrorKind};
use serde::Serialize;
use serde_json::{Value, json};

use crate::hub::{fetch, read_json};
use crate::text;

#[derive(Serialize)]
pub struct Message {
    pub role: &'static str,
    pub content: String,
}

pub struct Template {
    pub source: String,
    /// The texts of the tokens that begin and end a sequence.
    pub first: String,
    pub last: String,
}

impl Template {
    /// `model` is a folder, or else a name on the hub.
    pub fn find(model: &str) -> Result<Self> {
        let config: Value = read_json(&fetch(model, "tokenizer_config.json")?)?;
        let token = |key: &str| config[key].as_str().or(config[key]["content"].as_str()).unwrap_or_default().to_owned();
        let source = match config["chat_template"].as_str() {
            Some(source) => source.into(),
            None => text::read(&fetch(model, "chat_template.jinja")?)?,
        };
        Ok(Self { source, first: token("bos_token"), last: token("eos_token") })
    }

    /// Up to where the assistant answers.
    pub fn render(&self, messages: &[Message]) -> Result<String> {
        let mut jinja = Environment::new();
        jinja.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
        jinja.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        jinja.add_function("raise_exception", |cause: String| {
            Err::<String, _>(Error::new(ErrorKind::InvalidOperation, cause))
        });
        let given = json!({"messages": messages, "add_generation_prompt": true, "bos_token": self.first, "eos_token": self.last});
        jinja.render_str(&self.source, Serde(given)).context("the chat template failed")
    }
}
