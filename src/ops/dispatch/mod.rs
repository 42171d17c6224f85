//! The way of any [`Op`] from a user's call to a kernel: checks, autodiff, Burn's queue and remote devices.

mod autodiff;
mod call;
mod check;
mod extension;
mod job;
mod op;
mod queue;
#[cfg(feature = "remote")]
pub mod remote;
#[cfg(feature = "remote")]
pub mod server;

pub use call::{Call, leave_to_burn, or_panic, run_unchecked};
pub use check::{Check, Named, Outline, Spec, swept};
pub use op::{Gradients, OnKernels, Op, Saved, Slot};
