use std::fmt::Display;

use cubecl::server::{LaunchError, ServerError};

/// Why a device cannot run a plan.
#[derive(Clone, Debug, PartialEq, Eq, Hash, thiserror::Error)]
#[non_exhaustive]
pub enum Refusal {
    /// The plan needs more of something than there is.
    #[error("it needs {needed} {what}, and the limit is {limit}")]
    #[non_exhaustive]
    Limit {
        /// What ran out, such as "bytes of shared memory".
        what: &'static str,
        /// How much the plan needs.
        needed: u64,
        /// How much it may have.
        limit: u64,
    },
    /// The device lacks a feature that the plan uses.
    #[error("the device has no {0}")]
    Missing(String),
    /// The plan contradicts itself, on any device.
    #[error("{0}")]
    Malformed(&'static str),
    /// An instruction or a loader of the plan gave wrong sums on this device, or did not run.
    #[error("`{path}` failed its self-check: {cause}")]
    #[non_exhaustive]
    FailedCheck {
        /// The instruction, the loader and the type, such as `mma async f16`.
        path: String,
        /// What happened.
        cause: String,
    },
    // The last two reach users only as text.
    #[doc(hidden)]
    #[error("the launch failed: {0}")]
    #[non_exhaustive]
    Launch(String),
    #[doc(hidden)]
    #[error("its memory could not be had: {0}")]
    #[non_exhaustive]
    Memory(String),
}

impl Refusal {
    /// Why a buffer was left unwritten.
    pub(crate) fn of_failure(error: &ServerError) -> Self {
        fn is_of_memory(error: &ServerError) -> bool {
            match error {
                ServerError::Unwritten { root, .. } => is_of_memory(root),
                ServerError::Several { errors, .. } => errors.iter().any(is_of_memory),
                other => matches!(other, ServerError::Io(_) | ServerError::Launch(LaunchError::OutOfMemory { .. })),
            }
        }
        if is_of_memory(error) { Self::Memory(error.to_string()) } else { Self::Launch(error.to_string()) }
    }

    pub(crate) fn unless_within(what: &'static str, needed: usize, limit: usize) -> Result<(), Self> {
        if needed <= limit {
            return Ok(());
        }
        Err(Self::Limit { what, needed: needed as u64, limit: limit as u64 })
    }

    pub(crate) fn unless_present(present: bool, feature: impl Display) -> Result<(), Self> {
        if present { Ok(()) } else { Err(Self::Missing(feature.to_string())) }
    }

    pub(crate) fn unless(holds: bool, rule: &'static str) -> Result<(), Self> {
        if holds { Ok(()) } else { Err(Self::Malformed(rule)) }
    }
}
