//! A byte-level GPT, on Burn's modules and on the fused ones.

#[cfg(feature = "native")]
pub mod experts;
#[cfg(feature = "native")]
pub mod fused;
#[cfg(feature = "native")]
mod learning;
mod stock;

#[cfg(feature = "native")]
pub use learning::learn;
pub use stock::*;
