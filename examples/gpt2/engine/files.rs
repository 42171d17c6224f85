//! Where a model's files are: in a folder, or on the Hugging Face hub.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use hf_hub::{HFClientSync, HFError};
use serde::de::DeserializeOwned;

use crate::text;

/// `model` is a folder, or else a name on the hub.
pub fn fetch(model: &str, file: &str) -> Result<PathBuf> {
    let folder = Path::new(model);
    if folder.exists() || folder.is_absolute() || model.starts_with('.') {
        ensure!(folder.is_dir(), "{model} is not a folder");
        ensure!(folder.join(file).is_file(), "{model} has no {file}");
        return Ok(folder.join(file));
    }
    let (owner, name) = hf_hub::split_id(model);
    let repository = HFClientSync::new()?.model(owner, name);
    let get = |from_cache| repository.download_file().filename(file).local_files_only(from_cache).send();
    // The client turns to its cache when the hub is down, and not when the hub limits its rate.
    let found = match get(false) {
        Err(cause @ HFError::RateLimited { .. }) => get(true).or(Err(cause)),
        outcome => outcome,
    };
    found.map_err(|cause| anyhow!("{model} is not a folder, and the hub did not give its {file}: {cause}"))
}

pub fn read_json<T: DeserializeOwned>(path: &Path) -> Result<T> {
    serde_json::from_str(&text::read(path)?).with_context(|| format!("cannot use {}", path.display()))
}
