//! Runs and fine-tunes GPT-2 on tile kernels.

mod generate;
mod inspect;

use std::process::ExitCode;

use anyhow::Result;
use burn_tile_examples::exit_code;
use burn_tile_examples::gpt2::finetune;
use clap::{Parser, Subcommand};

/// Runs and fine-tunes GPT-2 on tile kernels. BURN_TILE=off runs it on stock Burn.
#[derive(Parser)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
    /// A name on the Hugging Face hub, or a folder with config.json, tokenizer.json and weights in safetensors
    #[arg(long, global = true, default_value = "distilbert/distilgpt2")]
    model: String,
    /// Print what ran where at the end
    #[arg(long, global = true)]
    report: bool,
}

#[derive(Subcommand)]
enum Command {
    /// Continue a prompt
    Generate(generate::Options),
    /// Train on a text file. Ctrl-C saves a checkpoint, and the same command goes on from it
    Finetune(finetune::Options),
    /// Print logits, greedy tokens, the loss and gradients as JSON, for scripts/compare_gpt2.py
    Inspect(inspect::Options),
}

fn main() -> ExitCode {
    env_logger::init();
    exit_code(run(&Arguments::parse()))
}

fn run(Arguments { command, model, report }: &Arguments) -> Result<()> {
    burn_tile::cache_kernels();
    burn_tile::install()?;
    match command {
        Command::Generate(options) => generate::run(model, options)?,
        Command::Finetune(options) => finetune::run(model, options)?,
        Command::Inspect(options) => inspect::run(model, options)?,
    }
    if *report {
        eprintln!("{}", burn_tile::report());
    }
    Ok(())
}
