//! The text to train on. It is bytes, and is taken as it is.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use include_dir::{Dir, include_dir};

static SOURCE: Dir<'_> = include_dir!("$CARGO_MANIFEST_DIR/src");

/// A file, or else this crate's source, with room for a window of `context` bytes and the byte after it.
pub fn read(path: Option<&Path>, context: usize) -> Result<Vec<u8>> {
    let name = path.map_or("the embedded source".into(), |path| path.display().to_string());
    let text = path.map_or_else(|| Ok(concatenate(&SOURCE)), std::fs::read);
    let text = text.with_context(|| format!("cannot read {name}"))?;
    let length = text.len();
    ensure!(length > 0, "{name} is empty");
    ensure!(length > context, "{name} has {length} bytes, and --context {context} needs more than {context}");
    Ok(text)
}

fn concatenate(folder: &Dir<'_>) -> Vec<u8> {
    let files = folder.files().flat_map(|file| file.contents().to_vec());
    files.chain(folder.dirs().flat_map(concatenate)).collect()
}
