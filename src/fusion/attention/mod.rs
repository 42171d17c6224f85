//! Takes over attention: Burn's own operation, and the chain that models write for it.

mod compute;
mod pattern;

pub use compute::compute_operation;
pub use pattern::Pattern;
