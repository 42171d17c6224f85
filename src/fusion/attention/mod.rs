//! Takes over attention: Burn's own operation, and the chain that models write for it.

mod pattern;
mod segment;

pub use pattern::Pattern;
pub use segment::Segment;
