//! Where a model's files are: in a folder, or on the Hugging Face hub.

pub mod settings;
pub mod tokenizing;

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Context, Result, anyhow, ensure};
use burn::module::Module;
use burn_store::burn_pack::Tensor as Stored;
use burn_store::{ModuleAdapter, ModuleSnapshot, ModuleStore, SafetensorsStore};
use hf_hub::progress::{DownloadEvent, Progress, ProgressEvent, ProgressHandler};
use hf_hub::{HFClientSync, HFError};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use tokenizers::Tokenizer;

use crate::text;

/// Whether the hub has failed to answer. Each further request would wait for its retries.
static IS_HUB_DOWN: AtomicBool = AtomicBool::new(false);
const WEIGHTS: [&str; 2] = ["model.safetensors", "model.safetensors.index.json"];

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
            let was_run = WEIGHTS.iter().any(|it| matches!(get(it, true), Ok(Some(_))));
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

fn saved_tokenizer(model: &str) -> Result<Tokenizer> {
    let path = fetch(model, "tokenizer.json")?;
    text::read(&path)?.parse().map_err(|cause| anyhow!("cannot use {}: {cause}", path.display()))
}

pub fn tokenizer(model: &str) -> Result<Tokenizer> {
    let mut tokenizer = saved_tokenizer(model)?;
    // Fine-tuned models often keep the settings that cut their examples to one length.
    tokenizer.with_padding(None).with_truncation(None).map_err(anyhow::Error::from_boxed)?;
    Ok(tokenizer)
}

/// The path of the one safetensors file or of the index of several, and the tensors, whose bytes are read on demand.
/// `renames` are patterns with their replacements.
pub fn tensors(model: &str, renames: &[(&str, &str)]) -> Result<(PathBuf, BTreeMap<String, Stored>)> {
    let (path, files) = match fetch(model, WEIGHTS[0]) {
        Ok(path) => (path.clone(), vec![path]),
        Err(absent) => {
            let index = fetch(model, WEIGHTS[1]).or(Err(absent))?;
            let files = fetch_listed(model, &index)?;
            (index, files)
        }
    };
    let mut tensors = BTreeMap::new();
    for file in files {
        let mut store = renames
            .iter()
            .fold(SafetensorsStore::from_file(&file), |store, (from, to)| store.with_key_remapping(from, *to));
        let refusal = || format!("cannot use {}", file.display());
        for (name, tensor) in store.get_all_tensors().with_context(refusal)? {
            ensure!(
                tensors.insert(name.clone(), tensor.clone()).is_none(),
                "{}: its {name} is in another file too",
                refusal()
            );
        }
    }
    Ok((path, tensors))
}

/// Gives each of the model's parameters its tensor. None may be missing, and none left over.
pub fn apply<M: Module>(mut model: M, tensors: Vec<Stored>, adapter: impl ModuleAdapter + 'static) -> Result<M> {
    let outcome = model.apply(tensors, None, Some(Box::new(adapter)), false);
    let missing = outcome.missing.iter().map(|(name, _)| format!("it has no {name}"));
    let unused = outcome.unused.iter().min().map(|name| format!("its {name} has no place in the config's model"));
    match outcome.errors.iter().map(ToString::to_string).chain(missing).chain(unused).next() {
        Some(fault) => Err(anyhow!(fault)),
        None => Ok(model),
    }
}

#[derive(Deserialize)]
struct Index {
    /// Each tensor's file.
    weight_map: BTreeMap<String, String>,
}

fn fetch_listed(model: &str, index: &Path) -> Result<Vec<PathBuf>> {
    let files = BTreeSet::from_iter(read_json::<Index>(index)?.weight_map.into_values());
    let fetch_beside = |file: &String| {
        let is_beside = Path::new(file).file_name() == Some(file.as_ref());
        ensure!(is_beside, "{} lists {file}, which is not in the model's folder", index.display());
        fetch(model, file)
    };
    files.iter().map(fetch_beside).collect()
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
