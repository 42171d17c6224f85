//! A plot ends with its own hash, so that it replaces an earlier plot and never a file that someone made or edited.

use std::fs;
use std::path::{self, Path};

use anyhow::{Context, Result, ensure};

const SEAL: &str = "<!-- burn-tile plot ";

/// Changes nothing, so that it can come before minutes of training.
pub fn ensure_writable(path: &Path) -> Result<()> {
    let probe = || -> Result<()> {
        let Ok(found) = path.metadata() else {
            tempfile::tempfile_in(path::absolute(path)?.parent().unwrap_or(path))?;
            return Ok(());
        };
        fs::File::options().append(true).open(path)?;
        let is_plot = || {
            let text = fs::read_to_string(path).unwrap_or_default();
            text.rsplit_once(SEAL).is_some_and(|(svg, _)| sealed(svg) == text)
        };
        ensure!(
            found.len() == 0 || is_plot(),
            "it is not as --compare drew it; move it, or give --compare another name"
        );
        Ok(())
    };
    probe().with_context(|| format!("cannot write {}", path.display()))
}

pub fn write(path: &Path, svg: &str) -> Result<()> {
    ensure_writable(path)?;
    fs::write(path, sealed(svg)).with_context(|| format!("cannot write {}", path.display()))
}

fn sealed(svg: &str) -> String {
    format!("{svg}{SEAL}{} -->\n", blake3::hash(svg.as_bytes()))
}
