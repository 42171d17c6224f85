//! Two products in a chain, as attention has: the first one's result stays in registers, and is the left of the second.
//!
//! A cube holds some *rows*, and streams *columns* past them a step at a time. Each row and each column is a vector of
//! *features*. The first product contracts features, and gives a score for each row and column. The second contracts
//! columns, and adds to each row's features.

mod cells;
mod on_fragments;
mod on_mma;
mod on_registers;

pub use cells::*;
use cubecl::prelude::*;
pub use on_fragments::*;
pub use on_mma::*;
pub use on_registers::*;

use super::{Factors, Mma, Stretch};
use crate::tile::layout::Format;

define_scalar!(pub Streamed);
define_size!(pub StreamWidth);

pub type StreamFormat = Format<Streamed, StreamWidth>;
/// Two operands whose `k` is the columns, and whose lines run along their features.
pub type Streams = Factors<Streamed, Streamed, Streamed, StreamWidth, StreamWidth>;

/// The arithmetic of a chain on one kind of instruction. Arrays hold a unit's [`Cells`], row by row, and every unit
/// makes each call.
#[cube]
pub trait Engine: CubeType + Sized {
    /// The left of a product.
    type Left: CubeType;
    /// One step of one operand.
    type Stream: CubeType;

    fn new(#[comptime] chain: Chain) -> Self;

    /// Takes `count` values of each row.
    fn left(engine: &mut Self, values: &Array<f32>, #[comptime] count: usize) -> Self::Left;

    /// The products of rows and columns over `size` features, past which `rows` are zero.
    fn scores(engine: &mut Self, rows: &Self::Left, stream: &Self::Stream, #[comptime] size: usize) -> Array<f32>;

    /// Adds the columns, each times its weight, to the `size` features of each row.
    fn accumulate(
        engine: &mut Self,
        sums: &mut Array<f32>,
        weights: &Self::Left,
        stream: &Self::Stream,
        #[comptime] size: usize,
    );

    /// Gives `tile` each step of a stretch that is not empty.
    fn mainloop<C: CubeType, T: Mma<C, Self::Stream, Self::Stream>>(
        tile: &mut T,
        context: &mut C,
        streams: &Streams,
        stretch: &Stretch,
        #[comptime] chain: Chain,
    );
}

#[cube]
pub fn zeros(#[comptime] count: usize) -> Array<f32> {
    let mut values = Array::<f32>::new(count);
    #[unroll]
    for nth in 0..count {
        values[nth] = 0.0f32;
    }
    values
}
