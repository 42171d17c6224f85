use std::fs;
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use burn::prelude::*;

use crate::engine::finetuning::{Checkpoint, Finetuning, windows};
use crate::engine::pretrained::Pretrained;

#[derive(clap::Args)]
pub struct Options {
    /// UTF-8 text to train on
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
    #[arg(long, default_value_t = 5e-5)]
    learning_rate: f64,
    /// Seeds the choice of windows
    #[arg(long, default_value_t = 0)]
    seed: u64,
}

static INTERRUPTED: AtomicBool = AtomicBool::new(false);

pub fn run(model: &str, options: &Options) -> Result<()> {
    let Options { data, checkpoint: folder, .. } = options;
    let (steps, batch, context) = (options.steps.get(), options.batch.get(), options.context.get());
    let rate = options.learning_rate;
    ensure!(rate.is_finite() && rate > 0.0, "--learning-rate is {rate}, not a positive number");
    let text = fs::read_to_string(data).with_context(|| format!("cannot read {}", data.display()))?;
    let pretrained = Pretrained::find(model)?;
    let (text, limit) = (pretrained.encode(&text)?, pretrained.config.n_positions);
    ensure!(context <= limit, "--context {context} passes the model's {limit} positions");
    let (name, length) = (data.display(), text.len());
    ensure!(length > context, "{name} has {length} tokens, and --context {context} needs more than {context}");
    fs::create_dir_all(folder).with_context(|| format!("cannot create {}", folder.display()))?;

    let device = Device::default().autodiff();
    let mut training = match Checkpoint::latest(folder)? {
        Some(found) if found.step >= steps => {
            println!("{} has already reached --steps {steps}", found.path.display());
            return Ok(());
        }
        Some(found) => {
            println!("going on from {}", found.path.display());
            found.resume(&pretrained, &device)?
        }
        None => Finetuning::new(pretrained.load(&device)?),
    };
    ctrlc::set_handler(|| match INTERRUPTED.swap(true, Ordering::Relaxed) {
        false => eprintln!("saving after this step; Ctrl-C again stops at once"),
        true => std::process::exit(130),
    })?;

    loop {
        let (start, chosen) = (Instant::now(), windows(&text, [batch, context], options.seed, training.step));
        let loss;
        (training, loss) = training.learn(&chosen, rate, &device)?;
        device.sync()?;
        let (step, speed) = (training.step, (batch * context) as f64 / start.elapsed().as_secs_f64());
        println!("step {step:>4}  loss {loss:.4}  {speed:.0} tokens/s");
        let is_last = step == steps || INTERRUPTED.load(Ordering::Relaxed);
        if is_last || step.is_multiple_of(options.save_every.get()) {
            training
                .save(folder, &pretrained)
                .with_context(|| format!("cannot save step {step} in {}", folder.display()))?;
            println!("saved step {step} in {}", folder.display());
        }
        if is_last {
            return Ok(());
        }
    }
}
