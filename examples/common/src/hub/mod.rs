//! Where a model's files are: in a folder, or on the Hugging Face hub.

pub mod settings;
pub mod tokenizing;

use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Context, Result, anyhow, ensure};
use hf_hub::progress::{DownloadEvent, Progress, ProgressEvent, ProgressHandler};
use hf_hub::{HFClientSync, HFError};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use serde::de::DeserializeOwned;

use crate::text;

/// Whether the hub has failed to answer. Each further request would wait for its retries.
static IS_HUB_DOWN: AtomicBool = AtomicBool::new(false);
/// A model has either one file of weights, or an index of several.
pub const WEIGHTS: [&str; 2] = ["model.safetensors", "model.safetensors.index.json"];
pub const ADAPTER_WEIGHTS: &str = "adapter_model.safetensors";

/// `model` is a folder, or else a name on the hub.
pub fn fetch(model: &str, file: &str) -> Result<PathBuf> {
    locate(model, file, true)?.with_context(|| format!("{model} has no {file}"))
}

pub fn fetch_if_any(model: &str, file: &str) -> Result<Option<PathBuf>> {
    locate(model, file, false)
}

fn locate(model: &str, file: &str, is_required: bool) -> Result<Option<PathBuf>> {
    let folder = Path::new(model);
    if folder.exists() || folder.is_absolute() || model.starts_with('.') {
        ensure!(folder.is_dir(), "{model} is not a folder");
        return Ok(Some(folder.join(file)).filter(|it| it.is_file()));
    }
    let (owner, name) = hf_hub::split_id(model);
    let repository = HFClientSync::new()?.model(owner, name);
    let get = |file: &str, from_cache| {
        let style = ProgressStyle::with_template("{msg} {wide_bar} {bytes}/{total_bytes}").expect("it is a template");
        let bar = ProgressBar::no_length()
            .with_style(style)
            .with_message(file.to_owned())
            .with_finish(ProgressFinish::AndClear);
        let request = repository.download_file().filename(file).local_files_only(from_cache);
        match request.progress(Progress::new(Bar(bar))).send() {
            Err(HFError::EntryNotFound { .. }) => Ok(None),
            outcome => outcome.map(Some),
        }
    };
    // The client turns to its cache neither when the hub limits its rate, nor for a file that it knows to be absent.
    let from_cache = || {
        get(file, true).ok().or_else(|| {
            // The weights are fetched last, so a model that has them has been run before.
            let was_run = WEIGHTS.iter().chain([&ADAPTER_WEIGHTS]).any(|it| matches!(get(it, true), Ok(Some(_))));
            (was_run && !is_required).then(|| {
                eprintln!("warning: the hub does not answer, so {model} runs without any {file} that it may have");
                None
            })
        })
    };
    if let Some(found) = IS_HUB_DOWN.load(Ordering::Relaxed).then(from_cache).flatten() {
        return Ok(found);
    }
    let found = match get(file, false) {
        Err(cause @ (HFError::RateLimited { .. } | HFError::Request { .. } | HFError::Http { .. })) => {
            IS_HUB_DOWN.store(true, Ordering::Relaxed);
            from_cache().ok_or(cause)
        }
        outcome => outcome,
    };
    found.map_err(|cause| anyhow!("{model} is not a folder, and the hub did not give its {file}: {cause}"))
}

pub fn read_json<T: DeserializeOwned>(path: &Path) -> Result<T> {
    serde_json::from_str(&text::read(path)?).with_context(|| format!("cannot use {}", path.display()))
}

struct Bar(ProgressBar);

impl ProgressHandler for Bar {
    fn on_progress(&self, event: &ProgressEvent) {
        let [done, total] = match event {
            ProgressEvent::Download(DownloadEvent::AggregateProgress { bytes_completed, total_bytes, .. }) => {
                [*bytes_completed, *total_bytes]
            }
            ProgressEvent::Download(DownloadEvent::Progress { files }) if !files.is_empty() => {
                [files[0].bytes_completed, files[0].total_bytes]
            }
            _ => return,
        };
        self.0.set_length(total);
        self.0.set_position(done);
    }
}
