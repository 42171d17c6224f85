//! How cubes share a long axis, and how their partial states are merged.

mod driver;
mod fixup;
mod output;
mod ragged;
mod scheduler;
mod sums;

pub use driver::*;
pub use fixup::*;
pub use output::*;
pub use ragged::*;
pub use scheduler::*;
pub use sums::*;
