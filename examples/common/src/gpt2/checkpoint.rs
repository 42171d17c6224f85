//! A checkpoint is a folder `step-N` with `model.bpk` and `optimizer.bpk`, which are Burn's records, and
//! `about.json`. It gets that name only once it is whole.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use burn::optim::OptimizerRecord;
use burn::prelude::*;
use burn::store::ModuleRecord;
use burn_tile::optim::Scaling;
use serde::{Deserialize, Serialize};

use super::finetuning::Finetuning;
use super::model::Gpt2;
use super::pretrained::PretrainedGpt2;
use crate::mixed::{Mixed, Optimizer};
use crate::quantization::Bits;
use crate::runs::{Origin, RunFolder, ensure_finite};

const FORMAT: u32 = 3;
const ABOUT: &str = "about.json";
const MODEL: &str = "model.bpk";
const OPTIMIZER: &str = "optimizer.bpk";

#[derive(Serialize, Deserialize)]
struct About {
    format: u32,
    fingerprint: u32,
    /// Format 1 has none.
    origin: Option<Origin>,
    /// From format 3 on. The model then has quantized weights, and adapters beside them.
    bits: Option<Bits>,
    /// Of a run with f16 activations.
    scaling: Option<Scaling>,
}

pub struct Checkpoint {
    pub path: PathBuf,
    pub step: usize,
}

impl Checkpoint {
    /// Adds one to `folder`, and then removes those before it.
    pub fn save(training: &Finetuning, folder: &RunFolder, pretrained: &PretrainedGpt2, origin: &Origin) -> Result<()> {
        let (fingerprint, origin) = (pretrained.fingerprint(), Some(origin.clone()));
        let (moments, scaling) = match &training.optimizer {
            Optimizer::Plain(it) => (it.to_record(), None),
            Optimizer::Scaled(it) => (it.to_record(), Some(it.scaling())),
        };
        let about = About { format: FORMAT, fingerprint, origin, bits: training.bits, scaling };
        folder.add(name(training.step), |path| {
            fs::create_dir(path)?;
            training.model.clone().into_record().save(path.join(MODEL))?;
            moments.save(path.join(OPTIMIZER))?;
            for record in [MODEL, OPTIMIZER] {
                ensure_finite(&path.join(record)).context("training diverged; try a lower --learning-rate")?;
            }
            Ok(fs::write(path.join(ABOUT), serde_json::to_vec(&about)?)?)
        })?;
        let mut earlier = Self::named_in(folder.path())?.into_iter().filter(|it| it.step < training.step);
        earlier.try_for_each(|it| folder.remove(name(it.step)))
    }

    /// Ctrl-C saves at any step, so each of `steps` needs its name.
    pub fn ensure_room(folder: &RunFolder, steps: std::ops::RangeInclusive<usize>) -> Result<()> {
        let mut taken = Self::named_in(folder.path())?.into_iter().filter(|it| steps.contains(&it.step));
        taken.try_for_each(|it| folder.ensure_vacant(name(it.step)))
    }

    /// A folder with only a user's files is none.
    pub fn latest(folder: &Path) -> Result<Option<Self>> {
        let has_a_part = |it: &Self| [ABOUT, MODEL, OPTIMIZER].iter().any(|file| it.path.join(file).exists());
        Ok(Self::named_in(folder)?.into_iter().filter(has_a_part).max_by_key(|it| it.step))
    }

    fn named_in(folder: &Path) -> Result<Vec<Self>> {
        let entries = fs::read_dir(folder).and_then(Iterator::collect::<Result<Vec<_>, _>>);
        let named = |entry: fs::DirEntry| {
            let step = entry.file_name().to_str()?.strip_prefix("step-")?.parse().ok()?;
            (entry.file_name() == *name(step)).then(|| Self { step, path: entry.path() })
        };
        Ok(entries
            .with_context(|| format!("cannot read {}", folder.display()))?
            .into_iter()
            .filter_map(named)
            .collect())
    }

    /// Its weights, in the model that they were trained from.
    pub fn load(&self, pretrained: &PretrainedGpt2, device: &Device) -> Result<Gpt2> {
        let (bits, mut model) = (self.about(pretrained)?.bits, pretrained.config.init(device));
        if let Some(bits) = bits {
            pretrained.config.ensure_quantizable()?;
            model = model.quantized(bits).with_adapters();
        }
        self.read(MODEL, |path| {
            ensure_finite(path)?;
            Ok(model.try_load_record(ModuleRecord::load(path)?)?)
        })
    }

    /// How its weights are quantized, if they are.
    pub fn bits(&self, pretrained: &PretrainedGpt2) -> Result<Option<Bits>> {
        Ok(self.about(pretrained)?.bits)
    }

    pub fn resume(
        &self,
        pretrained: &PretrainedGpt2,
        origin: &Origin,
        mixed: Option<Mixed>,
        device: &Device,
    ) -> Result<Finetuning> {
        let about = self.about(pretrained)?;
        origin.ensure_same(about.origin.as_ref(), &self.path)?;
        let keeps_scaling = about.scaling.is_none() || mixed == Some(Mixed::F16);
        ensure!(keeps_scaling, "{} was trained with --mixed f16, and goes on only with it", self.path.display());
        let Finetuning { model, optimizer, .. } = Finetuning::new(self.load(pretrained, device)?, mixed);
        let optimizer = self.read(OPTIMIZER, |path| {
            ensure_finite(path)?;
            let moments = OptimizerRecord::load(path)?;
            Ok(match optimizer {
                Optimizer::Plain(it) => Optimizer::Plain(it.load_record(moments)),
                Optimizer::Scaled(it) => {
                    Optimizer::Scaled(Box::new(it.load_record(moments, about.scaling.unwrap_or_default())))
                }
            })
        })?;
        Ok(Finetuning { model, optimizer, step: self.step, bits: about.bits })
    }

    fn about(&self, pretrained: &PretrainedGpt2) -> Result<About> {
        self.read(ABOUT, |path| {
            let about: About = serde_json::from_slice(&fs::read(path)?)?;
            let format = about.format;
            ensure!((1..=FORMAT).contains(&format), "its format is {format}, and this version reads 1 to {FORMAT}");
            ensure!(about.fingerprint == pretrained.fingerprint(), "it is from a --model with other tokens or heads");
            Ok(about)
        })
    }

    fn read<T>(&self, file: &str, read: impl FnOnce(&Path) -> Result<T>) -> Result<T> {
        let path = self.path.join(file);
        read(&path).with_context(|| format!("cannot use {}", path.display()))
    }
}

fn name(step: usize) -> String {
    format!("step-{step}")
}
