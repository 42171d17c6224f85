//! The matrix product.

mod kernel;
mod launch;
mod problem;

pub use launch::Launch;
pub use problem::{Product, Strided, result_shape, result_space};
