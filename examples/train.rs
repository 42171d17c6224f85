//! Trains a small byte-level GPT on tile kernels. The model is stock Burn, and `install` the only
//! change; `--fused` runs the same weights on the fused modules.

use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Result, ensure};
use burn::prelude::*;
use burn_tile_examples::footprint::Footprint;
use burn_tile_examples::footprint::transformer::Transformer;
use burn_tile_examples::gpt::fused::FusedGpt;
use burn_tile_examples::gpt::{self, GptConfig, LanguageModel, VOCABULARY, byte_tensor};
use burn_tile_examples::learner::{Course, Strategy, Student};
use burn_tile_examples::mixed::{self, Mixed, Optimizer};
use burn_tile_examples::trainer::Trainer;
use burn_tile_examples::{corpus, devices, flags};
use clap::Parser;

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
    /// Keep activations in this type, and weights in f32. It implies --fused
    #[arg(long, value_name = "TYPE")]
    mixed: Option<Mixed>,
    /// Replace each feed-forward network by this many experts, of which a token takes two. It implies --fused
    #[arg(long, value_parser = clap::value_parser!(u32).range(2..))]
    experts: Option<u32>,
    #[arg(long, help = devices::HELP)]
    device: Vec<String>,
    /// How several devices train one model
    #[arg(long, value_enum, default_value_t)]
    strategy: Strategy,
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
    burn_tile::cache_kernels();
    burn_tile::install()?;

    let (context, width, heads) = (arguments.context.get(), arguments.width.get(), arguments.heads.get());
    ensure!(width.is_multiple_of(heads), "--width {width} is not a multiple of --heads {heads}");
    let text = corpus::read(arguments.data.as_deref(), context)?;

    let is_plain =
        arguments.learner.is_none() && arguments.device.len() < 2 && arguments.strategy == Strategy::default();
    let remote: Vec<bool> = arguments.device.iter().map(|name| name.starts_with("ws://")).collect();
    let can_compare = is_plain && !remote.contains(&true);
    ensure!(can_compare || !arguments.trainer.compares(), "--compare takes one local device, and no --learner");
    ensure!(can_compare || !arguments.trainer.profiles(), "--profile takes one local device, and no --learner");
    let has_extras = arguments.mixed.is_some() || arguments.experts.is_some();
    ensure!(is_plain || !has_extras, "--mixed and --experts take one device, and no --learner");
    ensure!(
        arguments.experts.is_none() || !arguments.trainer.compares(),
        "--compare takes no --experts, which Burn has no module for"
    );
    let is_baseline = arguments.trainer.is_baseline();
    let (fused, mixed) = ((arguments.fused || has_extras) && !is_baseline, arguments.mixed.filter(|_| !is_baseline));
    let devices: Vec<Device> = devices::open(&arguments.device)?.into_iter().map(Device::autodiff).collect();
    for (device, _) in devices.iter().zip(remote).filter(|(_, is_remote)| fused && *is_remote) {
        burn_tile::ops::remote::attach(device)?;
    }

    // Drawn on the host and all at once, the weights depend on neither the device nor `--fused`.
    let (config, host) = (GptConfig::new(context, width, heads, arguments.layers.get()), Device::flex());
    ensure_fits(arguments, &devices, fused, !is_plain)?;
    mixed::ensure_supported(mixed, &devices[0])?;
    host.seed(arguments.seed);
    let (lesson, activations) = (Lesson { config: &config, text: &text, arguments, mixed }, mixed::activations(mixed));
    if let Some(count) = arguments.experts {
        let weights = config.init_with_experts(count as usize, &host)?.into_record();
        let model = config.init_with_experts(count as usize, &devices[0])?.load_record(weights);
        return lesson.alone(model.with_activations(activations), &devices[0]);
    }
    let model = config.init(&devices[0]).load_record(config.init(&host).into_record());
    match (fused, is_plain) {
        (true, true) => lesson.alone(FusedGpt::from(model).with_activations(activations), &devices[0]),
        (true, false) => lesson.under_learner(FusedGpt::from(model), devices),
        (false, true) => lesson.alone(model, &devices[0]),
        (false, false) => lesson.under_learner(model, devices),
    }
}

