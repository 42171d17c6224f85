//! The tile layer: how a space is cut, how buffers map onto it, and how tiles move.
//!
//! To run arithmetic of your own on it, implement [`Kernel`], and [`ops::Custom`](crate::ops::Custom)
//! for its gradient. It is then split, merged and tuned like the built-in product.

mod arena;
mod epilogue;
mod executor;
mod layout;
mod mma;
mod pipeline;
mod plan;
mod ptx;
mod reduce;
mod split_k;

/// The version of CubeCL that kernels are written in. Its macros need it in scope under this name.
pub use cubecl;
#[doc(hidden)]
pub use layout::BlockFormat;
pub use mma::{Kernel, Operands, RegisterTile as Tile, Role};
pub use plan::{Merge, ParsePlanError, Plan, Refusal};
pub(crate) use {
    arena::*, epilogue::*, executor::*, layout::*, mma::*, pipeline::*, plan::*, ptx::*, reduce::*, split_k::*,
};
