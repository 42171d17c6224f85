//! Trains a small byte-level GPT on tile kernels. The model is stock Burn, and `install` the only
//! change; `--fused` runs the same weights on the fused modules.

mod corpus;
mod gpt;

use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Instant;

use anyhow::{Result, ensure};
use burn::optim::AdamWConfig;
use burn::prelude::*;
use clap::Parser;
use gpt::fused::FusedGpt;
use gpt::{GptConfig, LanguageModel, VOCABULARY, byte_tensor};
use indicatif::{ProgressBar, ProgressStyle};

/// Trains a small byte-level GPT on tile kernels. BURN_TILE=off runs it on stock Burn.
#[derive(Parser)]
struct Arguments {
    /// Text to train on, taken as bytes [default: this crate's source]
    #[arg(long, value_name = "FILE")]
    data: Option<PathBuf>,
    /// Use the fused modules of burn_tile::nn, from the same initial weights
    #[arg(long)]
    fused: bool,
    /// Optimiser steps
    #[arg(long, default_value = "200")]
    steps: NonZeroUsize,
    /// Windows in a step
    #[arg(long, default_value = "32")]
    batch: NonZeroUsize,
    /// Bytes in a window
    #[arg(long, default_value = "64")]
    context: NonZeroUsize,
    /// Size of the embeddings
    #[arg(long, default_value = "64")]
    width: NonZeroUsize,
    /// Attention heads
    #[arg(long, default_value = "2")]
    heads: NonZeroUsize,
    /// Transformer blocks
    #[arg(long, default_value = "2")]
    layers: NonZeroUsize,
    /// AdamW's learning rate
    #[arg(long, default_value_t = 5e-3)]
    learning_rate: f64,
    /// Seeds the weights, the batches and the sample
    #[arg(long, default_value_t = 0)]
    seed: u64,
    /// Bytes to generate at the end
    #[arg(long, default_value_t = 200)]
    sample: usize,
}

fn main() -> ExitCode {
    env_logger::init();
    match run(&Arguments::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn run(arguments: &Arguments) -> Result<()> {
    burn_tile::install()?;

    let (context, width, heads) = (arguments.context.get(), arguments.width.get(), arguments.heads.get());
    ensure!(width.is_multiple_of(heads), "--width {width} is not a multiple of --heads {heads}");
    let text = corpus::read(arguments.data.as_deref(), context)?;

    let device = Device::default().autodiff();
    device.seed(arguments.seed);
    let config = GptConfig::new(context, width, heads, arguments.layers.get());
    // Burn draws a parameter at its first use. A record uses them all, in an order that `--fused` does not change.
    let weights = config.init(&device).into_record();
    match arguments.fused {
        true => train(FusedGpt::new(&config, &device).load_record(weights), &text, arguments, device),
        false => train(config.init(&device).load_record(weights), &text, arguments, device),
    }
}

fn train(mut model: impl LanguageModel, text: &[u8], arguments: &Arguments, device: Device) -> Result<()> {
    let (steps, batch, context) = (arguments.steps.get(), arguments.batch.get(), arguments.context.get());
    let mut random = fastrand::Rng::with_seed(arguments.seed);
    let mut optimizer = AdamWConfig::new().init();

    let style = ProgressStyle::with_template("{bar:30} {pos}/{len}  {msg}  {eta} left")?;
    let progress = ProgressBar::new(steps as u64).with_style(style);
    for step in 1..=steps {
        let start = Instant::now();
        let windows: Vec<&[u8]> =
            (0..batch).map(|_| &text[random.usize(..text.len() - context)..][..=context]).collect();
        let loss;
        (model, loss) = model.learn(&windows, &mut optimizer, arguments.learning_rate, &device);

        let status =
            format!("loss {loss:.4}  {:.0} tokens/s", (batch * context) as f64 / start.elapsed().as_secs_f64());
        if step == 1 || step == steps || step.is_multiple_of(steps.div_ceil(10)) {
            progress.suspend(|| println!("step {step:>4}  {status}"));
        }
        progress.set_message(status);
        progress.inc(1);
    }
    progress.finish_and_clear();

    let sample = generate(&model.valid(), &text[..context], arguments.sample, &mut random, &device.without_autodiff());
    println!("\n{}\n\n{}", String::from_utf8_lossy(&sample), burn_tile::report());
    Ok(())
}

/// Continues `prompt`. The window keeps its length, so every step has the same shapes.
fn generate(
    model: &impl LanguageModel,
    prompt: &[u8],
    count: usize,
    random: &mut fastrand::Rng,
    device: &Device,
) -> Vec<u8> {
    const TEMPERATURE: f32 = 0.7;
    let mut text = prompt.to_vec();
    for written in 0..count {
        let logits = model.logits(byte_tensor([&text[written..]].into_iter(), device)).into_data();
        let last = logits.iter::<f32>().skip((prompt.len() - 1) * VOCABULARY);
        // The largest logit after Gumbel noise is a draw from their softmax.
        let noisy = last.map(|logit| logit / TEMPERATURE - (-random.f32().ln()).ln());
        text.extend((0..=u8::MAX).zip(noisy).max_by(|a, b| a.1.total_cmp(&b.1)).map(|(byte, _)| byte));
    }
    text.split_off(prompt.len())
}
