//! Burn's logs of the loss, kept off a user's files, and watched for a loss that is not finite.

use std::collections::HashSet;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Result, ensure};
use burn::train::Interrupter;
use burn::train::logger::{FileMetricLogger, MetricLogger};
use burn::train::metric::store::{EpochSummary, MetricsUpdate, Split};
use burn::train::metric::{MetricDefinition, NumericEntry};

use super::{failure, layout};
use crate::runs::RunFolder;

/// It has its own thread. Burn waits for it to choose the best epoch, so a failure here comes before the save.
pub struct Logs {
    files: FileMetricLogger,
    folder: Arc<RunFolder>,
    begun: HashSet<PathBuf>,
    interrupter: Interrupter,
}

impl Logs {
    pub fn new(folder: Arc<RunFolder>, interrupter: Interrupter) -> Self {
        Self { files: FileMetricLogger::new(folder.path()), folder, begun: HashSet::new(), interrupter }
    }

    fn try_log(&mut self, update: MetricsUpdate, epoch: usize, split: &Split) -> Result<()> {
        for loss in update.entries_numeric.iter().flat_map(|it| &it.numeric_entry).map(NumericEntry::current) {
            ensure!(loss.is_finite(), "the loss is {loss} in epoch {epoch}; try a lower --learning-rate");
        }
        let name = layout::log(split, epoch);
        if !self.begun.contains(&name) {
            self.folder.add_log(&name)?;
            self.begun.insert(name);
        }
        self.files.log(update, epoch, split);
        Ok(())
    }
}

impl MetricLogger for Logs {
    fn log(&mut self, update: MetricsUpdate, epoch: usize, split: &Split) {
        let outcome = self.try_log(update, epoch, split);
        self.interrupter.fail_on_error(outcome.map_err(failure));
    }

    fn read_numeric(&mut self, name: &str, epoch: usize, split: &Split) -> Result<Vec<NumericEntry>, String> {
        self.files.read_numeric(name, epoch, split)
    }

    fn log_metric_definition(&mut self, definition: MetricDefinition) {
        self.files.log_metric_definition(definition);
    }

    fn log_epoch_summary(&mut self, summary: EpochSummary) {
        self.files.log_epoch_summary(summary);
    }
}
