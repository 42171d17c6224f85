//! The byte-level GPT under Burn's `Learner`: its dashboard, metrics and checkpoints, on one device or several.

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result};
use burn::data::dataloader::DataLoaderBuilder;
use burn::data::dataloader::batcher::Batcher;
use burn::data::dataset::InMemDataset;
use burn::lr_scheduler::module_lr_scheduler::ModuleLearningRate;
use burn::optim::{AdamWConfig, GradientsParams, ModuleOptimizer};
use burn::prelude::*;
use burn::tensor::ExecutionError;
use burn::train::metric::{Adaptor, ItemLazy, LossInput, LossMetric};
use burn::train::{
    ExecutionStrategy, InferenceStep, Learner, LearnerModel, MultiDeviceOptim, SupervisedTraining, TrainOutput,
    TrainStep,
};

use crate::gpt::fused::FusedGpt;
use crate::gpt::{Gpt, LanguageModel, inputs_and_targets};

const VALIDATION_BATCHES: usize = 2;

pub struct Course<'a> {
    pub text: &'a [u8],
    pub context: usize,
    /// Windows that each device takes in a step.
    pub batch: usize,
    /// Steps in an epoch.
    pub steps: usize,
    pub epochs: usize,
    pub learning_rate: f64,
    pub seed: u64,
}

#[derive(Clone, Debug)]
pub struct Batch(Tensor<2, Int>, Tensor<1, Int>);

pub struct Loss(Tensor<1>);

pub trait Student:
    LearnerModel + TrainStep<Input = Batch, Output = Loss> + InferenceStep<Input = Batch, Output = Loss>
{
}

impl Course<'_> {
    /// Logs and checkpoints go to `folder`, and it goes on from the latest there. `adjust` may change Burn's settings.
    pub fn fit<M: Student>(
        &self,
        model: M,
        devices: Vec<Device>,
        folder: &Path,
        adjust: impl FnOnce(SupervisedTraining<M>) -> SupervisedTraining<M>,
    ) -> Result<M> {
        std::fs::create_dir_all(folder).with_context(|| format!("cannot create {}", folder.display()))?;
        let mut random = fastrand::Rng::with_seed(self.seed);
        let mut loader = |starts: std::ops::Range<usize>, batches: usize| {
            let starts = (0..batches * self.batch).map(|_| random.usize(starts.clone())).collect();
            let windows = Windows { text: self.text.into(), context: self.context };
            DataLoaderBuilder::new(windows).batch_size(self.batch).build(InMemDataset::new(starts))
        };
        let starts = self.text.len() - self.context;
        let held_out = starts - starts.div_ceil(10);
        let loaders =
            (loader(0..held_out.max(1), self.steps * devices.len()), loader(held_out..starts, VALIDATION_BATCHES));

        let mut training = SupervisedTraining::new(folder, loaders.0, loaders.1)
            .with_training_strategy(ExecutionStrategy::multi(devices, MultiDeviceOptim::OptimMainDevice).into())
            .metric_train_numeric(LossMetric::new())
            .metric_valid_numeric(LossMetric::new())
            .with_default_checkpointers()
            .with_application_logger(None)
            .num_epochs(self.epochs)
            .summary();
        if let Some(epoch) = latest_epoch(folder) {
            training = training.checkpoint(epoch);
        }
        settle(&model);
        let result = adjust(training).launch(Learner::new(model, AdamWConfig::new().init(), self.learning_rate));
        result.error.map_or(Ok(result.model), |error| Err(error.into()))
    }
}

/// Burn writes an epoch's three files side by side, so a run that was killed may have left only some.
fn latest_epoch(folder: &Path) -> Option<usize> {
    let folder = folder.join("checkpoint");
    let files = std::fs::read_dir(&folder).ok()?.flatten();
    files
        .filter_map(|it| it.path().file_stem()?.to_str()?.strip_prefix("model-")?.parse().ok())
        .filter(|epoch| ["optim", "scheduler"].iter().all(|part| folder.join(format!("{part}-{epoch}.bpk")).exists()))
        .max()
}

struct Windows {
    text: Arc<[u8]>,
    context: usize,
}

impl Batcher<usize, Batch> for Windows {
    fn batch(&self, starts: Vec<usize>, device: &Device) -> Batch {
        let windows: Vec<&[u8]> = starts.into_iter().map(|start| &self.text[start..][..=self.context]).collect();
        let (bytes, targets) = inputs_and_targets(&windows, device);
        Batch(bytes, targets)
    }
}

impl ItemLazy for Loss {
    fn sync(self) -> Result<Self, ExecutionError> {
        Ok(self)
    }
}

impl Adaptor<LossInput> for Loss {
    fn adapt(&self) -> LossInput {
        LossInput::new(self.0.clone())
    }
}

/// On wgpu, with or without the plugin, a thread that copies a tensor off the device can miss writes that another
/// thread has queued. So each thread finishes its work before weights or gradients change hands.
fn settle(model: &impl Module) {
    model.devices().iter().for_each(|device| device.sync().expect("the device finishes its work"));
}

macro_rules! student {
    ($model:ty) => {
        impl Student for $model {}

        impl TrainStep for $model {
            type Input = Batch;
            type Output = Loss;

            fn step(&self, Batch(bytes, targets): Batch) -> TrainOutput<Loss> {
                let loss = self.loss(bytes, targets);
                let output = TrainOutput::new(self, loss.backward(), Loss(loss.without_autodiff()));
                settle(self);
                output
            }

            fn optimize(
                self,
                optimizer: &mut ModuleOptimizer,
                rate: ModuleLearningRate,
                gradients: GradientsParams,
            ) -> Self {
                let model = optimizer.step(rate, self, gradients);
                settle(&model);
                model
            }
        }

        impl InferenceStep for $model {
            type Input = Batch;
            type Output = Loss;

            fn step(&self, Batch(bytes, targets): Batch) -> Loss {
                Loss(self.loss(bytes, targets))
            }
        }
    };
}

student!(Gpt);
student!(FusedGpt);
