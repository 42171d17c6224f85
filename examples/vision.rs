//! Trains a small CNN on tile kernels. The model is stock Burn, and `install` the only change to its training.
//! Its evaluation is replayed as a graph.

use std::num::{NonZeroU32, NonZeroUsize};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use burn::optim::AdamWConfig;
use burn::prelude::*;
use burn_tile::Replay;
use burn_tile_examples::cnn::Cnn;
use burn_tile_examples::flags;
use burn_tile_examples::footprint::Footprint;
use burn_tile_examples::pictures::{self, Picture};
use burn_tile_examples::trainer::Trainer;
use clap::Parser;
use image::ImageFormat;
use walkdir::WalkDir;

const DRAWN_PICTURES: usize = 2400;

/// Trains a small CNN on tile kernels. BURN_TILE=off runs it on stock Burn.
#[derive(Parser)]
#[command(allow_negative_numbers = true)]
struct Arguments {
    /// A folder with a folder of BMP, GIF, JPEG, PNG, PNM, TIFF or WebP images for each class [default: drawn shapes]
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
    #[arg(long, default_value_t = 1e-2, value_parser = flags::learning_rate, allow_hyphen_values = true)]
    learning_rate: f64,
    /// Seeds the weights, the drawings, the split and the batches
    #[arg(long, default_value_t = 0)]
    seed: u64,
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

    let device = Device::default().autodiff();
    ensure_fits(arguments, &device)?;
    let mut random = fastrand::Rng::with_seed(arguments.seed);
    let pictures = match &arguments.data {
        Some(folder) => pictures::read(folder, arguments.side.get())?,
        None => pictures::draw(DRAWN_PICTURES, arguments.side.get(), &mut random),
    };
    let [training, held_out] = pictures.split(&mut random);
    println!("{} images to train on, {} held out: {}", training.len(), held_out.len(), pictures.classes.join(", "));

    device.seed(arguments.seed);
    let (steps, batch) = (arguments.steps.get(), arguments.batch.get());
    let (model, mut optimizer) = (Cnn::new(pictures.classes.len(), &device), AdamWConfig::new().init());
    let learn = |model: Cnn, step: usize| {
        let chosen: Vec<&Picture> = (0..batch).map(|_| training[random.usize(..training.len())]).collect();
        let (images, labels) = pictures::batch(&chosen, &device);
        model.learn(images, labels, &mut optimizer, arguments.learning_rate * (steps + 1 - step) as f64 / steps as f64)
    };
    let model = arguments.trainer.train(model, steps, (batch, "images"), &device, learn)?.valid();

    let device = device.without_autodiff();
    let mut count_right = Replay::new(|(images, labels): (Tensor<4>, Tensor<1, Int>)| {
        model.logits(images).argmax(1).squeeze_dim::<1>(1).equal(labels).float().sum()
    });
    let mut right = 0;
    for chunk in held_out.chunks(batch) {
        right += count_right.call(pictures::batch(chunk, &device))?.into_scalar::<f32>() as usize;
    }
    let accuracy = 100.0 * right as f64 / held_out.len() as f64;
    println!("held-out accuracy {accuracy:.1}% ({right} of {})\n\n{}", held_out.len(), burn_tile::report());
    Ok(())
}

fn ensure_fits(&Arguments { ref data, batch, side, .. }: &Arguments, device: &Device) -> Result<()> {
    let (images, picture) = (batch.get() as f64, 3.0 * f64::from(side.get()).powi(2));
    let outputs = Cnn::cells(side.get()).map(|cells| images * cells);
    let step = Footprint {
        largest_tensor: outputs.into_iter().fold(0.0, f64::max),
        // The gradients need each output before its norm, after it, and after its ReLU.
        on_each_device: 3.0 * outputs.iter().sum::<f64>(),
        on_host: images * picture,
    };
    step.ensure_fits(&format!("--batch {batch} --side {side}"), std::slice::from_ref(device))?;
    let count = data.as_ref().map_or(DRAWN_PICTURES, |folder| {
        WalkDir::new(folder).into_iter().flatten().filter(|it| ImageFormat::from_path(it.path()).is_ok()).count()
    });
    Footprint::on_host(count as f64 * picture).ensure_fits(&format!("{count} pictures at --side {side}"), &[])
}
