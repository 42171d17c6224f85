//! Where a run goes on from, and room for what it will write.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};

use super::layout;
use crate::gpt::GptConfig;
use crate::runs::{Origin, RunFolder, ensure_finite};

/// The latest whole epoch, if it is sound and of this run. The names of those after it, up to `last`, are made free.
pub fn prepare(folder: &RunFolder, origin: &Origin, config: &GptConfig, last: usize) -> Result<Option<usize>> {
    let (root, epochs) = (folder.path(), layout::epochs_in(folder.path()));
    let records = |epoch| layout::PARTS.map(|part| root.join(layout::record(part, epoch)));
    // An epoch's records are written side by side, so a run that was killed may have left only some.
    let latest = epochs.iter().copied().rfind(|epoch| records(*epoch).iter().all(|path| path.exists()));
    let kept = latest.map(|epoch| read_origin(&root.join(layout::origin(epoch)))).transpose()?.flatten();
    let older_format = kept.is_none().then(|| ensure_older_format(root, config));
    let is_older_format = matches!(older_format, Some(Ok(())));

    if let Some(epoch) = latest {
        older_format.transpose().with_context(|| format!("cannot use {}", root.display()))?;
        origin.ensure_same(kept.as_ref(), &root.join(layout::record(layout::MODEL, epoch)))?;
        for path in records(epoch) {
            ensure_finite(&path).with_context(|| format!("cannot use {}", path.display()))?;
        }
    }
    let unfinished = epochs.into_iter().filter(|epoch| *epoch > latest.unwrap_or(0));
    for name in unfinished.filter(|epoch| is_older_format || *epoch <= last).flat_map(layout::files) {
        folder.remove(&name)?;
        if is_older_format && root.join(&name).exists() {
            set_aside(folder, &name)?;
        }
        folder.ensure_vacant(&name)?;
    }
    Ok(latest)
}

fn read_origin(path: &Path) -> Result<Option<Origin>> {
    let read = || anyhow::Ok(serde_json::from_slice(&fs::read(path)?)?);
    path.exists().then(read).transpose().with_context(|| format!("cannot use {}", path.display()))
}

/// The older format has the model's shape in `model.json`, in place of origins. Another count of heads would load
/// without complaint.
fn ensure_older_format(root: &Path, config: &GptConfig) -> Result<()> {
    ensure!(root.join(layout::CHECKPOINTS).is_dir(), "it has no checkpoints");
    let found =
        fs::read_to_string(root.join("model.json")).context("its checkpoints do not say which model they hold")?;
    let wanted = serde_json::to_string(config)?;
    ensure!(found == wanted, "its checkpoints are of {found}, and the arguments ask for {wanted}");
    Ok(())
}

/// The older format has no list of the run's files, so those of an epoch that was cut short may be a user's.
fn set_aside(folder: &RunFolder, name: &Path) -> Result<()> {
    let new_name = name.with_added_extension("earlier");
    folder.ensure_vacant(&new_name)?;
    let (from, to) = (folder.path().join(name), folder.path().join(new_name));
    fs::rename(&from, &to)?;
    eprintln!("warning: {} is of an unfinished epoch, and is now {}", from.display(), to.display());
    Ok(())
}
