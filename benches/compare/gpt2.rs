//! A real model beside stock Burn: its first token, decoding, and a step of fine-tuning.

use anyhow::{Result, ensure};

use crate::measure::Request;
use crate::measure::gpt2::{Outcome, Task};
use crate::table::{Table, median};
use crate::worker::{Worker, take_turns};

#[derive(clap::Parser)]
pub struct Options {
    /// A name on the Hugging Face hub, or a folder
    #[arg(long, default_value = "distilbert/distilgpt2")]
    model: String,
    /// Only this half
    #[arg(long, value_parser = ["generate", "finetune"])]
    only: Option<String>,
    /// Timed turns of each side
    #[arg(long, default_value = "7")]
    rounds: std::num::NonZeroUsize,
}

pub fn run(options: &Options, table: &mut Table) -> Result<()> {
    let [off, auto] = ["off", "auto"].map(|mode| [("BURN_TILE", mode), ("BURN_TILE_TUNE", "lazy")]);
    let device = Worker::warm(&[])?.identity()?;
    table.begin(&device.name, &[("figure", 44), ("stock", 9), ("tile", 9), ("ratio", 7)])?;
    let mut push = |figure: &str, [stock, tile]: [f64; 2], is_time: bool| {
        if is_time {
            table.plot(figure, stock / tile)?;
        }
        table.push(vec![figure.into(), format!("{stock:.1}"), format!("{tile:.1}"), format!("{:.2}", stock / tile)])
    };
    let both = |workers: &mut [Worker; 2], task: &dyn Fn() -> Task| -> Result<[Outcome; 2]> {
        let [stock, tile] = [workers[0].ask(&Request::Gpt2(task()))?, workers[1].ask(&Request::Gpt2(task()))?];
        let (theirs, ours): (&Outcome, &Outcome) = (&stock, &tile);
        ensure!(
            theirs.tokens == ours.tokens,
            "the tokens are {:?}, and on stock Burn {:?}",
            ours.tokens,
            theirs.tokens
        );
        ensure!((theirs.loss - ours.loss).abs() < 5e-3, "the loss is {}, and on stock Burn {}", ours.loss, theirs.loss);
        Ok([stock, tile])
    };
    let time = |workers: &mut [Worker; 2], task: fn() -> Task| -> Result<[f64; 2]> {
        let turn = |side: usize| Ok(workers[side].ask::<Outcome>(&Request::Gpt2(task()))?.seconds);
        let rounds = take_turns(2, options.rounds.get(), turn)?;
        Ok([0, 1].map(|side| median(rounds[side].clone())))
    };

    if options.only.as_deref() != Some("finetune") {
        let workers = &mut [Worker::cold(&off)?, Worker::cold(&auto)?];
        let first = both(workers, &|| Task::FirstToken(options.model.clone()))?;
        push("first token from empty caches, s", first.map(|it| it.seconds), true)?;
        both(workers, &|| Task::Decode)?;
        push("decoding, ms a token", time(workers, || Task::Decode)?.map(|seconds| 1e3 * seconds), true)?;
    }
    if options.only.as_deref() != Some("generate") {
        let workers = &mut [Worker::warm(&off)?, Worker::cold(&auto)?];
        both(workers, &|| Task::FirstStep(options.model.clone()))?;
        both(workers, &|| Task::Step)?;
        let bytes = both(workers, &|| Task::Weigh)?.map(|it| it.bytes.map(|bytes| bytes as f64 / f64::from(1 << 20)));
        push("peak beyond weights and optimizer, MiB", bytes.map(|[peak, _]| peak), false)?;
        push("and beyond gradients, MiB", bytes.map(|[peak, gradients]| (peak - gradients).max(0.0)), false)?;
        push("fine-tuning, s a step of 512 tokens", time(workers, || Task::Step)?, true)?;
    }
    Ok(())
}
