//! A file of JSON Lines, each of which is one chat.

use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde::Deserialize;
use serde_json::Value;

use crate::llama::template::Message;
use crate::text;

const ROLES: [&str; 3] = ["system", "user", "assistant"];
const FORMS: &str = "a line has either `messages`, or `prompt` and `completion`";

/// Any other key, such as an id, is passed over.
#[derive(Deserialize)]
#[serde(expecting = "an object")]
struct Line {
    messages: Option<Vec<Turn>>,
    prompt: Option<Value>,
    completion: Option<Value>,
    system: Option<String>,
    tools: Option<Vec<Value>>,
    /// Data for learning from preferences marks a bad answer with `false`.
    #[serde(default)]
    label: Value,
}

#[derive(Default, Deserialize)]
#[serde(expecting = "a message with a role and a content")]
struct Turn {
    role: String,
    #[serde(default)]
    content: Value,
    tool_calls: Option<Vec<Value>>,
    weight: Option<f64>,
    #[serde(alias = "reasoning", alias = "thinking")]
    reasoning_content: Option<String>,
}

pub struct Conversation {
    pub line: usize,
    pub messages: Vec<Message>,
    /// The messages before this one are a prompt, whose own answers are not learnt.
    pub first_learnt: usize,
}

pub fn read(path: &Path) -> Result<Vec<Conversation>> {
    let text = text::read(path)?;
    // Files that were joined may each have begun with a byte-order mark.
    let parse = |(line, text): (usize, &str)| {
        conversation(line, text.trim_start_matches('\u{feff}'))
            .with_context(|| format!("{}, line {line}", path.display()))
    };
    let chats = text::numbered_lines(&text).into_iter().map(parse).collect::<Result<Vec<_>>>()?;
    ensure!(!chats.is_empty(), "{} has no chat", path.display());
    Ok(chats)
}

fn conversation(line: usize, text: &str) -> Result<Conversation> {
    ensure!(
        text.starts_with('{') && text != "{",
        "it is no whole JSON object; the file must have one chat on each line"
    );
    let Line { messages, prompt, completion, system, tools, label } = serde_json::from_str(text).map_err(|cause| {
        let (cause, column) = (cause.to_string(), cause.column());
        anyhow!("{} at column {column}", cause.rsplit_once(" at line ").map_or(&*cause, |it| it.0))
    })?;
    ensure!(tools.is_none_or(|it| it.is_empty()), "it has tools, which this example does not give to a template");
    ensure!(label != false, "its label is false, and this example would learn its answer as a good one");
    let (prompt, learnt) = match (messages, prompt, completion) {
        // Some data sets repeat the first question as `prompt`.
        (Some(turns), prompt, None) if prompt.is_none() || turns.iter().any(|it| it.role == "user") => {
            (Vec::new(), turns.into_iter().map(message).collect::<Result<_>>()?)
        }
        (None, Some(prompt), Some(completion)) => {
            (side(prompt, "user").context("its prompt")?, side(completion, "assistant").context("its completion")?)
        }
        _ => bail!(FORMS),
    };
    ensure!(learnt.iter().any(|it| it.role == "assistant"), "it has no answer by the assistant");
    let system = system.filter(|it| !it.is_empty()).map(|content| Message { role: "system", content });
    let mut messages = Vec::from_iter(system.into_iter().chain(prompt));
    let first_learnt = messages.len();
    messages.extend(learnt);
    Ok(Conversation { line, messages, first_learnt })
}

/// A prompt or a completion is a text, or a list of messages.
fn side(value: Value, role: &str) -> Result<Vec<Message>> {
    match value {
        Value::Array(_) => serde_json::from_value::<Vec<Turn>>(value)?.into_iter().map(message).collect(),
        content => Ok(vec![message(Turn { role: role.into(), content, ..Turn::default() })?]),
    }
}

fn message(Turn { role, content, tool_calls, weight, reasoning_content }: Turn) -> Result<Message> {
    let known = ROLES.into_iter().find(|it| it.eq_ignore_ascii_case(role.trim()));
    let role = known.with_context(|| format!("the role {role:?} is none of {}", ROLES.join(", ")))?;
    ensure!(tool_calls.is_none_or(|it| it.is_empty()), "a message has tool_calls, which this example does not learn");
    ensure!(
        weight.is_none_or(|it| it == 1.0),
        "a message has a weight other than 1, and this example counts all alike"
    );
    ensure!(
        reasoning_content.is_none_or(|it| it.is_empty()),
        "a message has its reasoning apart; put that in its content"
    );
    let text_of = |part: &Value| part["text"].as_str().map(String::from).context("a part of a message is no text");
    let content = match content {
        Value::String(text) => text,
        Value::Array(parts) => parts.iter().map(text_of).collect::<Result<_>>()?,
        other => bail!("the {role}'s content is {other}, and not a text in quotes"),
    };
    ensure!(role != "assistant" || !content.trim().is_empty(), "an answer is empty");
    Ok(Message { role, content })
}
