//! The byte-level GPT under Burn's `Learner`: its dashboard, metrics and checkpoints, on one device or several.

mod checkpoints;
mod layout;
mod logs;
mod resuming;

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, ensure};
use burn::data::dataloader::DataLoaderBuilder;
use burn::data::dataloader::batcher::Batcher;
use burn::data::dataset::InMemDataset;
use burn::optim::AdamWConfig;
use burn::prelude::*;
use burn::store::ModuleRecord;
use burn::tensor::ExecutionError;
use burn::tensor::distributed::{DistributedConfig, ReduceOperation};
use burn::train::checkpoint::CheckpointerError;
use burn::train::metric::{Adaptor, ItemLazy, LossInput, LossMetric};
use burn::train::{
    ExecutionStrategy, InferenceStep, Learner, LearnerModel, MultiDeviceOptim, SupervisedTraining, TrainOutput,
    TrainStep, TrainingError,
};
use checkpoints::Part;
use logs::Logs;

use crate::gpt::fused::FusedGpt;
use crate::gpt::{Gpt, GptConfig, LanguageModel, inputs_and_targets};
use crate::runs::{Origin, RunFolder};

const VALIDATION_BATCHES: usize = 2;

/// How several devices train one model.
#[derive(Clone, Copy, Debug, Default, PartialEq, clap::ValueEnum)]
pub enum Strategy {
    /// The first device gathers all gradients, and sends the new weights back
    #[default]
    MainDevice,
    /// Each device keeps its own weights, and NCCL averages the gradients. It needs CUDA
    Ddp,
}

impl Strategy {
    fn on(self, devices: Vec<Device>) -> Result<ExecutionStrategy> {
        if self == Self::MainDevice {
            return Ok(ExecutionStrategy::multi(devices, MultiDeviceOptim::OptimMainDevice));
        }
        let are_distinct = devices.iter().enumerate().all(|(nth, it)| !devices[..nth].contains(it));
        let are_cards = devices.len() > 1 && are_distinct && devices.iter().all(crate::devices::is_cuda);
        ensure!(
            are_cards,
            "--strategy ddp takes two or more different CUDA devices, as in --device cuda#0 --device cuda#1"
        );
        Ok(ExecutionStrategy::ddp(devices, DistributedConfig { all_reduce_op: ReduceOperation::Mean }))
    }
}

pub struct Course<'a> {
    pub text: &'a [u8],
    /// What messages call the text.
    pub text_name: &'a str,
    pub config: &'a GptConfig,
    /// Windows that each device takes in a step.
    pub batch: usize,
    /// Steps in an epoch.
    pub steps: usize,
    pub epochs: usize,
    pub learning_rate: f64,
    /// Of the batches, and of the weights that the run began with.
    pub seed: u64,
    pub strategy: Strategy,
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
        let (count, strategy) = (devices.len(), self.strategy.on(devices)?);
        let (folder, origin) = (Arc::new(RunFolder::open(folder)?), self.origin());
        let latest = resuming::prepare(&folder, &origin, self.config, self.epochs)?;
        if let Some(epoch) = latest {
            // Burn would panic on a record of another model.
            let path = folder.path().join(layout::record(layout::MODEL, epoch));
            let resumed = ModuleRecord::load(&path).and_then(|record| model.clone().try_load_record(record));
            let resumed = resumed.with_context(|| format!("cannot use {}", path.display()))?;
            if epoch >= self.epochs {
                println!("nothing was trained: {} has already reached --epochs {}", path.display(), self.epochs);
                return Ok(resumed);
            }
            println!("going on from {}", path.display());
        }

        let (mut random, context) = (fastrand::Rng::with_seed(self.seed), self.config.context);
        let mut loader = |starts: std::ops::Range<usize>, steps: usize, devices: usize| {
            let drawn = Vec::from_iter((0..steps * devices * self.batch).map(|_| random.usize(starts.clone())));
            // Burn gives each device one stretch of the list. In this order, a step has the windows that it would have on
            // one device with all their batches.
            let of_device = |device: usize| drawn.chunks(self.batch).skip(device).step_by(devices).flatten().copied();
            let starts = (0..devices).flat_map(of_device).collect();
            let windows = Windows { text: self.text.into(), context };
            DataLoaderBuilder::new(windows).batch_size(self.batch).build(InMemDataset::new(starts))
        };
        let starts = self.text.len() - context;
        let held_out = starts - starts.div_ceil(10);
        let loaders = (loader(0..held_out.max(1), self.steps, count), loader(held_out..starts, VALIDATION_BATCHES, 1));

        let training = SupervisedTraining::new(folder.path(), loaders.0, loaders.1);
        let interrupter = training.interrupter();
        let [weights, optimizer, scheduler] = layout::PARTS.map(|name| Part {
            name,
            folder: folder.clone(),
            origin: origin.clone(),
            interrupter: interrupter.clone(),
        });
        let mut training = training
            .with_training_strategy(strategy.into())
            .metric_train_numeric(LossMetric::new())
            .metric_valid_numeric(LossMetric::new())
            .with_metric_logger(Logs::new(folder, interrupter))
            .with_custom_checkpointers(weights, optimizer, scheduler)
            .with_application_logger(None)
            .num_epochs(self.epochs)
            .summary();
        if let Some(epoch) = latest {
            training = training.checkpoint(epoch);
        }
        let result = adjust(training).launch(Learner::new(model, AdamWConfig::new().init(), self.learning_rate));
        match result.error.as_deref() {
            None => Ok(result.model),
            Some(TrainingError::Checkpoint(CheckpointerError::Unknown(cause))) => Err(anyhow!("{cause}")),
            Some(error) => Err(anyhow!("{error}")),
        }
    }

    fn origin(&self) -> Origin {
        let &GptConfig { context, width, heads, layers } = self.config;
        let shape = [("--context", context), ("--width", width), ("--heads", heads), ("--layers", layers)];
        let origin = Origin::default().with_content("--data", self.text_name, blake3::hash(self.text));
        shape.into_iter().fold(origin.with("--seed", self.seed), |origin, (flag, value)| origin.with(flag, value))
    }
}

/// Carries an error through Burn, which stops the run.
fn failure(error: anyhow::Error) -> CheckpointerError {
    CheckpointerError::Unknown(format!("{error:#}"))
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

macro_rules! student {
    ($model:ty) => {
        impl Student for $model {}

        impl TrainStep for $model {
            type Input = Batch;
            type Output = Loss;

            fn step(&self, Batch(bytes, targets): Batch) -> TrainOutput<Loss> {
                let loss = self.loss(bytes, targets);
                TrainOutput::new(self, loss.backward(), Loss(loss.without_autodiff()))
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
