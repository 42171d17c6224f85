//! The matrix product.

mod cost;
#[cfg(all(test, feature = "cuda"))]
mod cuda_tests;
mod fp8;
mod group;
mod joined;
mod kernel;
mod launch;
mod plans;
mod problem;
#[cfg(test)]
mod quantized_tests;
mod restricted;
mod self_check;
#[cfg(test)]
mod tests;
mod tunable;

pub use fp8::{Codes, Fp8Family};
pub use group::{Group, GroupLaunch};
pub use joined::{GateLaunch, Joined, JoinedLaunch};
pub use launch::ProductLaunch;
pub use plans::ProductFamily;
pub use problem::{Product, Strided, result_shape, result_space};
