//! The names of an epoch's files. All but its origin's are Burn's.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use burn::train::metric::store::Split;

pub const CHECKPOINTS: &str = "checkpoint";
pub const MODEL: &str = "model";
pub const PARTS: [&str; 3] = [MODEL, "optim", "scheduler"];

pub fn record(part: &str, epoch: usize) -> PathBuf {
    format!("{CHECKPOINTS}/{part}-{epoch}.bpk").into()
}

pub fn origin(epoch: usize) -> PathBuf {
    format!("{CHECKPOINTS}/origin-{epoch}.json").into()
}

pub fn log(split: &Split, epoch: usize) -> PathBuf {
    format!("{split}/epoch-{epoch}/Loss.log").into()
}

pub fn files(epoch: usize) -> impl Iterator<Item = PathBuf> {
    let records = PARTS.map(|part| record(part, epoch));
    records.into_iter().chain([origin(epoch), log(&Split::Train, epoch), log(&Split::Valid, epoch)])
}

/// Every epoch that may have a file in `folder`.
pub fn epochs_in(folder: &Path) -> BTreeSet<usize> {
    let inner = [CHECKPOINTS, "train", "valid"].into_iter().flat_map(|name| folder.join(name).read_dir());
    let entries = inner.flatten().flatten();
    entries.filter_map(|it| it.path().file_stem()?.to_str()?.rsplit_once('-')?.1.parse().ok()).collect()
}
