//! Burn's checkpoints, kept off a user's files, and only of a run that is sound.

use std::fs;
use std::sync::Arc;

use anyhow::{Context, Result};
use burn::train::Interrupter;
use burn::train::checkpoint::{Checkpoint, Checkpointer, CheckpointerError};

use super::{failure, layout};
use crate::runs::{Origin, RunFolder, ensure_finite};

/// Keeps one of a checkpoint's three records. Burn runs each on its own thread, and may ask for more before it sees
/// that the run has failed. From then on nothing is saved or removed, so the last sound checkpoint stays.
pub struct Part {
    pub name: &'static str,
    pub folder: Arc<RunFolder>,
    pub origin: Origin,
    pub interrupter: Interrupter,
}

impl Part {
    fn add(&self, epoch: usize, record: impl Checkpoint) -> Result<()> {
        self.folder.add(layout::record(self.name, epoch), |path| {
            record.save(path.into())?;
            ensure_finite(path).context("training diverged; try a lower --learning-rate")?;
            match self.name {
                // The origin comes before the model and goes after it, so that no whole checkpoint lacks it.
                layout::MODEL => self
                    .folder
                    .add(layout::origin(epoch), |path| Ok(fs::write(path, serde_json::to_vec(&self.origin)?)?)),
                _ => Ok(()),
            }
        })
    }

    fn remove(&self, epoch: usize) -> Result<()> {
        self.folder.remove(layout::record(self.name, epoch))?;
        match self.name {
            layout::MODEL => self.folder.remove(layout::origin(epoch)),
            _ => Ok(()),
        }
    }

    fn unless_failed(&self, work: impl FnOnce() -> Result<()>) -> Result<(), CheckpointerError> {
        self.interrupter.error().map_or_else(work, |_| Ok(())).map_err(failure)
    }
}

impl<R: Checkpoint> Checkpointer<R> for Part {
    fn save(&self, epoch: usize, record: R) -> Result<(), CheckpointerError> {
        self.unless_failed(|| self.add(epoch, record).with_context(|| format!("cannot save epoch {epoch}")))
    }

    fn delete(&self, epoch: usize) -> Result<(), CheckpointerError> {
        self.unless_failed(|| self.remove(epoch))
    }

    fn restore(&self, epoch: usize) -> Result<R, CheckpointerError> {
        R::load(self.folder.path().join(layout::record(self.name, epoch)))
    }
}
