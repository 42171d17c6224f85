//! The text that a chat is learnt from, and where the answers lie in it.

use std::ops::Range;

use anyhow::{Context, Result, ensure};

use super::template::{Message, Template};

const UNLIKE_ITS_PROMPT: &str = "the chat template writes its last answer after another text than its prompt for one";

/// A chat that ends with an answer.
pub struct Lesson<'a> {
    pub template: &'a Template,
    pub messages: &'a [Message],
    /// Two characters that its text lacks.
    pub marks: [char; 2],
}

impl Lesson<'_> {
    pub fn text(&self) -> Result<String> {
        self.render(self.messages, None)
    }

    /// The last answer follows the very prompt that a chat would send for it. That may have more than the template writes of a
    /// finished chat: Mistral's puts the system message only before a question that is still open, and DeepSeek's opens the
    /// reasoning.
    fn render(&self, messages: &[Message], mark: Option<char>) -> Result<String> {
        let whole_and_prompt = |messages: &[Message]| {
            let prompt = self.template.render_marked(&messages[..messages.len() - 1], true, mark);
            anyhow::Ok((self.template.render_marked(messages, false, mark)?, prompt?))
        };
        if messages.len() < 2 {
            return self.template.render_marked(messages, false, mark);
        }
        let (whole, prompt) = whole_and_prompt(messages)?;
        if whole.starts_with(&prompt) {
            return Ok(whole);
        }
        let (last, hole) = (messages.len() - 1, self.marks[1]);
        let after_question = |text: &str| text.split(hole).nth(1).map(String::from).context(UNLIKE_ITS_PROMPT);
        let unasked = replaced(messages, last - 1, hole);
        let (of_whole, of_prompt) = whole_and_prompt(&unasked)?;
        let (rest, opening) = (after_question(&of_whole)?, after_question(&of_prompt)?);
        let lead = after_question(&self.template.render_marked(&replaced(&unasked, last, hole), false, mark)?)?;
        let lead = lead.split(self.marks[0]).next().filter(|it| opening.starts_with(it)).unwrap_or(&opening);
        Ok(prompt + rest.strip_prefix(lead).context(UNLIKE_ITS_PROMPT)?)
    }

    /// The bytes of the template's `generation` blocks, if it has any.
    pub fn marked(&self) -> Result<Vec<Range<usize>>> {
        let (text, mut end) = (self.render(self.messages, Some(self.marks[0]))?, 0);
        let pieces = text.split(self.marks[0]).map(|piece| {
            end += piece.len();
            end - piece.len()..end
        });
        Ok(Vec::from_iter(pieces).into_iter().skip(1).step_by(2).collect())
    }

    /// The bytes of the answer `nth` in the `text`: those that change when a mark takes its place. It starts where the
    /// template's prompt for it ends, if that is earlier. A template may trim an answer, or shorten all but the last.
    pub fn found(&self, nth: usize, text: &str) -> Result<Range<usize>> {
        let marked = self.render(&replaced(self.messages, nth, self.marks[0]), None)?;
        let (before, after) =
            marked.split_once(self.marks[0]).context("the chat template leaves out one of its answers")?;
        let start = text.bytes().zip(before.bytes()).take_while(|it| it.0 == it.1).count();
        let rest = text.bytes().rev().zip(after.bytes().rev()).take_while(|it| it.0 == it.1).count();
        let prompt =
            self.template.render(&self.messages[..nth], true).ok().filter(|it| nth > 0 && text.starts_with(it));
        let range = prompt.map_or(start, |it| it.len().min(start))..text.len() - rest;
        let visible = |bytes: &[u8]| bytes.iter().filter(|it| !it.is_ascii_whitespace()).count();
        let is_whole = visible(text.as_bytes().get(range.clone()).unwrap_or_default())
            >= visible(self.messages[nth].content.as_bytes());
        ensure!(
            is_whole || nth + 1 < self.messages.len(),
            "the chat template leaves out a part of its last answer, such as the reasoning"
        );
        Ok(range)
    }
}

fn replaced(messages: &[Message], nth: usize, mark: char) -> Vec<Message> {
    let mut messages = messages.to_vec();
    messages[nth].content = mark.into();
    messages
}
