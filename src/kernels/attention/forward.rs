//! The forward pass. Each row keeps its greatest score so far, the sum of its weights, and the weighted sum of values.

use cubecl::prelude::*;

use super::matrices::Held;
use super::padding::{any_in_cube, shown};
use super::scoring::{Query, Score, Scoring, Span};
use crate::tile::{
    Cells, Chain, Engine, IS_NATIVE, Instruction, Job, Mma, OnFragments, OnMma, OnRegisters, Optional, Output,
    ReadOnly, Schedule, Sink, Step, StreamFormat, Streams, Stretch, zeros,
};

/// The exponential of anything below this is 0 in f32.
const UNDERFLOW: f32 = -105.0;

/// What is compiled into a kernel. Lengths, strides and split counts are not.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Blueprint {
    pub chain: Chain,
    pub key_size: usize,
    pub value_size: usize,
}

/// A row's greatest score, and the sum of its weights relative to that. One logarithm of both would lose the sum beside
/// a large score.
pub type Statistics = Vector<f32, Const<2>>;

#[derive(CubeType, CubeLaunch)]
pub struct Context {
    scoring: ReadOnly<Scoring>,
    queries: ReadOnly<Held>,
    /// For each part, for each key head, for each row.
    statistics: Box<[Statistics]>,
    heads: usize,
    parts: usize,
    empty_row: f32,
    #[cube(comptime)]
    is_quiet: bool,
}

#[cube(launch, launch_unchecked, address_type = "dynamic")]
#[allow(clippy::too_many_arguments)]
pub fn tile_attention<K: Sink>(
    _arena: &Optional<Box<[u32]>>,
    output: &mut Output<K>,
    _format: &StreamFormat,
    streams: &Streams,
    context: &mut Context,
    schedule: &Schedule,
    #[comptime] blueprint: Blueprint,
) {
    if CUBE_POS >= schedule.cubes {
        terminate!();
    }
    let job = schedule.job_from_the_end();
    if comptime![IS_NATIVE && blueprint.chain.instruction == Instruction::Mma] {
        attend::<K, OnMma>(output, streams, context, &job, blueprint);
    } else if comptime![IS_NATIVE && blueprint.chain.instruction == Instruction::Matrix] {
        attend::<K, OnFragments>(output, streams, context, &job, blueprint);
    } else {
        attend::<K, OnRegisters>(output, streams, context, &job, blueprint);
    }
}

#[cube]
fn attend<K: Sink, E: Engine>(
    output: &mut Output<K>,
    streams: &Streams,
    context: &mut Context,
    job: &Job,
    #[comptime] blueprint: Blueprint,
) {
    let span = context.scoring.inner.span(job.batch);
    let stretch = keys_of_job(&context.scoring.inner, &span, job, context.parts, blueprint);
    let mut tile = Tile::<E>::new(&*context, &span, job, blueprint);
    if comptime![context.scoring.inner.padding_mask.is_some()] {
        attend_past_padding::<E>(&mut tile, streams, context, &stretch);
    } else if stretch.first < stretch.end {
        E::mainloop::<Context, Tile<E>>(&mut tile, context, streams, &stretch, blueprint.chain);
    }
    tile.store::<K>(output, context, job);
}

/// Takes the steps that the padding mask shows. Those before and after them follow only if a hidden key could have a
/// weight, as it has under a finite fill in a row that sees no other.
#[cube]
fn attend_past_padding<E: Engine>(tile: &mut Tile<E>, streams: &Streams, context: &mut Context, whole: &Stretch) {
    let chain = comptime![tile.blueprint.chain];
    let (first, end) = shown(&context.scoring.inner, whole, chain);
    let mut turn = 0usize;
    loop {
        let from = select(turn == 0, first, select(turn == 1, whole.first, end));
        let to = select(turn == 0, end, select(turn == 1, first, whole.end));
        if from < to {
            E::mainloop::<Context, Tile<E>>(tile, context, streams, &whole.between(from, to), chain);
        }
        turn += 1;
        if !any_in_cube(turn < 3 && tile.weighs_hidden_keys(&context.scoring.inner), chain) {
            break;
        }
    }
}

/// The job's part of the keys that its rows see. They are shared out here, since only the device knows a span.
#[cube]
pub fn keys_of_job(
    scoring: &Scoring,
    span: &Span,
    job: &Job,
    parts: usize,
    #[comptime] blueprint: Blueprint,
) -> Stretch {
    let end = scoring.keys_seen(span, job.m + comptime![blueprint.chain.partitioning.m.tile() - 1]);
    let end = select(job.m < span.rows, end, 0usize);
    let first = min(scoring.first_key_seen(span, job.m), end);
    let (first, end) = share(first, end, job.part, parts, comptime![blueprint.chain.ring.depth]);
    Stretch {
        is_plain: false,
        batch: job.batch,
        lhs_free: 0usize,
        rhs_free: 0usize,
        start: span.start,
        first,
        plain_end: scoring.keys_seen(span, job.m),
        end,
    }
}

/// One of `parts` stretches of whole steps that cover `first..end`.
#[cube]
pub fn share(first: usize, end: usize, part: usize, parts: usize, #[comptime] depth: usize) -> (usize, usize) {
    let skipped = first / depth;
    let each = (end.div_ceil(depth) - skipped).div_ceil(parts);
    ((skipped + part * each) * depth, min((skipped + (part + 1) * each) * depth, end))
}

