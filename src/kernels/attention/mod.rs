//! Flash attention: `softmax(scores) @ values` as a chain of two products, with no buffer of queries by keys.
//!
//! The queries of all heads that share a key head are the rows of one problem, so each key is read once for the group.
//! The forward pass and the queries' gradient hold queries and stream keys. The keys' and values' gradients hold keys
//! and stream queries. So every result has one owner, and none needs an atomic.

mod append;
mod backward;
mod cost;
mod extents;
mod family;
mod forward;
mod launch;
mod matrices;
mod merge;
mod padding;
mod plans;
mod problem;
mod results;
mod score_formula;
mod scoring;
mod self_check;
mod sequences;
#[cfg(test)]
mod tests;

pub use append::append;
pub use extents::*;
pub use family::AttentionFamily;
pub use launch::{AttentionLaunch, BiasGradient, Upstream};
pub use problem::*;
pub use score_formula::{Roots, ScoreFormula, ScoreInput};
