//! A chain on fragments whose layout only the driver knows. Each plane has one row of them, and values pass between
//! units and fragments through shared memory, a step's width at a time.

use cubecl::cmma::{self, Matrix, MatrixIdent, MatrixLayout};
use cubecl::prelude::*;

use super::{Cells, Chain, Engine, QUAD, StreamWidth, Streamed, Streams, zeros};
use crate::tile::mma::fragments::fragment;
use crate::tile::mma::{Mma, Stretch, staged_mainloop};
use crate::tile::pipeline::Stage;

/// Pads the rows of an exchange, to the multiple of 32 bytes that a fragment's stride must be.
const PADDING_BYTES: usize = 32;

impl Chain {
    fn pitch(&self, bytes: usize) -> usize {
        self.ring.depth + PADDING_BYTES / bytes
    }

    /// The shared memory that [`OnFragments`] takes besides the stages.
    pub fn exchange_bytes(&self) -> usize {
        [self.element.bytes(), 4].map(|bytes| self.partitioning.m.tile() * self.pitch(bytes) * bytes).iter().sum()
    }
}

#[derive(CubeType)]
pub struct OnFragments {
    cells: Cells,
    to_fragments: Shared<[Streamed]>,
    to_units: Shared<[f32]>,
    /// The plane's first row. Where the driver takes narrow planes, the spare ones repeat the last one's loads.
    top: usize,
    is_spare: bool,
}

#[cube]
impl OnFragments {
    /// Where the unit's `nth` value of row `i` lies in an exchange.
    fn place(&self, #[comptime] i: usize, #[comptime] nth: usize, #[comptime] pitch: usize) -> usize {
        let chain = comptime![self.cells.chain];
        self.cells.row * pitch + self.cells.feature + comptime![chain.row_offset(i) * pitch + chain.feature_offset(nth)]
    }

    /// Adds `left` times the stage to `count` sums of each row.
    fn multiply(
        &mut self,
        sums: &mut Array<f32>,
        left: &Sequence<Matrix<Streamed>>,
        stage: &Stage<Streamed, StreamWidth>,
        #[comptime] count: usize,
        #[comptime] transposed: bool,
    ) {
        let chain = comptime![self.cells.chain];
        let (p, each, pitch) =
            (comptime![chain.partitioning], comptime![chain.columns(false)], comptime![chain.pitch(4)]);
        #[unroll]
        for round in 0..comptime![count.div_ceil(each)] {
            let taken = comptime![each.min(count - round * each)];
            if !self.is_spare {
                #[unroll]
                for j in 0..comptime![taken * QUAD / p.n.units] {
                    let (role, layout) = (MatrixIdent::Accumulator, MatrixLayout::Undefined);
                    let sum = Matrix::<f32>::from_value(role, p.m.units, p.n.units, p.k.units, layout, 0.0f32);
                    let free = comptime![round * chain.ring.depth + j * p.n.units].runtime();
                    #[unroll]
                    for slice in 0..left.len() {
                        let k = comptime![slice * p.k.units].runtime();
                        let right = fragment(stage, free, k, MatrixIdent::B, transposed, p);
                        cmma::execute(left.index(slice), &right, &sum, &sum);
                    }
                    let (start, end) = (self.top * pitch + j * p.n.units, comptime![p.m.tile() * pitch]);
                    cmma::store(&mut self.to_units[start..end], &sum, comptime![pitch as u32], MatrixLayout::RowMajor);
                }
            }
            sync_cube();
            #[unroll]
            for cell in 0..comptime![chain.rows() * taken] {
                let (i, nth) = (comptime![cell / taken], comptime![cell % taken]);
                sums[comptime![i * count + round * each + nth]] += self.to_units[self.place(i, nth, pitch)];
            }
            sync_cube();
        }
    }
}

#[cube]
impl Engine for OnFragments {
    type Left = Sequence<Matrix<Streamed>>;
    type Stream = Stage<Streamed, StreamWidth>;

    fn new(#[comptime] chain: Chain) -> Self {
        let (m, plane) = (comptime![chain.partitioning.m], PLANE_POS as usize);
        OnFragments {
            cells: Cells::of_unit(chain),
            to_fragments: Shared::new_aligned_slice(comptime![m.tile() * chain.pitch(chain.element.bytes())], 32usize),
            to_units: Shared::new_aligned_slice(comptime![m.tile() * chain.pitch(4)], 32usize),
            top: min(plane, comptime![m.planes - 1]) * m.units,
            is_spare: if comptime![chain.planes.fixed] { false.runtime() } else { plane >= m.planes },
        }
    }

    fn left(engine: &mut Self, values: &Array<f32>, #[comptime] count: usize) -> Sequence<Matrix<Streamed>> {
        let chain = comptime![engine.cells.chain];
        let (p, each) = (comptime![chain.partitioning], comptime![chain.columns(false)]);
        let pitch = comptime![chain.pitch(chain.element.bytes())];
        let mut slices = Sequence::new();
        #[unroll]
        for round in 0..comptime![count.div_ceil(each)] {
            let taken = comptime![each.min(count - round * each)];
            #[unroll]
            for cell in 0..comptime![chain.rows() * taken] {
                let (i, nth) = (comptime![cell / taken], comptime![cell % taken]);
                let at = engine.place(i, nth, pitch);
                engine.to_fragments[at] = Streamed::cast_from(values[comptime![i * count + round * each + nth]]);
            }
            sync_cube();
            #[unroll]
            for slice in 0..comptime![taken * QUAD / p.k.units] {
                let (role, layout) = (MatrixIdent::A, MatrixLayout::RowMajor);
                // SAFETY: the load below sets every element.
                let mut matrix =
                    unsafe { Matrix::<Streamed>::uninitialized(role, p.m.units, p.n.units, p.k.units, layout) };
                let (start, end) = (engine.top * pitch + slice * p.k.units, comptime![p.m.tile() * pitch]);
                cmma::load(&mut matrix, &engine.to_fragments[start..end], comptime![pitch as u32]);
                slices.push(matrix);
            }
            sync_cube();
        }
        slices
    }

    fn scores(
        engine: &mut Self,
        rows: &Sequence<Matrix<Streamed>>,
        stream: &Stage<Streamed, StreamWidth>,
        #[comptime] _size: usize,
    ) -> Array<f32> {
        let chain = comptime![engine.cells.chain];
        let mut scores = zeros(comptime![chain.rows() * chain.columns(false)]);
        engine.multiply(&mut scores, rows, stream, comptime![chain.columns(false)], true);
        scores
    }

    fn accumulate(
        engine: &mut Self,
        sums: &mut Array<f32>,
        weights: &Sequence<Matrix<Streamed>>,
        stream: &Stage<Streamed, StreamWidth>,
        #[comptime] size: usize,
    ) {
        engine.multiply(sums, weights, stream, comptime![engine.cells.chain.features(size)], false);
    }

    fn mainloop<C: CubeType, T: Mma<C, Stage<Streamed, StreamWidth>, Stage<Streamed, StreamWidth>>>(
        tile: &mut T,
        context: &mut C,
        streams: &Streams,
        stretch: &Stretch,
        #[comptime] chain: Chain,
    ) {
        staged_mainloop::<Streamed, StreamWidth, StreamWidth, Streams, C, T>(
            streams, tile, context, stretch, chain.ring,
        );
    }
}
