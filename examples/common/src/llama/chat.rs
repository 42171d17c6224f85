//! A conversation as tokens, of which only the template's are special.

use std::collections::BTreeSet;

use anyhow::Result;

use super::pretrained::PretrainedLlama;
use super::template::{Message, Template};
use super::verbatim::Verbatim;

/// A message that no template changes or has of its own.
const SAMPLE: &str = "0123456789";

pub struct Chat<'a> {
    pretrained: &'a PretrainedLlama,
    template: &'a Template,
    /// The token that the template puts after an answer, which a model's files may fail to list as an end.
    pub end_of_turn: Option<u32>,
    special: BTreeSet<String>,
    /// The special tokens, and the other added tokens that the template writes. An answer may hold the second kind.
    structural: BTreeSet<String>,
}

impl<'a> Chat<'a> {
    pub fn new(pretrained: &'a PretrainedLlama) -> Result<Self> {
        let (template, added) = (pretrained.template()?, pretrained.tokenizer.get_added_tokens_decoder());
        let turns = ["system", "user", "assistant"].map(|role| Message { role, content: SAMPLE.into() });
        // Some templates take no system message. One that takes neither sample fails with its cause when it is used.
        let sample =
            template.render(&turns, false).or_else(|_| template.render(&turns[1..], false)).unwrap_or_default();
        let after_answer = sample.rsplit_once(SAMPLE).map_or("", |it| it.1.trim_start());
        let added = || added.iter().filter(|it| !it.1.content.trim().is_empty());
        let end_of_turn =
            added().filter(|it| after_answer.starts_with(&it.1.content)).max_by_key(|it| it.1.content.len());
        let is_written = |text: &str| sample.split(SAMPLE).any(|it| it.contains(text));
        let structural = added().filter(|it| it.1.special || is_written(&it.1.content));
        Ok(Self {
            pretrained,
            template,
            end_of_turn: end_of_turn.map(|it| *it.0),
            special: added().filter(|it| it.1.special).map(|it| it.1.content.clone()).collect(),
            structural: structural.map(|it| it.1.content.clone()).collect(),
        })
    }

    /// Up to where the assistant answers.
    pub fn encode(&self, messages: &[Message]) -> Result<Vec<u32>> {
        let (tokenizer, [first, _]) = (&self.pretrained.tokenizer, self.pretrained.usage.around);
        let whole = self.template.render(messages, true)?;
        let mut verbatim = Verbatim::new(tokenizer, &whole);
        let hide = |&Message { role, ref content }| {
            let reserved = if role == "assistant" { &self.special } else { &self.structural };
            Ok(Message { role, content: verbatim.hide(content, reserved)? })
        };
        let hidden = messages.iter().map(hide).collect::<Result<Vec<_>>>()?;
        let mut tokens = verbatim.encode(&self.template.render(&hidden, true)?)?;
        // llama.cpp begins a chat with this token too, unless the template has done so.
        if let Some(first) = first.filter(|it| tokens.first() != Some(it)) {
            tokens.insert(0, first);
        }
        self.pretrained.ensure_embedded(&tokens)?;
        Ok(tokens)
    }
}
