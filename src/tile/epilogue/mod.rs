//! What happens to finished sums.

mod accumulator;
mod rounding;
mod sink;

pub use accumulator::*;
pub use rounding::*;
pub use sink::*;
