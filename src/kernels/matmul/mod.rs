//! The matrix product.

#[cfg(test)]
mod cuda_sources;
mod kernel;
mod launch;
mod problem;
#[cfg(test)]
mod tests;

pub use launch::Launch;
pub use problem::{Product, Strided, result_shape, result_space};
