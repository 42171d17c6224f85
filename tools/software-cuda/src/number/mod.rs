//! Floating-point formats, and arithmetic that rounds once in any direction.

mod exact;
mod format;

pub use exact::{Exact, Rounding};
pub use format::{Format, widen_f16};
