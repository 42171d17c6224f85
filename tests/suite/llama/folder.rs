//! The tiny Llama in a folder of its own, for tests that change its settings and launch no kernel.

use std::fmt::Debug;
use std::path::Path;

use anyhow::Result;
use burn_tile_examples::hub::read_json;
use burn_tile_examples::llama::pretrained::PretrainedLlama;
use burn_tile_examples::llama::storage::Storage;
use gguf_rs_lib::prelude::MetadataValue;
use serde_json::{Value, json};
use tempfile::TempDir;

use super::files::{Contents, publish_in, write_gguf};
use crate::finetune_runs::put;

pub struct Folder(TempDir);

impl Folder {
    pub fn new() -> Self {
        let folder = tempfile::tempdir().unwrap();
        publish_in(folder.path());
        Self(folder)
    }

    pub fn path(&self) -> &Path {
        self.0.path()
    }

    /// Saves the file as an editor on Windows may.
    pub fn with_text(self, file: &str, text: &str) -> Self {
        put(&self.path().join(file), format!("\u{feff}{}", text.replace('\n', "\r\n")));
        self
    }

    /// Adds the settings to those that `file.json` has.
    pub fn with(self, file: &str, settings: Value) -> Self {
        let file = format!("{file}.json");
        let mut all = read_json(&self.path().join(&file)).unwrap_or(json!({}));
        settings.as_object().unwrap().iter().for_each(|(key, value)| all[key] = value.clone());
        self.with_text(&file, &format!("{all:#}"))
    }

    pub fn find(&self) -> Result<PretrainedLlama> {
        PretrainedLlama::find(self.path().to_str().unwrap(), None, None)
    }

    pub fn gguf(&self, metadata: &[(&str, MetadataValue)]) -> Result<PretrainedLlama> {
        self.changed_gguf(|it| it.metadata.extend(metadata.iter().map(|(key, value)| (key.to_string(), value.clone()))))
    }

    pub fn changed_gguf(&self, change: impl FnOnce(&mut Contents)) -> Result<PretrainedLlama> {
        let path = self.path().join("model.gguf");
        write_gguf(path.to_str().unwrap(), Storage::F32, change);
        PretrainedLlama::find(path.to_str().unwrap(), None, None)
    }
}

#[track_caller]
pub fn assert_refused<T>(outcome: Result<T>, cause: impl AsRef<str> + Debug) {
    let message = format!("{:#}", outcome.err().unwrap_or_else(|| panic!("{cause:?} is not refused")));
    assert!(message.contains(cause.as_ref()), "{message}");
}
