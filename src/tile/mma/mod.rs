//! Sums in registers and in matrix fragments, and the mainloop that feeds them.

mod chained;
mod custom;
mod direct;
mod fp8;
mod fragments;
mod mainloop;
mod mma_sync;
mod plane_writer;
mod producer;
mod quantized;
mod registers;
mod wgmma;

pub use chained::*;
pub use custom::*;
pub use direct::*;
pub use fp8::*;
pub use fragments::*;
pub use mainloop::*;
pub use mma_sync::*;
pub use plane_writer::*;
pub use producer::*;
pub use registers::*;
pub use wgmma::*;

use cubecl::prelude::*;

use crate::tile::epilogue::Sink;
use crate::tile::pipeline::Step;
use crate::tile::split_k::{Job, Output};

/// Sums that multiply and accumulate the steps that an `A` and a `B` hold, given whatever else they need in a `C`.
#[cube]
pub trait Mma<C: CubeType, A: CubeType, B: CubeType>: CubeType + Sized {
    /// Reads all of the step that is due. Some of its arithmetic may be left for the next call, or for the epilogue.
    fn add_step(tile: &mut Self, context: &mut C, lhs: &A, rhs: &B, step: &Step);
}

/// The sums of one job of a product, whichever instruction made them.
#[cube]
pub trait ProductTile: CubeType + Sized {
    /// Writes every sum to `output`. Every unit of the cube makes this call, and the tile is of no use afterwards.
    fn store<K: Sink>(tile: &mut Self, output: &mut Output<K>, job: &Job);
}
