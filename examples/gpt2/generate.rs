use std::io::Write;
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use burn::prelude::*;
use burn_tile_examples::gpt2::checkpoint::Checkpoint;
use burn_tile_examples::gpt2::decoder::Decoder;
use burn_tile_examples::gpt2::model::{Gpt2, Layer};
use burn_tile_examples::gpt2::pretrained::PretrainedGpt2;
use burn_tile_examples::pace::print_pace;
use burn_tile_examples::quantization::Bits;
use burn_tile_examples::sampling::Sampling;
use burn_tile_examples::{BOOK, flags};

#[derive(clap::Args)]
#[command(allow_negative_numbers = true)]
pub struct Options {
    /// The text to continue
    #[arg(
        long,
        default_value = "The quick brown fox jumps over the lazy dog. In a small town, two mathematicians argued about"
    )]
    prompt: String,
    /// The most tokens to add
    #[arg(long, default_value = "40")]
    tokens: NonZeroUsize,
    /// 0 takes the likeliest token, and more draws from a flatter distribution
    #[arg(long, default_value_t = 0.0, value_parser = flags::temperature, allow_hyphen_values = true)]
    temperature: f32,
    /// Seeds the draws
    #[arg(long, default_value_t = 0)]
    seed: u64,
    /// Take the weights that `finetune` left here
    #[arg(long, value_name = "FOLDER")]
    checkpoint: Option<PathBuf>,
    /// Quantize the weights of the blocks, and print the perplexity beside that in f32
    #[arg(long)]
    quantize: Option<Bits>,
}

pub fn run(model: &str, options: &Options) -> Result<()> {
    let (pretrained, device) = (PretrainedGpt2::find(model)?, Device::default());
    let next = pretrained.encode(&options.prompt)?;
    let (given, count, limit) = (next.len(), options.tokens.get(), pretrained.config.n_positions);
    ensure!(given > 0, "--prompt is empty");
    ensure!(given.saturating_add(count) <= limit, "{given} tokens of prompt and {count} more pass the model's {limit}");
    options.quantize.map_or(Ok(()), |_| pretrained.config.ensure_quantizable())?;
    let latest = |folder: &PathBuf| {
        Checkpoint::latest(folder)?.with_context(|| format!("{} has no checkpoint", folder.display()))
    };
    let (model, stored_bits) = match options.checkpoint.as_ref().map(latest).transpose()? {
        Some(checkpoint) => (checkpoint.load(&pretrained, &device)?, checkpoint.bits(&pretrained)?),
        None => (pretrained.load(&device)?, None),
    };
    match (stored_bits, options.quantize) {
        (None, None) => continue_prompt(&model.packed(), next, &pretrained, options, &device),
        (None, Some(bits)) => {
            let text = ("the built-in book", &pretrained.encode(BOOK)?[..]);
            let model = model.quantized_and_scored(bits, text, &pretrained.config, &device)?;
            continue_prompt(&model, next, &pretrained, options, &device)
        }
        (Some(stored), bits) => {
            ensure!(bits.is_none_or(|it| it == stored), "the checkpoint is already quantized, to {stored}");
            continue_prompt(&model, next, &pretrained, options, &device)
        }
    }
}

fn continue_prompt<L: Layer>(
    model: &Gpt2<L>,
    mut next: Vec<u32>,
    pretrained: &PretrainedGpt2,
    options: &Options,
    device: &Device,
) -> Result<()> {
    let (start, count) = (Instant::now(), options.tokens.get());
    let (mut decoder, mut speak) = (Decoder::new(model, next.len() + count, device), pretrained.speaker());
    let (mut random, mut output) = (fastrand::Rng::with_seed(options.seed), std::io::stdout());
    let (sampling, mut times) = (Sampling { temperature: options.temperature, ..Default::default() }, Vec::new());
    write!(output, "{}", options.prompt)?;
    while times.len() < count {
        output.flush()?;
        next = vec![sampling.draw(&decoder.feed(&next)?, &[], &mut random)];
        times.push(start.elapsed().as_secs_f64());
        if pretrained.config.end_tokens().contains(&next[0]) {
            break;
        }
        write!(output, "{}", speak(next[0])?)?;
    }
    writeln!(output)?;
    print_pace(&times);
    Ok(())
}
