//! Chats as tokens, and the order in which a run takes them.

use std::path::Path;

use anyhow::{Context, Result, ensure};

use super::chats::Conversation;
use crate::llama::chat::Chat;

/// No token is longer, so a text of many more bytes is refused before it is tokenized.
const MOST_BYTES_A_TOKEN: usize = 256;

/// It ends with its last answer.
pub struct Example {
    pub tokens: Vec<u32>,
    /// For each token, whether the loss counts it. The first has nothing before it, and never counts.
    pub are_counted: Vec<bool>,
}

impl Example {
    pub fn counted(&self) -> usize {
        self.are_counted.iter().filter(|it| **it).count()
    }

    /// The error within says by how much it passes `most` tokens.
    fn new(chat: &Chat<'_>, conversation: &Conversation, most: usize) -> Result<Result<Self, String>> {
        let bytes: usize = conversation.messages.iter().map(|it| it.content.len()).sum();
        if bytes / MOST_BYTES_A_TOKEN > most {
            return Ok(Err(format!("{bytes} bytes")));
        }
        let (mut tokens, mut are_counted) =
            chat.encode_for_training(&conversation.messages, conversation.first_learnt)?;
        let last =
            are_counted.iter().rposition(|it| *it).filter(|it| *it > 0).context("no token is part of an answer")?;
        tokens.truncate(last + 1);
        are_counted.truncate(last + 1);
        are_counted[0] = false;
        Ok(if tokens.len() > most { Err(format!("{} tokens", tokens.len())) } else { Ok(Self { tokens, are_counted }) })
    }
}

/// A chat of more than `most` tokens is refused, or with `skips_long` left out with a warning.
pub fn encode(
    chat: &Chat<'_>,
    chats: &[Conversation],
    file: &Path,
    most: usize,
    skips_long: bool,
) -> Result<Vec<Example>> {
    let mut examples = Vec::new();
    for conversation in chats {
        let place = || format!("{}, line {}", file.display(), conversation.line);
        match Example::new(chat, conversation, most).with_context(place)? {
            Ok(example) => examples.push(example),
            Err(length) => {
                let cause = format!("{}: its {length} pass the context of {most} tokens", place());
                ensure!(
                    skips_long,
                    "{cause}; shorten it, raise --context if the model takes more, or give --skip-long"
                );
                eprintln!("warning: {cause}, so it is left out");
            }
        }
    }
    ensure!(!examples.is_empty(), "{}: every chat passes the context of {most} tokens", file.display());
    Ok(examples)
}

pub struct Split {
    pub training: Vec<Example>,
    pub held_out: Vec<Example>,
    /// Without one, examples keep the file's order, and the last are held out.
    seed: Option<u64>,
}

impl Split {
    /// `share` is below 1.
    pub fn new(mut training: Vec<Example>, share: f64, seed: Option<u64>) -> Self {
        seed.into_iter().for_each(|it| fastrand::Rng::with_seed(it).shuffle(&mut training));
        let held_out = training.split_off(training.len() - (training.len() as f64 * share) as usize);
        Self { training, held_out, seed }
    }

    /// All that follow the first `seen`, without end. Each pass over them has an order of its own.
    pub fn after(&self, seen: usize) -> impl Iterator<Item = &Example> {
        let pass = |nth: usize| {
            let mut order = Vec::from_iter(&self.training);
            self.seed.into_iter().for_each(|it| {
                fastrand::Rng::with_seed(fastrand::Rng::with_seed(it).u64(..) ^ nth as u64).shuffle(&mut order)
            });
            order
        };
        (seen / self.training.len()..).flat_map(pass).skip(seen % self.training.len())
    }
}
