//! Text files as editors save them.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use encoding_rs::Encoding;

/// UTF-8 if the file has a byte-order mark, which is dropped, and else its bytes as they are.
pub fn read_bytes(path: &Path) -> Result<Vec<u8>> {
    let text = fs::read(path).map_err(Into::into).and_then(decode);
    text.with_context(|| format!("cannot read {}", path.display()))
}

pub fn read(path: &Path) -> Result<String> {
    String::from_utf8(read_bytes(path)?).with_context(|| format!("cannot read {}; save it as UTF-8", path.display()))
}

/// The lines that are not blank, trimmed, each with its number. They may end as on any system.
pub fn numbered_lines(text: &str) -> Vec<(usize, &str)> {
    (1..).zip(text.lines().flat_map(|it| it.split('\r')).map(str::trim)).filter(|it| !it.1.is_empty()).collect()
}

fn decode(mut bytes: Vec<u8>) -> Result<Vec<u8>> {
    if let Some((encoding, mark)) = Encoding::for_bom(&bytes) {
        let text = encoding.decode_without_bom_handling_and_without_replacement(&bytes[mark..]);
        let text = text.with_context(|| format!("it is marked as {}, and is not valid as that", encoding.name()))?;
        bytes = text.into_owned().into_bytes();
    }
    ensure!(!bytes.contains(&0), "it has NUL bytes, as UTF-16 with no byte-order mark does; save it as UTF-8");
    Ok(bytes)
}
