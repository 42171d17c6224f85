//! A chain on each unit's own registers, straight from global memory.

use cubecl::prelude::*;

use super::{Cells, Chain, Engine, StreamWidth, Streamed, Streams, sum_of_lanes, zeros};
use crate::tile::mma::{Mma, Stretch};
use crate::tile::pipeline::{Input, Step};

#[derive(CubeType)]
pub struct OnRegisters {
    cells: Cells,
}

/// A unit's columns of one step, where they lie.
#[derive(CubeType)]
pub struct Columns {
    lines: Box<[Vector<Streamed, StreamWidth>]>,
    starts: Sequence<usize>,
    stride: usize,
    /// Whether an edge's one column lies before the end.
    exists: bool,
}

#[cube]
impl Columns {
    fn of(input: &Input<Streamed, Streamed, StreamWidth>, cells: &Cells, stretch: &Stretch, step: &Step) -> Columns {
        let (chain, first) = (comptime![cells.chain], step.k + cells.column);
        let mut starts = Sequence::new();
        #[unroll]
        for j in 0..comptime![chain.columns(step.edge)] {
            let column = first + comptime![chain.column_offset(j)];
            let within = if comptime![step.edge] { min(column, step.end - 1) } else { column };
            starts.push(input.row_start(stretch.batch, stretch.start + within));
        }
        let exists = if comptime![step.edge && chain.sharers() > 1] { first < step.end } else { true.runtime() };
        // SAFETY: the buffer is an argument, and so outlives the kernel.
        let lines = unsafe { input.as_staged().as_boxed_unchecked() };
        Columns { lines, starts, stride: input.line_stride(), exists }
    }

    /// The line of column `j` that starts with the unit's `nth` feature. What does not exist reads as zero.
    fn line(
        &self,
        cells: &Cells,
        #[comptime] j: usize,
        #[comptime] nth: usize,
        #[comptime] size: usize,
    ) -> Vector<f32, StreamWidth> {
        let (chain, width) = (comptime![cells.chain], StreamWidth::value().comptime());
        let offset = comptime![chain.feature_offset(nth)];
        let may_overhang = comptime![offset + (chain.partitioning.n.units - 1) * chain.run() >= size];
        let line = cells.feature / width + comptime![offset / width];
        let is_inside = if may_overhang { line < comptime![size / width] } else { true.runtime() };
        let values = self.lines[self.starts[j] + select(is_inside, line, 0usize) * self.stride];
        select(self.exists && is_inside, Vector::cast_from(values), Vector::new(0.0f32))
    }
}

#[cube]
impl Engine for OnRegisters {
    type Left = Sequence<f32>;
    type Stream = Columns;

    fn new(#[comptime] chain: Chain) -> Self {
        OnRegisters { cells: Cells::of_unit(chain) }
    }

    fn left(engine: &mut Self, values: &Array<f32>, #[comptime] count: usize) -> Sequence<f32> {
        let mut held = Sequence::new();
        #[unroll]
        for nth in 0..comptime![engine.cells.chain.rows() * count] {
            held.push(values[nth]);
        }
        held
    }

    fn scores(engine: &mut Self, rows: &Sequence<f32>, stream: &Columns, #[comptime] size: usize) -> Array<f32> {
        let (chain, width) = (comptime![engine.cells.chain], StreamWidth::value().comptime());
        let (features, columns) = (comptime![chain.features(size)], comptime![stream.starts.len()]);
        let mut scores = zeros(comptime![chain.rows() * columns]);
        #[unroll]
        for nth in 0..comptime![features / width] {
            #[unroll]
            for j in 0..columns {
                let line = stream.line(&engine.cells, j, comptime![nth * width], size);
                #[unroll]
                for i in 0..comptime![chain.rows()] {
                    let mut score = scores[comptime![i * columns + j]];
                    #[unroll]
                    for lane in 0..width {
                        score = fma(rows[comptime![i * features + nth * width + lane]], line.extract(lane), score);
                    }
                    scores[comptime![i * columns + j]] = score;
                }
            }
        }
        engine.cells.converge();
        #[unroll]
        for cell in 0..comptime![chain.rows() * columns] {
            scores[cell] = sum_of_lanes(scores[cell], chain.partitioning.k.units, chain.partitioning.n.units);
        }
        scores
    }

    fn accumulate(
        engine: &mut Self,
        sums: &mut Array<f32>,
        weights: &Sequence<f32>,
        stream: &Columns,
        #[comptime] size: usize,
    ) {
        let (chain, width) = (comptime![engine.cells.chain], StreamWidth::value().comptime());
        let (features, columns) = (comptime![chain.features(size)], comptime![stream.starts.len()]);
        #[unroll]
        for nth in 0..comptime![features / width] {
            #[unroll]
            for j in 0..columns {
                let line = stream.line(&engine.cells, j, comptime![nth * width], size);
                #[unroll]
                for cell in 0..comptime![chain.rows() * width] {
                    let (i, lane) = (comptime![cell / width], comptime![cell % width]);
                    let at = comptime![i * features + nth * width + lane];
                    sums[at] = fma(weights[comptime![i * columns + j]], line.extract(lane), sums[at]);
                }
            }
        }
    }

    /// The loops test last, for the reason that [`direct_mainloop`](crate::tile::direct_mainloop) gives.
    fn mainloop<C: CubeType, T: Mma<C, Columns, Columns>>(
        tile: &mut T,
        context: &mut C,
        streams: &Streams,
        stretch: &Stretch,
        #[comptime] chain: Chain,
    ) {
        let cells = Cells::of_unit(chain);
        let mut k = stretch.first;
        #[unroll]
        for part in comptime![usize::from(chain.columns(false) == 1)]..2usize {
            let edge = comptime![part == 1];
            let depth = comptime![chain.columns(edge) * chain.sharers()];
            let end = if edge { stretch.end } else { stretch.end / depth * depth };
            if k < end {
                loop {
                    let step = Step { k, end, edge };
                    let lhs = Columns::of(&streams.lhs, &cells, stretch, &step);
                    let rhs = Columns::of(&streams.rhs, &cells, stretch, &step);
                    T::add_step(tile, context, &lhs, &rhs, &step);
                    k += depth;
                    if k >= end {
                        break;
                    }
                }
            }
        }
    }
}