fn ensure_fits(arguments: &Arguments, devices: &[Device], fused: bool, is_learner: bool) -> Result<()> {
    let &Arguments { steps, batch, context, width, heads, layers, sample, .. } = arguments;
    let mut flags = format!("--batch {batch} --context {context} --width {width} --heads {heads} --layers {layers}");
    let [steps, batch, context, width, heads, layers] = [steps, batch, context, width, heads, layers].map(usize::from);
    let inner = width.saturating_mul(4);
    let model = Transformer { vocabulary: VOCABULARY, width, inner, heads, layers, keeps_logits: !fused };
    let mut footprint = model.footprint(batch, context);
    if let Some(experts) = arguments.experts {
        // Each has three layers, and each weight a gradient and two moments.
        let matrix = f64::from(experts) * 2.0 * width as f64 * width as f64;
        footprint.largest_tensor = footprint.largest_tensor.max(matrix);
        footprint.on_each_device += 12.0 * layers as f64 * matrix;
        flags += &format!(" --experts {experts}");
    }
    if is_learner {
        // It holds where each window of an epoch starts, in eight bytes.
        footprint.on_host += 2.0 * steps as f64 * batch as f64 * devices.len() as f64;
        flags += &format!(" --steps {steps}");
    }
    footprint.ensure_fits(&flags, devices)?;
    Footprint::on_host(sample as f64 / 4.0).ensure_fits(&format!("--sample {sample}"), &[])
}

struct Lesson<'a> {
    config: &'a GptConfig,
    text: &'a [u8],
    arguments: &'a Arguments,
    mixed: Option<Mixed>,
}

impl Lesson<'_> {
    fn alone(&self, model: impl LanguageModel, device: &Device) -> Result<()> {
        let (&Self { text, arguments, .. }, context) = (self, self.config.context);
        let (steps, batch, mut random) =
            (arguments.steps.get(), arguments.batch.get(), fastrand::Rng::with_seed(arguments.seed));
        let mut optimizer = Optimizer::new(self.mixed, device);
        let model = arguments.trainer.train(model, steps, (batch * context, "tokens"), device, |model, _| {
            let windows: Vec<&[u8]> =
                (0..batch).map(|_| &text[random.usize(..text.len() - context)..][..=context]).collect();
            gpt::learn(model, &windows, &mut optimizer, arguments.learning_rate, device)
        })?;
        optimizer.print_scaling();
        self.show(&model, &mut random, device)
    }

    fn under_learner(&self, model: impl LanguageModel + Student, devices: Vec<Device>) -> Result<()> {
        let (&Self { config, text, arguments, .. }, device) = (self, devices[0].clone());
        let &Arguments { learning_rate, seed, strategy, .. } = arguments;
        let [batch, steps, epochs] = [arguments.batch, arguments.steps, arguments.epochs].map(usize::from);
        let (text_name, scratch) = (&corpus::name(arguments.data.as_deref()), tempfile::tempdir()?);
        let course = Course { text, text_name, config, batch, steps, epochs, learning_rate, seed, strategy };
        let model = course.fit(model, devices, arguments.learner.as_deref().unwrap_or(scratch.path()), |it| it)?;
        self.show(&model, &mut fastrand::Rng::with_seed(seed), &device)
    }

    fn show(&self, model: &impl LanguageModel, random: &mut fastrand::Rng, device: &Device) -> Result<()> {
        let (model, device, prompt) =
            (model.valid(), device.clone().without_autodiff(), &self.text[..self.config.context]);
        // No loss has yet seen the last step's weights.
        let logits = model.logits(byte_tensor([prompt].into_iter(), &device)).into_data();
        ensure!(logits.iter().all(f32::is_finite), "training diverged; try a lower --learning-rate");
        let sample = generate(&model, prompt, self.arguments.sample, random, &device);
        println!("\n{}\n\n{}", String::from_utf8_lossy(&sample), burn_tile::report());
        Ok(())
    }
}

/// Continues `prompt`. The window keeps its length, so every step has the same shapes.
fn generate(
    model: &impl LanguageModel,
    prompt: &[u8],
    count: usize,
    random: &mut fastrand::Rng,
    device: &Device,
) -> Vec<u8> {
    let mut text = prompt.to_vec();
    for written in 0..count {
        let logits = model.logits(byte_tensor([&text[written..]].into_iter(), device)).into_data();
        text.push(gpt::draw_next(&logits, random));
    }
    text.split_off(prompt.len())
}
