//! Sums in registers and in matrix fragments, and the mainloop that feeds them.

mod custom;
mod direct;
mod fragments;
mod mainloop;
mod mma_sync;
mod plane_writer;
mod registers;

pub use custom::*;
pub use direct::*;
pub use fragments::*;
pub use mainloop::*;
pub use mma_sync::*;
pub use plane_writer::*;
pub use registers::*;

use cubecl::prelude::*;

use crate::tile::pipeline::Stage;

/// Sums that multiply and accumulate the steps that stages hold.
#[cube]
pub trait Mma: CubeType + Sized {
    /// Reads all of the step that is due. Some of its arithmetic may be left for the next call, or for the epilogue.
    fn add_step<S: Numeric, L: Size, R: Size>(tile: &mut Self, lhs: &Stage<S, L>, rhs: &Stage<S, R>);
}
