//! A model's tensors, from one safetensors file or several.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use burn::prelude::*;
use burn::tensor::DType;
use burn_store::burn_pack::Tensor as Stored;
use burn_store::{FloatCastAdapter, ModuleSnapshot, ModuleStore, SafetensorsStore, bridge};
use serde::Deserialize;

use super::files::{fetch, read_json};
use super::model::{Gpt2, Gpt2Config};

const EMBEDDING: &str = "wte.weight";
const HEAD: &str = "lm_head.weight";
/// Attention's causal mask, which `transformers` used to save among the weights.
const MASKS: [&str; 2] = [".attn.bias", ".attn.masked_bias"];

#[derive(Deserialize)]
struct Index {
    /// Each tensor's file.
    weight_map: BTreeMap<String, String>,
}

pub struct Weights {
    /// The one file, or the index of several.
    path: PathBuf,
    /// By the model's names. Their bytes are read on demand.
    tensors: BTreeMap<String, Stored>,
}

impl Weights {
    pub fn find(model: &str, config: &Gpt2Config) -> Result<Self> {
        let (path, files) = match fetch(model, "model.safetensors") {
            Ok(path) => (path.clone(), vec![path]),
            Err(absent) => {
                let index = fetch(model, "model.safetensors.index.json").or(Err(absent))?;
                let files = fetch_listed(model, &index)?;
                (index, files)
            }
        };
        let mut tensors = BTreeMap::new();
        for file in files {
            read_into(&mut tensors, &file).with_context(|| format!("cannot use {}", file.display()))?;
        }
        let mut weights = Self { path, tensors };
        weights.tie_head().and_then(|()| weights.ensure_sizes(config)).with_context(|| weights.refusal())?;
        Ok(weights)
    }

    pub fn load(&self, config: &Gpt2Config, device: &Device) -> Result<Gpt2> {
        self.apply(config, device).with_context(|| self.refusal())
    }

    /// The same however the tensors are spread over files.
    pub fn hash(&self) -> Result<blake3::Hash> {
        let mut hasher = blake3::Hasher::new();
        for (name, tensor) in &self.tensors {
            hasher.update(name.as_bytes()).update(&tensor.to_bytes().with_context(|| self.refusal())?);
        }
        Ok(hasher.finalize())
    }

    fn refusal(&self) -> String {
        format!("cannot use {}", self.path.display())
    }

    /// The embedding is also the head, and a file may have it under either name or both.
    fn tie_head(&mut self) -> Result<()> {
        let Some(head) = self.tensors.remove(HEAD) else { return Ok(()) };
        let embedding = self.tensors.entry(EMBEDDING.into()).or_insert_with(|| head.clone());
        let is_tied = embedding.to_bytes()?[..] == head.to_bytes()?[..];
        ensure!(is_tied, "its {HEAD} differs from its {EMBEDDING}, and this example runs only a tied head");
        Ok(())
    }

    /// Those that the model's skeleton is built from, so that a wrong config allocates nothing.
    fn ensure_sizes(&self, config: &Gpt2Config) -> Result<()> {
        let found = &self.tensors.get(EMBEDDING).with_context(|| format!("it has no {EMBEDDING}"))?.shape;
        let expected = Shape::new([config.vocab_size, config.n_embd]);
        ensure!(*found == expected, "its {EMBEDDING} is {found}, and the config says {expected}");
        (0..config.n_layer).map(|layer| format!("h.{layer}.attn.c_attn.weight")).try_for_each(|name| {
            ensure!(self.tensors.contains_key(&name), "it has no {name}");
            Ok(())
        })
    }

    fn apply(&self, config: &Gpt2Config, device: &Device) -> Result<Gpt2> {
        // The whole embedding stays on the host.
        let whole = bridge::to_data(&self.tensors[EMBEDDING])?.convert::<f32>();
        let shards = whole.as_slice::<f32>()?.chunks(config.shard_rows() * config.n_embd).enumerate();
        let shards = shards.map(|(nth, rows)| {
            let shard = TensorData::new(rows.to_vec(), [rows.len() / config.n_embd, config.n_embd]);
            bridge::from_data(shard, format!("wte.{nth}.weight"), None)
        });
        let others = self.tensors.iter().filter(|(name, _)| *name != EMBEDDING).map(|(_, tensor)| tensor.clone());

        let (mut model, adapter) = (config.init(device), Box::new(FloatCastAdapter::to(DType::F32)));
        let outcome = model.apply(others.chain(shards).collect(), None, Some(adapter), false);
        let missing = outcome.missing.iter().map(|(name, _)| format!("it has no {name}"));
        let unused = outcome.unused.iter().min().map(|name| format!("its {name} has no place in the config's model"));
        match outcome.errors.iter().map(ToString::to_string).chain(missing).chain(unused).next() {
            Some(fault) => Err(anyhow!(fault)),
            None => Ok(model),
        }
    }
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

fn read_into(tensors: &mut BTreeMap<String, Stored>, file: &Path) -> Result<()> {
    let mut store = SafetensorsStore::from_file(file)
        .with_key_remapping(r"^transformer\.", "")
        .with_key_remapping(r"(ln_\w+)\.weight$", "$1.gamma")
        .with_key_remapping(r"(ln_\w+)\.bias$", "$1.beta");
    for (name, tensor) in store.get_all_tensors()? {
        if !MASKS.iter().any(|mask| name.ends_with(mask)) {
            ensure!(tensors.insert(name.clone(), tensor.clone()).is_none(), "its {name} is in another file too");
        }
    }
    Ok(())
}
