//! The text to train on. The model takes its bytes.

use std::path::Path;

use anyhow::{Result, ensure};
use include_dir::{Dir, include_dir};

use crate::text;

static SOURCE: Dir<'_> = include_dir!("$CARGO_MANIFEST_DIR/src");

/// A file, or else this crate's source, with room for a window of `context` bytes and the byte after it.
pub fn read(path: Option<&Path>, context: usize) -> Result<Vec<u8>> {
    let (name, text) = (name(path), path.map_or_else(|| Ok(concatenate(&SOURCE)), text::read_bytes)?);
    let length = text.len();
    ensure!(length > 0, "{name} is empty");
    ensure!(length > context, "{name} has {length} bytes, and --context {context} needs more than {context}");
    Ok(text)
}

pub fn name(path: Option<&Path>) -> String {
    path.map_or("the embedded source".into(), |path| path.display().to_string())
}

fn concatenate(folder: &Dir<'_>) -> Vec<u8> {
    let files = folder.files().flat_map(|file| file.contents().to_vec());
    files.chain(folder.dirs().flat_map(concatenate)).collect()
}
