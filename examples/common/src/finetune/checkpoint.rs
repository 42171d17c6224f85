//! A checkpoint has the adapter's files, `optimizer.bpk` and `about.json`. The run's folder has a copy of the latest
//! adapter, and a plot.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use burn::tensor::Device;
use burn_tile::optim::Scaling;
use serde::{Deserialize, Serialize};

use super::training::Training;
use crate::hub::{fetch_if_any, tokenizing};
use crate::llama::adapter::{self, Adapter};
use crate::llama::pretrained::PretrainedLlama;
use crate::llama::template;
use crate::mixed::Optimizer;
use crate::runs::{Origin, RunFolder, SavedStep, ensure_finite};
use crate::trainer::plot;

const FORMAT: u32 = 1;
const ABOUT: &str = "about.json";
const OPTIMIZER: &str = "optimizer.bpk";
const PLOT: &str = "loss.svg";

type Files = Vec<(&'static str, Vec<u8>)>;

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct History {
    /// The examples that have been taken.
    pub seen: usize,
    /// One for each step.
    pub losses: Vec<f32>,
    /// Each with the steps before it.
    pub held_out: Vec<(usize, f32)>,
}

#[derive(Serialize, Deserialize)]
struct About {
    adapter_format: u32,
    origin: Origin,
    /// Of a run with f16 activations.
    scaling: Option<Scaling>,
    history: History,
}

/// The folder's latest checkpoint. It fails if a file is in the way of a run up to `last`.
pub fn latest(folder: &RunFolder, last: usize) -> Result<Option<SavedStep>> {
    let latest = SavedStep::latest(folder.path(), &[ABOUT, OPTIMIZER, adapter::CONFIG, adapter::WEIGHTS])?;
    SavedStep::ensure_room(folder, latest.as_ref().map_or(0, |it| it.step).saturating_add(1)..=last)?;
    // With no checkpoint, an adapter there is the only copy of some run's result.
    let check = |name| if latest.is_some() { folder.ensure_replaceable(name) } else { folder.ensure_vacant(name) };
    adapter_names().chain([PLOT]).try_for_each(check)?;
    Ok(latest)
}

/// The tokenizer and the template that a run took from `source`. If that is not the model, the adapter needs them beside it.
pub fn texts(source: &str, pretrained: &PretrainedLlama) -> Result<Files> {
    let mut files = vec![(template::FILE, pretrained.template()?.source.clone().into_bytes())];
    for name in tokenizing::FILES {
        files.extend(fetch_if_any(source, name)?.map(fs::read).transpose()?.map(|bytes| (name, bytes)));
    }
    Ok(files)
}

pub fn save(
    training: &Training,
    history: &History,
    origin: &Origin,
    pretrained: &PretrainedLlama,
    texts: &Files,
    folder: &RunFolder,
) -> Result<()> {
    let mut files = Vec::new();
    SavedStep::add(folder, history.losses.len(), |path| {
        training.adapter.save(path, &pretrained.name, pretrained.config.layers)?;
        texts.iter().try_for_each(|(name, bytes)| fs::write(path.join(name), bytes))?;
        let scaling = training.optimizer.save(&path.join(OPTIMIZER))?;
        ensure_finite(&path.join(OPTIMIZER)).context("training diverged; try a lower --learning-rate")?;
        let about = About { adapter_format: FORMAT, origin: origin.clone(), scaling, history: history.clone() };
        files = adapter_files(path)?;
        Ok(fs::write(path.join(ABOUT), serde_json::to_vec(&about)?)?)
    })?;
    publish(files, history, folder)
}

pub fn resume(
    saved: &SavedStep,
    optimizer: Optimizer,
    origin: &Origin,
    pretrained: &PretrainedLlama,
    folder: &RunFolder,
    device: &Device,
) -> Result<(Adapter, Optimizer, History)> {
    let About { origin: kept, scaling, history, .. } = saved.read(ABOUT, |path| {
        let about: About = serde_json::from_slice(&fs::read(path)?).context("it is not that of an adapter's run")?;
        let (format, steps) = (about.adapter_format, about.history.losses.len());
        ensure!(format == FORMAT, "its format is {format}, and this version reads {FORMAT}");
        ensure!(steps == saved.step, "it tells of {steps} steps, and its folder's name of {}", saved.step);
        Ok(about)
    })?;
    origin.ensure_same(Some(&kept), &saved.path)?;
    let path = std::path::absolute(&saved.path)?;
    let adapter = Adapter::load(path.to_str().context("the path of --out is not UTF-8")?, &pretrained.config, device)?;
    let optimizer = saved.read(OPTIMIZER, |path| optimizer.load(path, scaling))?;
    // A run may have been killed between its checkpoint and these copies.
    publish(adapter_files(&saved.path)?, &history, folder)?;
    Ok((adapter, optimizer, history))
}

fn adapter_names() -> impl Iterator<Item = &'static str> {
    [adapter::CONFIG, adapter::WEIGHTS, template::FILE].into_iter().chain(tokenizing::FILES)
}

fn adapter_files(checkpoint: &Path) -> Result<Files> {
    let present = adapter_names().filter(|it| checkpoint.join(it).exists());
    present.map(|name| Ok((name, fs::read(checkpoint.join(name))?))).collect()
}

fn publish(mut files: Files, history: &History, folder: &RunFolder) -> Result<()> {
    let training = Vec::from_iter((1..).zip(history.losses.iter().copied()));
    files.push((PLOT, plot::draw_losses([("training", &training), ("held out", &history.held_out)])?.into_bytes()));
    files.iter().try_for_each(|(name, bytes)| folder.replace(name, bytes))
}