#[derive(CubeType)]
struct Tile<E: Engine> {
    engine: E,
    cells: Cells,
    held: E::Left,
    queries: Sequence<Query>,
    greatest: Array<f32>,
    /// Of this unit's columns alone.
    totals: Array<f32>,
    sums: Array<f32>,
    #[cube(comptime)]
    blueprint: Blueprint,
}

#[cube]
impl<E: Engine> Tile<E> {
    fn new(context: &Context, span: &Span, job: &Job, #[comptime] blueprint: Blueprint) -> Tile<E> {
        let (chain, size) = (comptime![blueprint.chain], comptime![blueprint.key_size]);
        let (mut engine, cells, rows) = (E::new(chain), Cells::of_unit(chain), comptime![chain.rows()]);
        let values = context.queries.inner.held(&cells, &span.of_queries(), job.m, size);
        let held = E::left(&mut engine, &values, comptime![chain.features(size)]);
        let mut queries = Sequence::<Query>::new();
        let mut greatest = Array::<f32>::new(rows);
        let mut totals = zeros(rows);
        #[unroll]
        for i in 0..rows {
            queries.push(context.scoring.inner.query(span, job.m + cells.row + comptime![chain.row_offset(i)]));
            // Finite, so that a stretch of hidden keys is never shifted by -inf into NaN.
            greatest[i] = f32::MIN;
            if comptime![context.is_quiet] {
                let sink = context.scoring.inner.sink(queries.index(i));
                greatest[i] = select(sink > f32::MIN, sink, f32::MIN);
                totals[i] = select(job.part + cells.column == 0, (sink - greatest[i]).exp(), 0.0f32);
            }
        }
        let sums = zeros(comptime![rows * chain.features(blueprint.value_size)]);
        Tile::<E> { engine, cells, held, queries, greatest, totals, sums, blueprint }
    }

    fn weighs_hidden_keys(&self, scoring: &Scoring) -> bool {
        let mut weighs = false;
        #[unroll]
        for i in 0..comptime![self.blueprint.chain.rows()] {
            weighs |= self.queries.index(i).end > 0 && scoring.highest_fill - self.greatest[i] > UNDERFLOW;
        }
        weighs
    }

    fn store<K: Sink>(&mut self, output: &mut Output<K>, context: &mut Context, job: &Job) {
        let (chain, size) = (comptime![self.blueprint.chain], comptime![self.blueprint.value_size]);
        let (rows, mut factors) = (context.scoring.inner.rows(), Array::<f32>::new(comptime![chain.rows()]));
        self.cells.converge();
        #[unroll]
        for i in 0..comptime![chain.rows()] {
            self.totals[i] = self.cells.sum_of_row(self.totals[i]);
            factors[i] = select(self.totals[i] == 0.0f32, context.empty_row, 1.0f32 / self.totals[i]);
            if comptime![context.scoring.inner.roots.voids_rows] {
                factors[i] = select(self.greatest[i] == f32::MAX, 0.0f32, factors[i]);
            }
        }
        self.cells.store::<K>(output, job, &self.sums, &factors, comptime![(0, size)]);
        #[unroll]
        for i in 0..comptime![chain.rows()] {
            let row = job.m + self.cells.row + comptime![chain.row_offset(i)];
            if row < rows && self.cells.column + self.cells.feature == 0 {
                let mut statistics = Statistics::new(self.greatest[i]);
                statistics.insert(1usize, self.totals[i]);
                context.statistics[(job.part * context.heads + job.batch) * rows + row] = statistics;
            }
        }
    }
}

#[cube]
impl<E: Engine> Mma<Context, E::Stream, E::Stream> for Tile<E> {
    fn add_step(tile: &mut Self, context: &mut Context, keys: &E::Stream, values: &E::Stream, step: &Step) {
        let (chain, scoring) = (comptime![tile.blueprint.chain], &context.scoring.inner);
        let (key_size, value_size) = (comptime![tile.blueprint.key_size], comptime![tile.blueprint.value_size]);
        let (columns, features) = (comptime![chain.columns(step.edge)], comptime![chain.features(value_size)]);
        let may_be_hidden = comptime![step.edge || scoring.slides || (chain.is_direct() && scoring.is_causal)];
        let mut weights = E::scores(&mut tile.engine, &tile.held, keys, key_size);
        tile.cells.converge();
        #[unroll]
        for i in 0..comptime![chain.rows()] {
            let mut scores = Sequence::<Score>::new();
            let mut own = tile.greatest[i];
            #[unroll]
            for j in 0..columns {
                let key = step.k + tile.cells.column + comptime![chain.column_offset(j)];
                let score =
                    scoring.score(weights[comptime![i * columns + j]], tile.queries.index(i), key, may_be_hidden);
                own = max(own, score.value);
                scores.push(score);
            }
            let greatest = tile.cells.greatest_of_row(own);
            let shrink = scoring.weight(tile.greatest[i] - greatest);
            let mut total = tile.totals[i] * shrink;
            #[unroll]
            for j in 0..columns {
                let weight = scoring.weight(scores.index(j).value - greatest);
                total += weight;
                weights[comptime![i * columns + j]] = weight * scores.index(j).kept;
            }
            #[unroll]
            for nth in 0..features {
                tile.sums[comptime![i * features + nth]] *= shrink;
            }
            tile.greatest[i] = greatest;
            tile.totals[i] = total;
        }
        let left = E::left(&mut tile.engine, &weights, columns);
        E::accumulate(&mut tile.engine, &mut tile.sums, &left, values, value_size);
    }
}
