use std::fmt::Display;

/// Why a device cannot run a plan.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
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
    /// The kernel did not compile, or its memory could not be had.
    #[error("the launch failed: {0}")]
    Launch(String),
}

impl Refusal {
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
