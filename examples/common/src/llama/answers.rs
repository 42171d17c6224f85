//! Where the answers lie in the text that a template makes of a chat.

use std::ops::Range;

use anyhow::{Context, Result};

use super::template::{Message, Template};

/// The bytes of the template's `generation` blocks, if it has any. The text lacks `mark`.
pub fn marked(template: &Template, messages: &[Message], mark: char) -> Result<Vec<Range<usize>>> {
    let (text, mut end) = (template.render_marked(messages, false, Some(mark))?, 0);
    let pieces = text.split(mark).map(|piece| {
        end += piece.len();
        end - piece.len()..end
    });
    Ok(Vec::from_iter(pieces).into_iter().skip(1).step_by(2).collect())
}

/// The bytes of the answer `nth`: those that change when `mark` takes its place. It starts where the template's prompt for it
/// ends, if that is earlier. A template may trim an answer, or write the last one otherwise than the rest.
pub fn found(template: &Template, messages: &[Message], nth: usize, whole: &str, mark: char) -> Result<Range<usize>> {
    let mut replaced = messages.to_vec();
    replaced[nth].content = mark.into();
    let replaced = template.render(&replaced, false)?;
    let (before, after) = replaced.split_once(mark).context("the chat template leaves out one of its answers")?;
    let start = whole.bytes().zip(before.bytes()).take_while(|it| it.0 == it.1).count();
    let rest = whole.bytes().rev().zip(after.bytes().rev()).take_while(|it| it.0 == it.1).count();
    let prompt = template.render(&messages[..nth], true).ok().filter(|it| nth > 0 && whole.starts_with(it));
    Ok(prompt.map_or(start, |it| it.len().min(start))..whole.len() - rest)
}
