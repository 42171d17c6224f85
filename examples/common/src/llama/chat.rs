//! A conversation as tokens, of which only the template's are special.

use std::collections::BTreeSet;
use std::iter::repeat_n;

use anyhow::{Context, Result};

use super::answers::Lesson;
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
        let (verbatim, hidden) = self.hide(messages, true)?;
        self.begun(verbatim.encode(&self.template.render(&hidden, true)?)?.get_ids())
    }

    /// A chat's tokens up to its last answer, and for each whether it is part of an answer or the token that ends one. Answers
    /// before the message `first` do not count.
    pub fn encode_for_training(&self, messages: &[Message], first: usize) -> Result<(Vec<u32>, Vec<bool>)> {
        let last = messages.iter().rposition(|it| it.role == "assistant").context("it has no answer")?;
        let (mut verbatim, hidden) = self.hide(&messages[..=last], false)?;
        let lesson =
            Lesson { template: self.template, messages: &hidden, marks: [verbatim.unused()?, verbatim.unused()?] };
        let whole = lesson.text()?;
        let (encoding, mut ranges) = (verbatim.encode(&whole)?, lesson.marked()?);
        let spans = || encoding.get_offsets().iter().zip(encoding.get_ids());
        if !ranges.is_empty() {
            lesson.found(last, &whole)?;
            ranges.drain(..hidden[..first].iter().filter(|it| it.role == "assistant").count().min(ranges.len()));
        } else {
            for nth in (first..hidden.len()).filter(|it| hidden[*it].role == "assistant") {
                let range = lesson.found(nth, &whole)?;
                let is_blank =
                    |&(start, end): &(usize, usize)| whole.get(start..end).is_some_and(|it| it.trim().is_empty());
                let next = spans().find(|(span, _)| span.0 >= range.end && !is_blank(span));
                let ends = |token: &u32| {
                    self.end_of_turn == Some(*token) || self.pretrained.usage.generation.end_tokens.contains(token)
                };
                ranges.push(range.start..next.filter(|it| ends(it.1)).map_or(range.end, |(span, _)| span.1));
            }
        }
        let tokens = self.begun(encoding.get_ids())?;
        let are_answers = spans().map(|(&(start, end), _)| ranges.iter().any(|it| start < it.end && it.start < end));
        let are_answers = repeat_n(false, tokens.len() - encoding.len()).chain(are_answers).collect();
        Ok((tokens, are_answers))
    }

    fn hide(&self, messages: &[Message], prompts: bool) -> Result<(Verbatim<'a>, Vec<Message>)> {
        let said = messages.iter().fold(self.template.render(messages, prompts)?, |all, it| all + &it.content);
        let mut verbatim = Verbatim::new(&self.pretrained.tokenizer, said);
        let hide = |&Message { role, ref content }| {
            let reserved = if role == "assistant" { &self.special } else { &self.structural };
            Ok(Message { role, content: verbatim.hide(content, reserved)? })
        };
        let hidden = messages.iter().map(hide).collect::<Result<_>>()?;
        Ok((verbatim, hidden))
    }

    /// llama.cpp begins a chat with the first token of any text too, unless the template has done so.
    fn begun(&self, tokens: &[u32]) -> Result<Vec<u32>> {
        let first = self.pretrained.usage.around[0].filter(|it| tokens.first() != Some(it));
        let tokens = [first.as_slice(), tokens].concat();
        self.pretrained.ensure_embedded(&tokens)?;
        Ok(tokens)
    }
}
