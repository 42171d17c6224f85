//! A checkpoint has `model.bpk` and `optimizer.bpk`, which are Burn's records, and `about.json`.

use std::fs;
use std::ops::Deref;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use burn::prelude::*;
use burn::store::ModuleRecord;
use burn_tile::optim::Scaling;
use serde::{Deserialize, Serialize};

use super::finetuning::Finetuning;
use super::model::Gpt2;
use super::pretrained::PretrainedGpt2;
use crate::mixed::Mixed;
use crate::quantization::Bits;
use crate::runs::{Origin, RunFolder, SavedStep, ensure_finite};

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

pub struct Checkpoint(SavedStep);

impl Deref for Checkpoint {
    type Target = SavedStep;

    fn deref(&self) -> &SavedStep {
        &self.0
    }
}

impl Checkpoint {
    /// Adds one to `folder`, and then removes those before it.
    pub fn save(training: &Finetuning, folder: &RunFolder, pretrained: &PretrainedGpt2, origin: &Origin) -> Result<()> {
        let (fingerprint, origin) = (pretrained.fingerprint(), Some(origin.clone()));
        SavedStep::add(folder, training.step, |path| {
            training.model.clone().into_record().save(path.join(MODEL))?;
            let scaling = training.optimizer.save(&path.join(OPTIMIZER))?;
            for record in [MODEL, OPTIMIZER] {
                ensure_finite(&path.join(record)).context("training diverged; try a lower --learning-rate")?;
            }
            let about = About { format: FORMAT, fingerprint, origin, bits: training.bits, scaling };
            Ok(fs::write(path.join(ABOUT), serde_json::to_vec(&about)?)?)
        })
    }

    pub fn latest(folder: &Path) -> Result<Option<Self>> {
        Ok(SavedStep::latest(folder, &[ABOUT, MODEL, OPTIMIZER])?.map(Self))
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
        let Finetuning { model, optimizer, .. } = Finetuning::new(self.load(pretrained, device)?, mixed);
        let optimizer = self.read(OPTIMIZER, |path| optimizer.load(path, about.scaling))?;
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
}
