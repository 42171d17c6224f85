//! Split-K tile kernels for [Burn](https://burn.dev).
//!
//! [`install`] runs an unmodified model's products, reductions, convolutions and attention on tile
//! kernels, fused with the element-wise operations around them. [`ops`] has these kernels and
//! fused ones as differentiable functions, [`nn`] has modules on them, [`report()`] tells what ran where, and
//! [`profile()`] how long each launch took. [`Replay`] runs a step of fixed shapes as a recorded graph.
//!
//! ```
//! use burn::prelude::*;
//!
//! burn_tile::install()?;
//!
//! let device = Device::default();
//! let x = Tensor::<2>::ones([8, 4096], &device);
//! let gram = x.clone().matmul(x.transpose());
//! assert_eq!(gram.max().into_scalar::<f32>(), 4096.0);
//! assert_eq!(burn_tile::report().tile_launches(), 2);
//! # Ok::<(), burn_tile::Error>(())
//! ```

#![warn(missing_docs, clippy::undocumented_unsafe_blocks)]

mod bridge;
#[cfg(all(target_family = "wasm", feature = "wgpu"))]
mod browser;
mod config;
#[cfg(not(target_family = "wasm"))]
mod diagnosis;
mod error;
mod fusion;
#[cfg(not(target_family = "wasm"))]
mod kernel_cache;
mod kernels;
mod lock;
#[cfg(test)]
mod machine_code;
pub mod nn;
pub mod ops;
pub mod optim;
mod reason;
pub mod replay;
mod report;
mod signature;
#[cfg(test)]
mod testing;
pub mod tile;
mod timing;
mod tune;
mod warm_up;

/// The snippets of the README and the user docs run as doctests.
#[cfg(doctest)]
#[doc = include_str!("../README.md")]
#[doc = include_str!("../docs/using.md")]
#[doc = include_str!("../docs/custom-ops.md")]
#[doc = include_str!("../docs/language-models.md")]
#[doc = include_str!("../docs/replay.md")]
#[doc = include_str!("../docs/training.md")]
#[doc = include_str!("../docs/tuning.md")]
#[doc = include_str!("../docs/browser.md")]
struct Docs;

pub use config::{Config, Determinism, Mode, Tune};
#[cfg(not(target_family = "wasm"))]
pub use diagnosis::{Diagnosis, diagnose};
pub use error::Error;
pub use fusion::{install, install_with};
#[cfg(not(target_family = "wasm"))]
pub use kernel_cache::cache_kernels;
pub use reason::Reason;
pub use replay::Replay;
pub use report::{NearMiss, Report, Row, Source, report};
pub use tile::{Merge, ParsePlanError, Plan, Refusal};
#[cfg(not(target_family = "wasm"))]
pub use timing::profile;
pub use timing::{Launch, Profile, profile_async};
pub use tune::{Tuning, tuning};
pub use warm_up::{warm_up, warm_up_for};
