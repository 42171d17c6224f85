use std::collections::BTreeMap;
use std::fmt::Display;
use std::path::Path;

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

/// What a run began with, by the name of each flag or setting. Every checkpoint keeps it.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Origin(BTreeMap<String, Setting>);

#[derive(Clone, Serialize, Deserialize)]
struct Setting {
    value: String,
    /// Of what the value names. It decides in the value's place, so that a file may move.
    #[serde(skip_serializing_if = "Option::is_none")]
    blake3: Option<String>,
}

impl Origin {
    pub fn with(mut self, name: &str, value: impl Display) -> Self {
        self.0.insert(name.into(), Setting { value: value.to_string(), blake3: None });
        self
    }

    pub fn with_content(mut self, name: &str, value: impl Display, content: blake3::Hash) -> Self {
        self.0.insert(name.into(), Setting { value: value.to_string(), blake3: Some(content.to_string()) });
        self
    }

    /// Refuses a checkpoint that began otherwise. One that kept no origin passes with a warning.
    pub fn ensure_same(&self, kept: Option<&Self>, checkpoint: &Path) -> Result<()> {
        let checkpoint = checkpoint.display();
        let Some(kept) = kept else {
            eprintln!(
                "warning: {checkpoint} does not say which data and weights it began with, so they cannot be checked; \
                 this run will not remove it"
            );
            return Ok(());
        };
        let differences: Vec<String> =
            self.0.iter().filter_map(|(name, now)| difference(name, kept.0.get(name), now)).collect();
        ensure!(
            differences.is_empty(),
            "{checkpoint} began with {}; use another folder for a new run",
            differences.join(", and with ")
        );
        Ok(())
    }
}

fn difference(name: &str, then: Option<&Setting>, now: &Setting) -> Option<String> {
    let Some(then) = then else { return Some(format!("no {name}")) };
    if now.blake3.is_some() && then.blake3 == now.blake3 {
        None
    } else if then.value != now.value {
        Some(format!("{name} {}, which differs from {}", then.value, now.value))
    } else {
        (then.blake3 != now.blake3).then(|| format!("{name} {}, which has changed since", then.value))
    }
}
