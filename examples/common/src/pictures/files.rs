//! The files under a folder, each once, and an account of what is left out.

use std::collections::{BTreeMap, HashSet};
use std::ffi::OsStr;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use walkdir::WalkDir;

const REPEATED: &str = "a link to what is read already";

/// Paths by the reason for which they are not read.
#[derive(Default)]
pub struct LeftOut(BTreeMap<String, Vec<PathBuf>>);

impl LeftOut {
    pub fn add(&mut self, reason: impl Into<String>, path: &Path) {
        self.0.entry(reason.into()).or_default().push(path.into());
    }

    pub fn print(&self) {
        for (reason, paths) in &self.0 {
            let more = if paths.len() > 1 { format!(" and {} more", paths.len() - 1) } else { String::new() };
            eprintln!("left out {}{more}: {reason}", paths[0].display());
        }
    }
}

/// In order of name, through links. What is hidden is left out, such as the `._cat.jpg` that macOS puts in archives.
pub fn list(root: &Path, left_out: &mut LeftOut) -> Result<Vec<PathBuf>> {
    let resolve = |path: &Path| path.canonicalize().with_context(|| format!("cannot read {}", path.display()));
    let (real_root, mut seen, mut files) = (resolve(root)?, HashSet::new(), Vec::new());
    let mut walk = WalkDir::new(root).follow_links(true).min_depth(1).sort_by_file_name().into_iter();
    while let Some(entry) = walk.next() {
        let entry = match entry {
            Ok(entry) => entry,
            Err(error) => {
                let path = error.path().unwrap_or(root).to_path_buf();
                match error.into_io_error() {
                    None => left_out.add(REPEATED, &path),
                    Some(_) if path.is_symlink() && !path.exists() => left_out.add("a link to nothing", &path),
                    Some(error) => return Err(error).with_context(|| format!("cannot read {}", path.display())),
                }
                continue;
            }
        };
        let target = resolve(entry.path())?;
        // Such a target is read at its own place, which gives its class.
        let is_within = target.strip_prefix(&real_root).is_ok_and(|rest| !rest.iter().any(is_hidden));
        let leads_back = entry.path_is_symlink() && (is_within || real_root.starts_with(&target));
        let reason = if is_hidden(entry.file_name()) {
            "hidden"
        } else if leads_back || !seen.insert(target) {
            REPEATED
        } else if entry.file_type().is_dir() {
            continue;
        } else if entry.file_type().is_file() {
            files.push(entry.into_path());
            continue;
        } else {
            "not a file"
        };
        left_out.add(reason, entry.path());
        if entry.file_type().is_dir() {
            walk.skip_current_dir();
        }
    }
    Ok(files)
}

fn is_hidden(name: &OsStr) -> bool {
    name.as_encoded_bytes().starts_with(b".")
}
