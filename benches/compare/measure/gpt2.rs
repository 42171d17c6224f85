//! GPT-2's first token, decoding, and steps of fine-tuning.

use std::time::Instant;

use anyhow::{Context, Result};
use burn::prelude::*;
use burn_tile::nn::PackedLinear;
use burn_tile_examples::gpt2::decoder::Decoder;
use burn_tile_examples::gpt2::finetuning::{Finetuning, windows};
use burn_tile_examples::gpt2::model::Gpt2;
use burn_tile_examples::gpt2::pretrained::PretrainedGpt2;
use burn_tile_examples::sampling::greedy;
use cubecl::client::Client;
use serde::{Deserialize, Serialize};

use super::memory::peak_bytes;

const PROMPT: &str = "The best way to learn a language is";
const TEXT: &str = include_str!("../../../LICENSE-APACHE");
const DECODED: usize = 16;
/// Windows, and tokens in each.
const BATCH: [usize; 2] = [4, 128];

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
    pub seconds: f64,
    pub tokens: Vec<u32>,
    pub loss: f32,
    /// The peak beyond weights and the optimizer's state, and the size of the gradients.
    pub bytes: [u64; 2],
}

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
                self.training = Some(Finetuning::new(self.load(&model, TEXT, &device.clone().autodiff())?, None));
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
        let pretrained = PretrainedGpt2::find(model)?;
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
