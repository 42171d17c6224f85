//! Chats with a model of the Llama family.

mod measure;
mod talk;

use std::num::NonZeroUsize;
use std::process::ExitCode;

use anyhow::Result;
use burn::prelude::*;
use burn_tile_examples::exit_code;
use burn_tile_examples::llama::adapter::Adapter;
use burn_tile_examples::llama::pretrained::PretrainedLlama;
use burn_tile_examples::llama::runner::{Form, Runner};
use burn_tile_examples::llama::sources;
use burn_tile_examples::llama::storage::Storage;
use clap::Parser;

/// Chats with a model of the Llama family on tile kernels. BURN_TILE=off runs it on stock Burn.
#[derive(Parser)]
struct Arguments {
    #[command(subcommand)]
    measure: Option<measure::Measure>,
    #[command(flatten)]
    talk: talk::Options,
    /// A name on the Hugging Face hub, a folder as `transformers` saves it, or a GGUF file [default: the adapter's own, or
    /// HuggingFaceTB/SmolLM2-135M-Instruct]
    #[arg(long, global = true)]
    model: Option<String>,
    /// A LoRA adapter in PEFT's format: a folder, or a name on the hub
    #[arg(long, global = true, value_name = "DIR")]
    adapter: Option<String>,
    /// Take the tokenizer and the chat template from this name or folder [default: the adapter's own, or the model's]
    #[arg(long, global = true, value_name = "MODEL")]
    tokenizer: Option<String>,
    /// How the model is written
    #[arg(long, global = true, default_value = "graph")]
    form: Form,
    /// How the weights are stored [default: as in a GGUF file, and otherwise f32]
    #[arg(long, global = true)]
    weights: Option<Storage>,
    /// The most tokens in a conversation, if the model takes as many
    #[arg(long, global = true, default_value = "2048")]
    context: NonZeroUsize,
    /// Print what ran where at the end
    #[arg(long, global = true)]
    report: bool,
}

fn main() -> ExitCode {
    env_logger::init();
    exit_code(run(&Arguments::parse()))
}

fn run(arguments: &Arguments) -> Result<()> {
    burn_tile::cache_kernels();
    burn_tile::install()?;
    let adapter = arguments.adapter.as_deref();
    let model = sources::model(arguments.model.as_deref(), adapter)?;
    let tokenizer = sources::tokenizer(arguments.tokenizer.as_deref(), adapter)?;
    let (pretrained, device) = (PretrainedLlama::find(&model, tokenizer, arguments.weights)?, Device::default());
    let load = || {
        let adapter = adapter.map(|it| Adapter::load(it, &pretrained.config, &device)).transpose()?;
        Runner::load_adapted(&pretrained, adapter.as_ref(), arguments.form, arguments.context.get(), &device)
    };
    match &arguments.measure {
        Some(measure) => measure.run(&pretrained, &mut load()?)?,
        None => talk::run(&arguments.talk, &pretrained, load)?,
    }
    if arguments.report {
        eprintln!("{}", burn_tile::report());
    }
    Ok(())
}
