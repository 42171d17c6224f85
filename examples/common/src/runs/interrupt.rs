use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::Result;

static HAS_COME: AtomicBool = AtomicBool::new(false);

/// Ctrl-C, which asks a run to save and stop after its step.
pub struct Interrupt(());

impl Interrupt {
    /// A process can do so once.
    pub fn catch() -> Result<Self> {
        ctrlc::set_handler(|| match HAS_COME.swap(true, Ordering::Relaxed) {
            false => eprintln!("saving after this step; Ctrl-C again stops at once"),
            true => std::process::exit(130),
        })?;
        Ok(Self(()))
    }

    pub fn has_come(&self) -> bool {
        HAS_COME.load(Ordering::Relaxed)
    }
}
