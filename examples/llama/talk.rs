use std::io::{IsTerminal, Write, stdin, stdout};
use std::time::Instant;

use anyhow::Result;
use burn_tile_examples::llama::chat::Chat;
use burn_tile_examples::llama::generation::{Answering, Choices};
use burn_tile_examples::llama::pretrained::PretrainedLlama;
use burn_tile_examples::llama::runner::Runner;
use burn_tile_examples::llama::template::Message;
use burn_tile_examples::pace::print_pace;

#[derive(clap::Args)]
pub struct Options {
    /// Answer this and stop. Without it, each line of the input is a turn
    #[arg(long)]
    prompt: Option<String>,
    /// The system message
    #[arg(long, conflicts_with = "raw")]
    system: Option<String>,
    /// Continue each text as it is, with no chat template
    #[arg(long)]
    raw: bool,
    #[command(flatten)]
    choices: Choices,
    /// Seeds the draws
    #[arg(long, default_value_t = 0)]
    seed: u64,
}

pub fn run(options: &Options, pretrained: &PretrainedLlama, load: impl FnOnce() -> Result<Runner>) -> Result<()> {
    let chat = (!options.raw).then(|| Chat::new(pretrained)).transpose()?;
    let mut answering = pretrained.usage.generation.answering(&options.choices)?;
    answering.end_tokens.extend(chat.as_ref().and_then(|it| it.end_of_turn));
    let (mut runner, mut random) = (load()?, fastrand::Rng::with_seed(options.seed));
    let mut messages: Vec<Message> =
        options.system.iter().map(|it| Message { role: "system", content: it.clone() }).collect();
    let turns: Box<dyn Iterator<Item = std::io::Result<String>>> = match &options.prompt {
        Some(prompt) => Box::new([Ok(prompt.clone())].into_iter()),
        None => Box::new(std::iter::from_fn(ask).filter(|it| !matches!(it, Ok(line) if line.trim().is_empty()))),
    };
    for turn in turns {
        let content = turn?;
        messages.push(Message { role: "user", content: content.clone() });
        let text = chat.as_ref().map_or_else(|| pretrained.encode(&content), |it| it.encode(&messages))?;
        let content = answer(text, &answering, pretrained, &mut runner, &mut random)?;
        messages.push(Message { role: "assistant", content });
    }
    Ok(())
}

fn ask() -> Option<std::io::Result<String>> {
    if stdin().is_terminal() {
        eprint!("> ");
    }
    // A file that is piped in may begin with a byte-order mark.
    Some(stdin().lines().next()?.map(|line| line.trim_start_matches('\u{feff}').into()))
}

/// Prints each token as it comes.
fn answer(
    mut text: Vec<u32>,
    answering: &Answering,
    pretrained: &PretrainedLlama,
    runner: &mut Runner,
    random: &mut fastrand::Rng,
) -> Result<String> {
    let (mut speak, mut answer, mut times, start) = (pretrained.speaker(), String::new(), Vec::new(), Instant::now());
    let most_tokens = answering.most_tokens_after(text.len())?;
    while times.len() < most_tokens && (times.is_empty() || text.len() <= runner.capacity) {
        let token = answering.sampling.draw(&runner.logits(&text, 1)?[0], &text, random);
        times.push(start.elapsed().as_secs_f64());
        if answering.end_tokens.contains(&token) {
            break;
        }
        let piece = speak(token)?;
        write!(stdout(), "{piece}").and_then(|()| stdout().flush())?;
        answer += &piece;
        text.push(token);
    }
    writeln!(stdout())?;
    if text.len() > runner.capacity {
        eprintln!("the context of {} tokens is full", runner.capacity);
    }
    print_pace(&times);
    Ok(answer)
}
