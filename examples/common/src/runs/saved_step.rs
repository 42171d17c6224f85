//! A checkpoint is a folder `step-N`, which gets that name only once it is whole.

use std::fs;
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use super::RunFolder;

pub struct SavedStep {
    pub path: PathBuf,
    pub step: usize,
}

impl SavedStep {
    /// Has `write` fill a new one, and then removes those before it.
    pub fn add(folder: &RunFolder, step: usize, write: impl FnOnce(&Path) -> Result<()>) -> Result<()> {
        folder.add(name(step), |path| {
            fs::create_dir(path)?;
            write(path)
        })?;
        Self::named_in(folder.path())?
            .into_iter()
            .filter(|it| it.step < step)
            .try_for_each(|it| folder.remove(name(it.step)))
    }

    /// Ctrl-C saves at any step, so each of `steps` needs its name.
    pub fn ensure_room(folder: &RunFolder, steps: RangeInclusive<usize>) -> Result<()> {
        let mut taken = Self::named_in(folder.path())?.into_iter().filter(|it| steps.contains(&it.step));
        taken.try_for_each(|it| folder.ensure_vacant(name(it.step)))
    }

    /// A folder with none of a checkpoint's `files` is a user's own.
    pub fn latest(folder: &Path, files: &[&str]) -> Result<Option<Self>> {
        let has_a_part = |it: &Self| files.iter().any(|file| it.path.join(file).exists());
        Ok(Self::named_in(folder)?.into_iter().filter(has_a_part).max_by_key(|it| it.step))
    }

    pub fn read<T>(&self, file: &str, read: impl FnOnce(&Path) -> Result<T>) -> Result<T> {
        let path = self.path.join(file);
        read(&path).with_context(|| format!("cannot use {}", path.display()))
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
}

fn name(step: usize) -> String {
    format!("step-{step}")
}
