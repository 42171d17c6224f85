//! The `finetune` command of the GPT-2 example.

use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use burn::prelude::*;

use super::checkpoint::Checkpoint;
use super::config::Gpt2Config;
use super::finetuning::{Finetuning, windows};
use super::pretrained::PretrainedGpt2;
use crate::footprint::transformer::Transformer;
use crate::mixed::{self, Mixed};
use crate::quantization::Bits;
use crate::runs::{Interrupt, RunFolder, SavedStep};
use crate::{flags, text};

#[derive(clap::Args)]
#[command(allow_negative_numbers = true)]
pub struct Options {
    /// Text to train on: UTF-8, or UTF-16 with a byte-order mark
    #[arg(long, value_name = "FILE")]
    data: PathBuf,
    /// Where the latest checkpoint is kept, and taken from if there is one
    #[arg(long, value_name = "FOLDER", default_value = "gpt2-checkpoint")]
    checkpoint: PathBuf,
    /// The step to stop at, counting those of the checkpoint
    #[arg(long, default_value = "100")]
    steps: NonZeroUsize,
    /// Steps between checkpoints
    #[arg(long, default_value = "25")]
    save_every: NonZeroUsize,
    /// Windows in a step
    #[arg(long, default_value = "4")]
    batch: NonZeroUsize,
    /// Tokens in a window
    #[arg(long, default_value = "128")]
    context: NonZeroUsize,
    /// AdamW's learning rate
    #[arg(long, default_value_t = 5e-5, value_parser = flags::learning_rate, allow_hyphen_values = true)]
    learning_rate: f64,
    /// Seeds the choice of windows
    #[arg(long, default_value_t = 0)]
    seed: u64,
    /// Freeze the model with its blocks quantized, and train low-rank adapters beside them
    #[arg(long)]
    quantize: Option<Bits>,
    /// Keep activations in this type, and weights in f32
    #[arg(long, value_name = "TYPE")]
    mixed: Option<Mixed>,
}

pub fn run(model: &str, options: &Options) -> Result<()> {
    let (steps, batch, context) = (options.steps.get(), options.batch.get(), options.context.get());
    let (name, text) = (options.data.display().to_string(), text::read(&options.data)?);
    let (pretrained, device) = (PretrainedGpt2::find(model)?, Device::default().autodiff());
    ensure_fits(&pretrained.config, batch, context, &device)?;
    mixed::ensure_supported(options.mixed, &device)?;
    options.quantize.map_or(Ok(()), |_| pretrained.config.ensure_quantizable())?;
    let folder = RunFolder::open(&options.checkpoint)?;
    let tokens = pretrained.encode(&text)?;
    drop(text);
    let length = tokens.len();
    ensure!(length > context, "{name} has {length} tokens, and --context {context} needs more than {context}");

    let (origin, latest) = (pretrained.origin(&name, &tokens)?, Checkpoint::latest(folder.path())?);
    SavedStep::ensure_room(&folder, latest.as_ref().map_or(0, |it| it.step).saturating_add(1)..=steps)?;
    let mut training = match (latest, options.quantize) {
        (Some(found), bits) => {
            let (path, began) = (found.path.display(), found.bits(&pretrained)?);
            let flag = began.map_or("no --quantize".into(), |it| format!("--quantize {it}"));
            ensure!(began == bits, "{path} began with {flag}; use another folder for a new run");
            let resumed = found.resume(&pretrained, &origin, options.mixed, &device)?;
            if found.step >= steps {
                println!("nothing was trained: {} has already reached --steps {steps}", found.path.display());
                return Ok(());
            }
            println!("going on from {}", found.path.display());
            resumed
        }
        (None, Some(bits)) => {
            let model =
                pretrained.load(&device)?.quantized_and_scored(bits, (&name, &tokens), &pretrained.config, &device)?;
            Finetuning::of_adapters(model, bits, options.mixed)
        }
        (None, None) => Finetuning::new(pretrained.load(&device)?, options.mixed),
    };
    let interrupt = Interrupt::catch()?;

    loop {
        let (start, chosen) = (Instant::now(), windows(&tokens, [batch, context], options.seed, training.step));
        let loss;
        (training, loss) = training.learn(&chosen, options.learning_rate, &device)?;
        device.sync()?;
        let (step, speed) = (training.step, (batch * context) as f64 / start.elapsed().as_secs_f64());
        println!("step {step:>4}  loss {loss:.4}  {speed:.0} tokens/s");
        let is_last = step == steps || interrupt.has_come();
        if is_last || step.is_multiple_of(options.save_every.get()) {
            training.ensure_sound(&chosen, &device)?;
            Checkpoint::save(&training, &folder, &pretrained, &origin)
                .with_context(|| format!("cannot save step {step} in {}", folder.path().display()))?;
            println!("saved step {step} in {}", folder.path().display());
            training.optimizer.print_scaling();
        }
        if is_last && options.quantize.is_some() {
            eprintln!(
                "perplexity on {name}: {:.2} with the adapters",
                training.model.perplexity(&tokens, &pretrained.config, &device)?
            );
        }
        if is_last {
            return Ok(());
        }
    }
}

fn ensure_fits(config: &Gpt2Config, batch: usize, context: usize, device: &Device) -> Result<()> {
    let &Gpt2Config { vocab_size: vocabulary, n_positions, n_embd: width, n_head: heads, n_layer: layers, .. } = config;
    ensure!(context <= n_positions, "--context {context} passes the model's {n_positions} positions");
    let model = Transformer { vocabulary, width, inner: config.inner(), heads, layers, keeps_logits: false };
    let flags = format!("this --model with --batch {batch} --context {context}");
    model.footprint(batch, context).ensure_fits(&flags, std::slice::from_ref(device))
}
