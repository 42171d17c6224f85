//! The fine-tuning example: LoRA adapters for a chat model.

pub mod chats;
mod checkpoint;
pub mod examples;
mod options;
mod origin;
pub mod training;

use std::collections::BTreeSet;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use burn::prelude::*;
use indicatif::ProgressBar;
pub use options::Options;

use self::checkpoint::History;
use self::examples::{Example, Split};
use self::training::Training;
use crate::footprint::Footprint;
use crate::llama::adapter::{Adapter, Size};
use crate::llama::chat::Chat;
use crate::llama::config::LlamaConfig;
use crate::llama::pretrained::{PretrainedLlama, is_gguf};
use crate::llama::projection::Projection;
use crate::llama::sources;
use crate::llama::storage::Storage;
use crate::mixed;
use crate::runs::{Interrupt, RunFolder};
use crate::trainer::progress_bar;

/// A step's examples are listed on the host.
const MOST_IN_A_STEP: usize = 1 << 20;

pub fn run(options: &Options) -> Result<()> {
    let (chats, device, steps) = (chats::read(&options.data)?, Device::default().autodiff(), options.steps.get());
    let model = sources::model(options.model.as_deref(), options.adapter.as_deref())?;
    let tokenizer = sources::tokenizer(options.tokenizer.as_deref(), options.adapter.as_deref())?;
    ensure!(!is_gguf(&model), "--model {model} is a file, and training takes a folder or a name on the hub");
    // `transformers` too would take that folder for the adapter from then on.
    ensure!(
        !options.out.join("config.json").exists(),
        "--out {} holds a model; use another folder",
        options.out.display()
    );
    mixed::ensure_supported(options.mixed, &device)?;
    let floats = Storage::of_floats(mixed::activations(options.mixed)).expect("weights have these types too");
    let pretrained =
        PretrainedLlama::find(&model, tokenizer, options.quantize.map(Storage::Quantized))?.with_floats(floats);
    let (config, targets) = (&pretrained.config, targets(options, &pretrained.config)?);
    let context = options.context.get().min(config.positions);
    let examples = examples::encode(&Chat::new(&pretrained)?, &chats, &options.data, context, options.skip_long)?;
    ensure_fits(options, config, &examples, &device)?;
    let start = match &options.adapter {
        Some(adapter) => Adapter::load(adapter, config, &device)?,
        None => Adapter::new(config, &targets, size(options), options.seed, &device),
    };
    let origin = origin::of_data(&options.data, &chats, &examples)?;
    let origin = origin::with_flags(origin::with_model(origin, &pretrained)?, options, &start)?;
    let texts = tokenizer.map(|it| checkpoint::texts(it, &pretrained)).transpose()?.unwrap_or_default();
    let split = Split::new(examples, options.held_out, (!options.no_shuffle).then_some(options.seed));

    let (folder, optimizer) = (RunFolder::open(&options.out)?, training::optimizer(options.mixed, &device));
    let (adapter, optimizer, history) = match checkpoint::latest(&folder, steps)? {
        Some(saved) => {
            let resumed = checkpoint::resume(&saved, optimizer, &origin, &pretrained, &folder, &device)?;
            if saved.step >= steps {
                println!("nothing was trained: {} has already reached --steps {steps}", saved.path.display());
                return Ok(());
            }
            println!("going on from {}", saved.path.display());
            resumed
        }
        None => (start, optimizer, History::default()),
    };
    let counted: usize = split.training.iter().map(Example::counted).sum();
    println!(
        "{} chats with {counted} tokens in their answers, and {} held out; {} parameters learn",
        split.training.len(),
        split.held_out.len(),
        adapter.num_params()
    );
    let training = Training::new(&pretrained, adapter, optimizer, &device)?;
    let save = |training: &Training, history: &History| {
        checkpoint::save(training, history, &origin, &pretrained, &texts, &folder)
    };
    train(training, history, &split, options, save)?;
    println!("to chat with it: scripts/llama.sh --adapter {}", options.out.display());
    Ok(())
}

