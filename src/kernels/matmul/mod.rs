//! The matrix product.

mod cost;
#[cfg(test)]
mod cuda_sources;
mod kernel;
mod launch;
mod plans;
mod problem;
#[cfg(test)]
mod tests;

pub use launch::Launch;
pub use plans::ProductFamily;
pub use problem::{Product, Strided, result_shape, result_space};
