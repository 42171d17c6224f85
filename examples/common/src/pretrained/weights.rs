//! A model's tensors, from one safetensors file or several.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use burn::module::Module;
use burn_store::burn_pack::Tensor as Stored;
use burn_store::{ModuleAdapter, ModuleSnapshot, ModuleStore, SafetensorsStore};
use serde::Deserialize;

use crate::hub::{WEIGHTS, fetch, read_json};

pub struct Weights {
    /// The one file, or the index of several.
    path: PathBuf,
    /// The tensors have the names of the model's parameters. Their bytes are read on demand.
    pub tensors: BTreeMap<String, Stored>,
}

impl Weights {
    /// `renames` are patterns of names, each with its replacement.
    pub(super) fn find(model: &str, renames: &[(&str, &str)]) -> Result<Self> {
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
            let store = SafetensorsStore::from_file(&file);
            let mut store = renames.iter().fold(store, |store, (from, to)| store.with_key_remapping(from, *to));
            let refusal = || format!("cannot use {}", file.display());
            for (name, tensor) in store.get_all_tensors().with_context(refusal)? {
                let is_new = tensors.insert(name.clone(), tensor.clone()).is_none();
                ensure!(is_new, "{}: its {name} is in another file too", refusal());
            }
        }
        Ok(Self { path, tensors })
    }

    /// Names the file. The other methods give only a cause, so that a caller can put this before several checks at once.
    pub fn refusal(&self) -> String {
        format!("cannot use {}", self.path.display())
    }

    pub fn get(&self, name: &str) -> Result<&Stored> {
        self.tensors.get(name).with_context(|| format!("it has no {name}"))
    }

    /// Gives the tensor only if it has the `shape` that follows from the config.
    pub fn get_shaped(&self, name: &str, shape: &[usize]) -> Result<&Stored> {
        let tensor = self.get(name)?;
        ensure!(tensor.shape[..] == *shape, "its {name} is {}, and the config says {shape:?}", tensor.shape);
        Ok(tensor)
    }

    pub fn ensure_all_used(&self, is_used: impl Fn(&str) -> bool) -> Result<()> {
        match self.tensors.keys().find(|name| !is_used(name)) {
            Some(name) => bail!(unplaced(name)),
            None => Ok(()),
        }
    }

    /// The hash is the same however the tensors are spread over files. Checkpoints store it.
    pub fn hash(&self) -> Result<blake3::Hash> {
        let mut hasher = blake3::Hasher::new();
        for (name, tensor) in &self.tensors {
            hasher.update(name.as_bytes()).update(&tensor.to_bytes()?);
        }
        Ok(hasher.finalize())
    }
}

/// Gives each of the model's parameters its tensor. None may be missing, and none left over.
pub fn fill<M: Module>(mut model: M, tensors: Vec<Stored>, adapter: impl ModuleAdapter + 'static) -> Result<M> {
    let outcome = model.apply(tensors, None, Some(Box::new(adapter)), false);
    let missing = outcome.missing.iter().map(|(name, _)| format!("it has no {name}"));
    let unused = outcome.unused.iter().min().map(|name| unplaced(name));
    match outcome.errors.iter().map(ToString::to_string).chain(missing).chain(unused).next() {
        Some(fault) => Err(anyhow!(fault)),
        None => Ok(model),
    }
}

fn unplaced(name: &str) -> String {
    format!("its {name} has no place in the config's model")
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
