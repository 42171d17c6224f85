//! What happens to finished sums.

mod rounding;
mod sink;

pub use rounding::*;
pub use sink::*;
