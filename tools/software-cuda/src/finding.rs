//! What the driver has caught, and how it makes sure that somebody sees it.

use std::fmt::{self, Display};
use std::fs::OpenOptions;
use std::io::Write;
use std::{env, process};

use crate::settings::SETTINGS;
use crate::status::Error;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    OutOfBounds,
    Misaligned,
    UnwrittenRead,
    Race,
    /// Memory or a register was used while an asynchronous operation still owned it.
    MissingWait,
    MissingFence,
    Deadlock,
    PartialWarp,
    IllegalInstruction,
    Trap,
    /// The program may be right, but the driver cannot tell.
    Unsupported,
}

impl Kind {
    /// The error that every later call in the context returns.
    pub fn error(self) -> Error {
        match self {
            Self::OutOfBounds => Error::ILLEGAL_ADDRESS,
            Self::Misaligned => Error::MISALIGNED_ADDRESS,
            Self::Deadlock => Error::LAUNCH_TIMEOUT,
            Self::PartialWarp | Self::IllegalInstruction | Self::Unsupported => Error::ILLEGAL_INSTRUCTION,
            Self::UnwrittenRead | Self::Race | Self::MissingWait | Self::MissingFence | Self::Trap => {
                Error::LAUNCH_FAILED
            }
        }
    }
}

impl Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::OutOfBounds => "out of bounds",
            Self::Misaligned => "misaligned",
            Self::UnwrittenRead => "unwritten read",
            Self::Race => "race",
            Self::MissingWait => "missing wait",
            Self::MissingFence => "missing fence",
            Self::Deadlock => "deadlock",
            Self::PartialWarp => "partial warp",
            Self::IllegalInstruction => "illegal instruction",
            Self::Trap => "trap",
            Self::Unsupported => "unsupported",
        })
    }
}

#[derive(Debug)]
pub struct Finding {
    pub kind: Kind,
    pub text: String,
}

impl Finding {
    pub fn new(kind: Kind, text: impl Into<String>) -> Self {
        Self { kind, text: text.into() }
    }

    /// A program can swallow an error code, as an autotuner does. So the process ends here, unless the finding has
    /// reached a file that its parent will read.
    pub fn report(&self) {
        let command: Vec<_> = env::args_os().map(|argument| argument.to_string_lossy().into_owned()).collect();
        let text = format!("software CUDA: {}: {}\n    under {}\n", self.kind, self.text, command.join(" "));
        eprint!("{text}");
        let append = |path| OpenOptions::new().create(true).append(true).open(path)?.write_all(text.as_bytes());
        if SETTINGS.findings.as_ref().is_none_or(|path| append(path).is_err()) {
            process::abort();
        }
    }
}

/// Explains a call that a real driver refuses too. That is no finding, since a program may probe for its limits.
pub fn refusal(error: Error, reason: impl Display) -> Error {
    eprintln!("software CUDA refused a call: {reason}");
    error
}