fn train(
    mut training: Training,
    mut history: History,
    split: &Split,
    options: &Options,
    save: impl Fn(&Training, &History) -> Result<()>,
) -> Result<()> {
    let (steps, batch, held_out) = (options.steps.get(), options.batch.get(), Vec::from_iter(&split.held_out));
    let (interrupt, progress) = (Interrupt::catch()?, progress_bar(steps)?.with_position(history.losses.len() as u64));
    let score = |training: &Training, history: &mut History, progress: &ProgressBar| {
        let (step, loss) = (history.losses.len(), training.evaluate(&held_out, batch)?);
        progress.suspend(|| println!("step {step:>4}  held-out loss {loss:.4}"));
        history.held_out.push((step, loss));
        anyhow::Ok(())
    };
    if history.losses.is_empty() && !held_out.is_empty() {
        score(&training, &mut history, &progress)?;
    }
    let mut upcoming = split.after(history.seen);
    for step in history.losses.len() + 1..=steps {
        let (start, examples) =
            (Instant::now(), Vec::from_iter(upcoming.by_ref().take(batch * options.accumulate.get())));
        let loss =
            training.learn(&examples, batch, options.learning_rate).with_context(|| format!("at step {step}"))?;
        history.losses.push(loss);
        history.seen += examples.len();
        let speed = examples.iter().map(|it| it.tokens.len()).sum::<usize>() as f64 / start.elapsed().as_secs_f64();
        progress.suspend(|| println!("step {step:>4}  loss {loss:.4}  {speed:.0} tokens/s"));
        progress.inc(1);

        let is_last = step == steps || interrupt.has_come();
        if is_last || step.is_multiple_of(options.save_every.get()) {
            // Finite weights may yet be so large that no loss is, and must not replace the last good ones.
            let soundness = match held_out.is_empty() || interrupt.has_come() {
                true => training.evaluate(&examples[..1], 1).map(drop),
                false => score(&training, &mut history, &progress),
            };
            soundness.with_context(|| format!("after step {step}"))?;
            save(&training, &history)
                .with_context(|| format!("cannot save step {step} in {}", options.out.display()))?;
            progress.suspend(|| println!("saved step {step} in {}", options.out.display()));
        }
        if is_last {
            break;
        }
    }
    progress.finish_and_clear();
    training.optimizer.print_scaling();
    Ok(())
}

fn size(options: &Options) -> Size {
    let rank = usize::from(options.rank);
    Size { rank, alpha: options.alpha.unwrap_or(2.0 * rank as f64), is_rank_stabilized: false }
}

fn targets(options: &Options, config: &LlamaConfig) -> Result<BTreeSet<Projection>> {
    let all = Projection::all(config);
    let absent = options.targets.iter().find(|it| !all.contains(it));
    ensure!(
        absent.is_none(),
        "--targets: this model has experts in place of {}",
        absent.map_or(String::new(), |it| it.name())
    );
    Ok(if options.targets.is_empty() { all } else { &options.targets }.iter().copied().collect())
}

/// A batch may hold the longest chats, or all of them many times over.
fn ensure_fits(options: &Options, config: &LlamaConfig, examples: &[Example], device: &Device) -> Result<()> {
    let (batch, accumulate) = (options.batch.get(), options.accumulate.get());
    ensure!(batch.saturating_mul(accumulate) <= MOST_IN_A_STEP, "--batch times --accumulate passes {MOST_IN_A_STEP}");
    let mut lengths = Vec::from_iter(examples.iter().map(|it| it.tokens.len()));
    lengths.sort_unstable();
    let tokens = lengths.iter().rev().cycle().take(batch).sum::<usize>() as f64;
    let [width, inner, layers] = [config.width, config.inner, config.layers].map(|it| it as f64);
    let bytes = mixed::activations(options.mixed).size() as f64;
    let kept = layers * tokens * (4.0 * width + 2.0 * inner) * bytes / 4.0;
    let footprint =
        Footprint { largest_tensor: tokens * inner.max(width) * bytes / 4.0, on_each_device: kept, on_host: 0.0 };
    let flags = format!("--batch {batch} with {tokens} tokens (--accumulate makes one step of smaller batches)");
    footprint.ensure_fits(&flags, std::slice::from_ref(device))
}
