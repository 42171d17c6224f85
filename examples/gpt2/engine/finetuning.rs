//! Training that can stop at any step and go on from there.
//!
//! A checkpoint is a folder `step-N` with `model.bpk` and `optimizer.bpk`, which are Burn's records, and
//! `about.json`. It gets that name only once it is whole.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use burn::module::{ModuleVisitor, Param};
use burn::optim::{AdamWConfig, GradientsParams, ModuleOptimizer};
use burn::prelude::*;
use burn::store::ModuleRecord;
use serde::{Deserialize, Serialize};

use super::model::Gpt2;
use super::pretrained::Pretrained;

const FORMAT: u32 = 1;

#[derive(Serialize, Deserialize)]
struct About {
    format: u32,
    fingerprint: u32,
}

pub struct Finetuning {
    pub model: Gpt2,
    optimizer: ModuleOptimizer,
    /// Steps taken so far.
    pub step: usize,
}

impl Finetuning {
    pub fn new(model: Gpt2) -> Self {
        Self { model, optimizer: AdamWConfig::new().init(), step: 0 }
    }

    /// One step on windows of equal length. Gives the loss before it.
    pub fn learn(mut self, windows: &[&[u32]], rate: f64, device: &Device) -> Result<(Self, f32)> {
        let loss = self.model.loss(windows, device)?;
        let gradients = GradientsParams::from_grads(loss.backward(), &self.model);
        self.model = self.optimizer.step(rate, self.model, gradients);
        self.step += 1;
        let loss = loss.try_into_scalar::<f32>()?;
        ensure!(loss.is_finite(), "the loss is {loss} at step {}; try a lower --learning-rate", self.step);
        Ok((self, loss))
    }

    /// Adds a checkpoint to `folder`, and then removes the one before it.
    pub fn save(&self, folder: &Path, pretrained: &Pretrained) -> Result<()> {
        let mut total = Total(0.0);
        self.model.visit(&mut total);
        ensure!(total.0.is_finite(), "its weights are no longer finite; try a lower --learning-rate");
        let about = About { format: FORMAT, fingerprint: pretrained.fingerprint() };
        let earlier = Checkpoint::latest(folder)?;
        let partial = folder.join("step-in-progress");
        fs::create_dir_all(&partial)?;
        self.model.clone().into_record().save(partial.join("model.bpk"))?;
        self.optimizer.save(partial.join("optimizer.bpk"))?;
        fs::write(partial.join("about.json"), serde_json::to_vec(&about)?)?;
        fs::read_dir(&partial)?.try_for_each(|file| fs::File::open(file?.path())?.sync_all())?;
        fs::rename(partial, folder.join(format!("step-{}", self.step)))?;
        Ok(earlier.map_or(Ok(()), |it| fs::remove_dir_all(it.path))?)
    }
}

/// The sum of all weights.
struct Total(f32);

impl ModuleVisitor for Total {
    fn visit_float<const D: usize>(&mut self, parameter: &Param<Tensor<D>>) {
        self.0 += parameter.val().without_autodiff().sum().into_scalar::<f32>();
    }
}

/// The windows of a step. They depend on nothing that a checkpoint would have to keep.
pub fn windows(text: &[u32], [batch, context]: [usize; 2], seed: u64, step: usize) -> Vec<&[u32]> {
    let mut random = fastrand::Rng::with_seed(fastrand::Rng::with_seed(seed).u64(..) ^ step as u64);
    (0..batch).map(|_| &text[random.usize(..text.len() - context)..][..=context]).collect()
}

pub struct Checkpoint {
    pub path: PathBuf,
    pub step: usize,
}

impl Checkpoint {
    pub fn latest(folder: &Path) -> Result<Option<Self>> {
        let entries = fs::read_dir(folder).and_then(Iterator::collect::<Result<Vec<_>, _>>);
        let found =
            entries.with_context(|| format!("cannot read {}", folder.display()))?.into_iter().filter_map(|it| {
                Some(Self { step: it.file_name().to_str()?.strip_prefix("step-")?.parse().ok()?, path: it.path() })
            });
        Ok(found.max_by_key(|it| it.step))
    }

    /// Its weights, in the model that they were trained from.
    pub fn load(&self, pretrained: &Pretrained, device: &Device) -> Result<Gpt2> {
        self.read("about.json", |path| {
            let About { format, fingerprint } = serde_json::from_slice(&fs::read(path)?)?;
            ensure!(format == FORMAT, "its format is {format}, and this version reads {FORMAT}");
            ensure!(fingerprint == pretrained.fingerprint(), "it is from a --model with other tokens or heads");
            Ok(())
        })?;
        self.read("model.bpk", |path| Ok(pretrained.config.init(device).try_load_record(ModuleRecord::load(path)?)?))
    }

    pub fn resume(&self, pretrained: &Pretrained, device: &Device) -> Result<Finetuning> {
        let Finetuning { model, optimizer, .. } = Finetuning::new(self.load(pretrained, device)?);
        let optimizer = self.read("optimizer.bpk", |path| Ok(optimizer.load(path)?))?;
        Ok(Finetuning { model, optimizer, step: self.step })
    }

    fn read<T>(&self, file: &str, read: impl FnOnce(&Path) -> Result<T>) -> Result<T> {
        let path = self.path.join(file);
        read(&path).with_context(|| format!("cannot use {}", path.display()))
    }
}
