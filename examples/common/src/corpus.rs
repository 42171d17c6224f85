//! The text to train on. The model takes its bytes.

use std::path::Path;

use anyhow::{Result, ensure};

use crate::{BOOK, text};

/// A file, or else the built-in book, with room for a window of `context` bytes and the byte after it.
pub fn read(path: Option<&Path>, context: usize) -> Result<Vec<u8>> {
    let (name, text) = (name(path), path.map_or_else(|| Ok(BOOK.into()), text::read_bytes)?);
    let length = text.len();
    ensure!(length > 0, "{name} is empty");
    ensure!(length > context, "{name} has {length} bytes, and --context {context} needs more than {context}");
    Ok(text)
}

pub fn name(path: Option<&Path>) -> String {
    path.map_or("the built-in book".into(), |path| path.display().to_string())
}
