//! A real model beside stock Burn: its first token, decoding, and a step of fine-tuning.

use std::time::Instant;

use anyhow::{Context, Result, ensure};
use burn::prelude::*;
use burn_tile::nn::PackedLinear;
use cubecl::client::Client;
use serde::{Deserialize, Serialize};

use crate::engine::decoder::{Decoder, greedy};
use crate::engine::finetuning::{Finetuning, windows};
use crate::engine::model::Gpt2;
use crate::engine::pretrained::Pretrained;
use crate::measure::peak_bytes;
use crate::table::{Table, median};
use crate::worker::{Request, Worker, take_turns};

const PROMPT: &str = "The best way to learn a language is";
const TEXT: &str = include_str!("../../LICENSE-APACHE");
const DECODED: usize = 16;
/// Windows, and tokens in each.
const BATCH: [usize; 2] = [4, 128];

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

#[derive(Serialize, Deserialize)]
pub enum Task {
    /// Loads this model, and times all from there to its first token.
    FirstToken(String),
    /// Times the tokens after the prompt's.
    Decode,
    /// Loads this model for training, and takes a step.
    FirstStep(String),
    /// Takes a step, and watches its memory.
    Weigh,
    Step,
}

#[derive(Default, Serialize, Deserialize)]
pub struct Outcome {
    seconds: f64,
    tokens: Vec<u32>,
    loss: f32,
    /// The peak beyond weights and the optimizer's state, and the size of the gradients.
    bytes: [u64; 2],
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

/// The worker's side.
#[derive(Default)]
pub struct Session {
    text: Vec<u32>,
    packed: Option<Gpt2<PackedLinear>>,
    training: Option<Finetuning>,
}

impl Session {
    pub fn perform(&mut self, task: Task, client: &Client, device: &Device) -> Result<Outcome> {
        match task {
            Task::FirstToken(model) => {
                let model = self.load(&model, PROMPT, device)?;
                let (start, model) = (Instant::now(), self.packed.insert(model.packed()));
                let first = greedy(&Decoder::new(model, self.text.len() + DECODED, device).feed(&self.text)?);
                Ok(Outcome { seconds: start.elapsed().as_secs_f64(), tokens: vec![first], ..Outcome::default() })
            }
            Task::Decode => {
                let model = self.packed.as_ref().context("no model is loaded")?;
                let mut decoder = Decoder::new(model, self.text.len() + DECODED, device);
                let mut tokens = vec![greedy(&decoder.feed(&self.text)?)];
                let start = Instant::now();
                for last in 0..DECODED {
                    tokens.push(greedy(&decoder.feed(&tokens[last..])?));
                }
                Ok(Outcome { seconds: start.elapsed().as_secs_f64() / DECODED as f64, tokens, ..Outcome::default() })
            }
            Task::FirstStep(model) => {
                self.training = Some(Finetuning::new(self.load(&model, TEXT, &device.clone().autodiff())?));
                self.step(device)
            }
            Task::Weigh => {
                let parameters = self.training.as_ref().context("no model is loaded")?.model.num_params();
                let (outcome, peak) = peak_bytes(client, device, || self.step(device))?;
                Ok(Outcome { bytes: [peak, 4 * parameters as u64], ..outcome })
            }
            Task::Step => self.step(device),
        }
    }

    fn load(&mut self, model: &str, text: &str, device: &Device) -> Result<Gpt2> {
        let pretrained = Pretrained::find(model)?;
        let model = pretrained.load(device)?;
        self.text = pretrained.encode(text)?;
        device.sync()?;
        Ok(model)
    }

    fn step(&mut self, device: &Device) -> Result<Outcome> {
        let (start, training) = (Instant::now(), self.training.take().context("no model is loaded")?);
        let chosen = windows(&self.text, BATCH, 0, training.step);
        let (training, loss) = training.learn(&chosen, 5e-5, &device.clone().autodiff())?;
        device.sync()?;
        self.training = Some(training);
        Ok(Outcome { seconds: start.elapsed().as_secs_f64(), loss, ..Outcome::default() })
    }
}
