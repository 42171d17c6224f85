//! Convolutions, as products over window projections.

mod geometry;
mod padding;
mod passes;
#[cfg(test)]
mod tests;
mod window;

pub use geometry::{Geometry, SIDES};
pub use passes::{Convolution, Part};
pub use window::Image;
