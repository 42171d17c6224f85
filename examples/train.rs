//! Trains a small byte-level GPT on tile kernels. The model is stock Burn, and `install` the only
//! change; `--fused` runs the same weights on the fused modules.

#[path = "common/corpus.rs"]
mod corpus;
#[path = "common/devices/mod.rs"]
mod devices;
#[path = "common/flags.rs"]
mod flags;
#[path = "common/footprint/mod.rs"]
mod footprint;
#[path = "common/gpt/mod.rs"]
mod gpt;
#[path = "common/learner/mod.rs"]
mod learner;
#[path = "common/runs/mod.rs"]
mod runs;
#[path = "common/text.rs"]
mod text;
#[path = "common/trainer/mod.rs"]
mod trainer;

use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Result, ensure};
use burn::optim::AdamWConfig;
use burn::prelude::*;
use clap::Parser;
use footprint::Footprint;
use footprint::transformer::Transformer;
use gpt::fused::FusedGpt;
use gpt::{GptConfig, LanguageModel, VOCABULARY, byte_tensor};
use learner::{Course, Student};
use trainer::Trainer;

/// Trains a small byte-level GPT on tile kernels. BURN_TILE=off runs it on stock Burn.
#[derive(Parser)]
#[command(allow_negative_numbers = true)]
struct Arguments {
    /// Text to train on, byte by byte [default: Alice's Adventures in Wonderland]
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
    #[arg(long, default_value = "600")]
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
    #[arg(long, default_value_t = 5e-3, value_parser = flags::learning_rate, allow_hyphen_values = true)]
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
    ensure!(can_compare || !arguments.trainer.profiles(), "--profile takes one local device, and no --learner");
    let fused = arguments.fused && !arguments.trainer.is_baseline();
    let devices: Vec<Device> = devices::open(&arguments.device)?.into_iter().map(Device::autodiff).collect();
    for (device, _) in devices.iter().zip(remote).filter(|(_, is_remote)| fused && *is_remote) {
        burn_tile::ops::remote::attach(device)?;
    }

    // Drawn on the host and all at once, the weights depend on neither the device nor `--fused`.
    let (config, host) = (GptConfig::new(context, width, heads, arguments.layers.get()), Device::flex());
    ensure_fits(arguments, &devices, fused, !is_plain)?;
    host.seed(arguments.seed);
    let weights = config.init(&host).into_record();
    match fused {
        true => train(FusedGpt::new(&config, &devices[0]).load_record(weights), &config, &text, arguments, devices),
        false => train(config.init(&devices[0]).load_record(weights), &config, &text, arguments, devices),
    }
}

fn ensure_fits(arguments: &Arguments, devices: &[Device], fused: bool, is_learner: bool) -> Result<()> {
    let &Arguments { steps, batch, context, width, heads, layers, sample, .. } = arguments;
    let mut flags = format!("--batch {batch} --context {context} --width {width} --heads {heads} --layers {layers}");
    let [steps, batch, context, width, heads, layers] = [steps, batch, context, width, heads, layers].map(usize::from);
    let inner = width.saturating_mul(4);
    let model = Transformer { vocabulary: VOCABULARY, width, inner, heads, layers, keeps_logits: !fused };
    let mut footprint = model.footprint(batch, context);
    if is_learner {
        // It holds where each window of an epoch starts, in eight bytes.
        footprint.on_host += 2.0 * steps as f64 * batch as f64 * devices.len() as f64;
        flags += &format!(" --steps {steps}");
    }
    footprint.ensure_fits(&flags, devices)?;
    Footprint::on_host(sample as f64 / 4.0).ensure_fits(&format!("--sample {sample}"), &[])
}

fn train(
    model: impl LanguageModel + Student,
    config: &GptConfig,
    text: &[u8],
    arguments: &Arguments,
    devices: Vec<Device>,
) -> Result<()> {
    let (steps, batch, context) = (arguments.steps.get(), arguments.batch.get(), arguments.context.get());
    let &Arguments { learning_rate, seed, .. } = arguments;
    let (mut random, device) = (fastrand::Rng::with_seed(seed), devices[0].clone());

    let model = if arguments.learner.is_some() || devices.len() > 1 {
        let (text_name, epochs) = (&corpus::name(arguments.data.as_deref()), arguments.epochs.get());
        let course = Course { text, text_name, config, batch, steps, epochs, learning_rate, seed };
        let scratch = tempfile::tempdir()?;
        course.fit(model, devices, arguments.learner.as_deref().unwrap_or(scratch.path()), |it| it)?
    } else {
        let mut optimizer = AdamWConfig::new().init();
        arguments.trainer.train(model, steps, (batch * context, "tokens"), &device, |model, _| {
            let windows: Vec<&[u8]> =
                (0..batch).map(|_| &text[random.usize(..text.len() - context)..][..=context]).collect();
            model.learn(&windows, &mut optimizer, learning_rate, &device)
        })?
    };

    let (model, device) = (model.valid(), device.without_autodiff());
    // No loss has yet seen the last step's weights.
    let logits = model.logits(byte_tensor([&text[..context]].into_iter(), &device)).into_data();
    ensure!(logits.iter().all(f32::is_finite), "training diverged; try a lower --learning-rate");
    let sample = generate(&model, &text[..context], arguments.sample, &mut random, &device);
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
