//! Convolutions, as products over window projections. They have no device code of their own.

mod geometry;
mod passes;
#[cfg(test)]
mod tests;
mod window;

pub use geometry::Geometry;
pub use passes::{Convolution, Part};
pub use window::Image;
