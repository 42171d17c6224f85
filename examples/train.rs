//! Trains a small byte-level GPT on tile kernels. The model is stock Burn, and `install` the only
//! change; `--fused` runs the same weights on the fused modules.

mod corpus;
mod devices;
mod gpt;
mod learner;
mod trainer;

use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use burn::optim::AdamWConfig;
use burn::prelude::*;
use clap::Parser;
use gpt::fused::FusedGpt;
use gpt::{GptConfig, LanguageModel, VOCABULARY, byte_tensor};
use learner::{Course, Student};
use trainer::Trainer;

/// Trains a small byte-level GPT on tile kernels. BURN_TILE=off runs it on stock Burn.
#[derive(Parser)]
struct Arguments {
    /// Text to train on, taken as bytes [default: this crate's source]
    #[arg(long, value_name = "FILE")]
    data: Option<PathBuf>,
    /// Use the fused modules of burn_tile::nn, from the same initial weights
    #[arg(long)]
    fused: bool,
    #[arg(long, help = devices::HELP)]
    device: Vec<String>,
    /// Train under Burn's Learner, as several devices always do, with its logs and checkpoints here
    #[arg(long, value_name = "FOLDER")]
    learner: Option<PathBuf>,
    /// The epoch of --steps that the Learner stops at. It goes on from its latest checkpoint
    #[arg(long, default_value = "1", requires = "learner")]
    epochs: NonZeroUsize,
    /// Optimiser steps
    #[arg(long, default_value = "200")]
    steps: NonZeroUsize,
    /// Windows that each device takes in a step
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
    #[command(flatten)]
    trainer: Trainer,
}

fn main() -> ExitCode {
    let arguments = Arguments::parse();
    arguments.trainer.main(|| run(&arguments))
}

fn run(arguments: &Arguments) -> Result<()> {
    burn_tile::install()?;

    let (context, width, heads) = (arguments.context.get(), arguments.width.get(), arguments.heads.get());
    ensure!(width.is_multiple_of(heads), "--width {width} is not a multiple of --heads {heads}");
    let text = corpus::read(arguments.data.as_deref(), context)?;

    let is_plain = arguments.learner.is_none() && arguments.device.len() < 2;
    let remote: Vec<bool> = arguments.device.iter().map(|name| name.starts_with("ws://")).collect();
    let can_compare = is_plain && !remote.contains(&true);
    ensure!(can_compare || !arguments.trainer.compares(), "--compare takes one local device, and no --learner");
    let fused = arguments.fused && !arguments.trainer.is_baseline();
    let devices: Vec<Device> = devices::open(&arguments.device)?.into_iter().map(Device::autodiff).collect();
    for (device, _) in devices.iter().zip(remote).filter(|(_, is_remote)| fused && *is_remote) {
        burn_tile::ops::remote::attach(device)?;
    }

    // Drawn on the host and all at once, the weights depend on neither the device nor `--fused`.
    let (config, host) = (GptConfig::new(context, width, heads, arguments.layers.get()), Device::flex());
    if let Some(folder) = &arguments.learner {
        claim(folder, &config).with_context(|| format!("cannot use {}", folder.display()))?;
    }
    host.seed(arguments.seed);
    let weights = config.init(&host).into_record();
    match fused {
        true => train(FusedGpt::new(&config, &devices[0]).load_record(weights), &text, arguments, devices),
        false => train(config.init(&devices[0]).load_record(weights), &text, arguments, devices),
    }
}

/// Keeps a folder's checkpoints to one shape of model. Another count of heads would load without complaint.
fn claim(folder: &Path, config: &GptConfig) -> Result<()> {
    let (path, wanted) = (folder.join("model.json"), serde_json::to_string(config)?);
    if folder.join("checkpoint").exists() {
        let found = std::fs::read_to_string(path).context("it has checkpoints, and no model.json")?;
        ensure!(found == wanted, "its checkpoints are of {found}, and the arguments ask for {wanted}");
        return Ok(());
    }
    std::fs::create_dir_all(folder)?;
    Ok(std::fs::write(path, wanted)?)
}

fn train(model: impl LanguageModel + Student, text: &[u8], arguments: &Arguments, devices: Vec<Device>) -> Result<()> {
    let (steps, batch, context) = (arguments.steps.get(), arguments.batch.get(), arguments.context.get());
    let &Arguments { learning_rate, seed, .. } = arguments;
    let (mut random, device) = (fastrand::Rng::with_seed(seed), devices[0].clone());

    let model = if arguments.learner.is_some() || devices.len() > 1 {
        let course = Course { text, context, batch, steps, epochs: arguments.epochs.get(), learning_rate, seed };
        let scratch = tempfile::tempdir()?;
        let model = course.fit(model, devices, arguments.learner.as_deref().unwrap_or(scratch.path()), |it| it)?;
        let logits =
            model.valid().logits(byte_tensor([&text[..context]].into_iter(), &device.clone().without_autodiff()));
        ensure!(logits.sum().into_scalar::<f32>().is_finite(), "training diverged; try a lower --learning-rate");
        model
    } else {
        let mut optimizer = AdamWConfig::new().init();
        arguments.trainer.train(model, steps, (batch * context, "tokens"), &device, |model, _| {
            let windows: Vec<&[u8]> =
                (0..batch).map(|_| &text[random.usize(..text.len() - context)..][..=context]).collect();
            model.learn(&windows, &mut optimizer, learning_rate, &device)
        })?
    };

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
