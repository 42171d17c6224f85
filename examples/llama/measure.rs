//! Figures for `scripts/compare_llama.py`, each as JSON.

use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::time::Instant;

use anyhow::Result;
use burn::prelude::*;
use burn_tile_examples::llama::pretrained::PretrainedLlama;
use burn_tile_examples::llama::runner::Runner;
use burn_tile_examples::sampling::greedy;
use burn_tile_examples::text;
use serde_json::{Value, json};

#[derive(clap::Subcommand)]
pub enum Measure {
    /// Print a text's tokens, the logits after each, and the greedy tokens that follow
    Inspect {
        #[arg(long)]
        text: String,
        #[arg(long, default_value = "32")]
        tokens: usize,
    },
    /// Print the perplexity on a text file, taken as llama.cpp takes it
    Perplexity {
        file: PathBuf,
        #[arg(long, default_value = "4")]
        windows: NonZeroUsize,
        /// Tokens in a window
        #[arg(long, default_value = "128")]
        length: usize,
    },
    /// Print tokens a second for a prompt and for decoding, with launches and memory
    Speed {
        /// Tokens in the prompt, or 0 for none
        #[arg(long, default_value = "128")]
        prompt_tokens: usize,
        /// Tokens to decode, from an empty cache
        #[arg(long, default_value = "32")]
        tokens: NonZeroUsize,
        /// Timed turns, after one that is not. The median counts
        #[arg(long, default_value = "3")]
        rounds: NonZeroUsize,
        /// Also print one token's kernels
        #[arg(long)]
        profile: bool,
    },
}

impl Measure {
    pub fn run(&self, pretrained: &PretrainedLlama, runner: &mut Runner) -> Result<()> {
        let figures = match self {
            Self::Inspect { text, tokens } => {
                let given = pretrained.encode(text)?;
                let (logits, mut text) = (runner.logits(&given, given.len())?, given.clone());
                for _ in 0..*tokens {
                    text.push(greedy(&runner.logits(&text, 1)?[0]));
                }
                json!({"tokens": given, "logits": logits, "greedy": text[given.len()..]})
            }
            Self::Perplexity { file, windows, length } => {
                let text = pretrained.encode(&text::read(file)?)?;
                // An empty text may begin with the token that ends every text.
                let first = pretrained.encode("")?.first().copied().filter(|it| text.first() == Some(it));
                json!({"perplexity": runner.perplexity(&text, first, [windows.get(), *length])?})
            }
            Self::Speed { prompt_tokens, tokens, rounds, profile } => {
                speed(pretrained, runner, [*prompt_tokens, tokens.get(), rounds.get()], *profile)?
            }
        };
        println!("{figures}");
        Ok(())
    }
}

fn speed(
    pretrained: &PretrainedLlama,
    runner: &mut Runner,
    [prompt, tokens, rounds]: [usize; 3],
    prints: bool,
) -> Result<Value> {
    let (device, vocabulary) = (Device::default(), pretrained.config.vocabulary as u32);
    let text: Vec<u32> = (1..=prompt.max(tokens + 4) as u32).map(|nth| nth.wrapping_mul(7919) % vocabulary).collect();
    let rate = |count: usize, turn: &mut dyn FnMut() -> Result<f64>| {
        let mut seconds = (0..=rounds).map(|_| turn()).collect::<Result<Vec<_>>>()?.split_off(1);
        seconds.sort_by(f64::total_cmp);
        anyhow::Ok(count as f64 / seconds[rounds / 2])
    };
    let mut read = || {
        let start = Instant::now();
        runner.logits(&text[..prompt], 1).map(|_| start.elapsed().as_secs_f64())
    };
    let prompt = (prompt > 0).then(|| rate(prompt, &mut read)).transpose()?;
    let decoding = rate(tokens, &mut || {
        // A graph is recorded at the third token.
        (1..=3).try_for_each(|length| runner.logits(&text[..length], 1).map(drop))?;
        let start = Instant::now();
        (4..tokens + 4).try_for_each(|length| runner.logits(&text[..length], 1).map(drop))?;
        Ok(start.elapsed().as_secs_f64())
    })?;
    let (outcome, profile) = burn_tile::profile(&device, || runner.logits(&text[..tokens + 4], 1));
    outcome?;
    if prints {
        eprintln!("{profile}");
    }
    let launches = profile.launches().len() as f64 / pretrained.config.layers as f64;
    let bytes = device.memory_pool_usage().map(|it| it.bytes_in_use);
    Ok(json!({"prompt": prompt, "decoding": decoding, "launches_a_layer": launches, "device_bytes": bytes}))
}
