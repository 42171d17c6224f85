//! Trains a small CNN on tile kernels. The model is stock Burn, and `install` the only change.

mod cnn;
mod pictures;

use std::num::{NonZeroU32, NonZeroUsize};
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Instant;

use anyhow::Result;
use burn::optim::AdamWConfig;
use burn::prelude::*;
use clap::Parser;
use cnn::Cnn;
use indicatif::{ProgressBar, ProgressStyle};
use pictures::Picture;

const DRAWN_PICTURES: usize = 2400;

/// Trains a small CNN on tile kernels. BURN_TILE=off runs it on stock Burn.
#[derive(Parser)]
struct Arguments {
    /// A folder with a folder of BMP, JPEG or PNG images for each class [default: drawn shapes]
    #[arg(long, value_name = "FOLDER")]
    data: Option<PathBuf>,
    /// Optimiser steps
    #[arg(long, default_value = "150")]
    steps: NonZeroUsize,
    /// Images in a step
    #[arg(long, default_value = "32")]
    batch: NonZeroUsize,
    /// Images are scaled to this many pixels square
    #[arg(long, default_value = "32")]
    side: NonZeroU32,
    /// AdamW's learning rate at the first step; it falls to zero
    #[arg(long, default_value_t = 1e-2)]
    learning_rate: f64,
    /// Seeds the weights, the drawings, the split and the batches
    #[arg(long, default_value_t = 0)]
    seed: u64,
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

    let mut random = fastrand::Rng::with_seed(arguments.seed);
    let pictures = match &arguments.data {
        Some(folder) => pictures::read(folder, arguments.side.get())?,
        None => pictures::draw(DRAWN_PICTURES, arguments.side.get(), &mut random),
    };
    let [training, held_out] = pictures.split(&mut random);
    println!("{} images to train on, {} held out: {}", training.len(), held_out.len(), pictures.classes.join(", "));

    let device = Device::default().autodiff();
    device.seed(arguments.seed);
    let model = train(Cnn::new(pictures.classes.len(), &device), &training, arguments, &mut random, &device)?.valid();

    let device = device.without_autodiff();
    let count_right = |chunk: &[&Picture]| {
        let (images, labels) = pictures::batch(chunk, &device);
        model.logits(images).argmax(1).squeeze_dim::<1>(1).equal(labels).float().sum().into_scalar::<f32>() as usize
    };
    let right: usize = held_out.chunks(arguments.batch.get()).map(count_right).sum();
    let accuracy = 100.0 * right as f64 / held_out.len() as f64;
    println!("held-out accuracy {accuracy:.1}% ({right} of {})\n\n{}", held_out.len(), burn_tile::report());
    Ok(())
}

fn train(
    mut model: Cnn,
    training: &[&Picture],
    arguments: &Arguments,
    random: &mut fastrand::Rng,
    device: &Device,
) -> Result<Cnn> {
    let (steps, batch) = (arguments.steps.get(), arguments.batch.get());
    let mut optimizer = AdamWConfig::new().init();
    let style = ProgressStyle::with_template("{bar:30} {pos}/{len}  {msg}  {eta} left")?;
    let progress = ProgressBar::new(steps as u64).with_style(style);
    for step in 1..=steps {
        let start = Instant::now();
        let chosen: Vec<&Picture> = (0..batch).map(|_| training[random.usize(..training.len())]).collect();
        let (images, labels) = pictures::batch(&chosen, device);
        let rate = arguments.learning_rate * (steps + 1 - step) as f64 / steps as f64;
        let loss;
        (model, loss) = model.learn(images, labels, &mut optimizer, rate);

        let status = format!("loss {loss:.4}  {:.0} images/s", batch as f64 / start.elapsed().as_secs_f64());
        if step == 1 || step == steps || step.is_multiple_of(steps.div_ceil(10)) {
            progress.suspend(|| println!("step {step:>4}  {status}"));
        }
        progress.set_message(status);
        progress.inc(1);
    }
    progress.finish_and_clear();
    Ok(model)
}
