//! The backward pass, which works each weight out again from its row's statistics.
//!
//! A score's gradient is its weight times `upstream · value - upstream · output`. One kernel sums that times the keys for
//! each query. With the roles swapped, it sums it times the queries for each key, and the weights times the upstream
//! gradient for each value.

use cubecl::prelude::*;

use super::forward::{Blueprint, Statistics, keys_of_job, share};
use super::matrices::{Held, HeldWidth, Places};
use super::padding::shown;
use super::scoring::{Query, Scoring, Span};
use super::sequences::Sequences;
use crate::tile::{
    Cells, Engine, IS_NATIVE, Instruction, Job, Mma, OnFragments, OnMma, OnRegisters, Optional, Output, ReadOnly,
    Schedule, Sink, Step, StreamFormat, Streams, Stretch, WordInput, flat_index, zeros,
};

/// A row's greatest score, the inverse of its total, and its output times its upstream gradient.
pub type RowTerms = Vector<f32, Const<4>>;

#[cube(launch, launch_unchecked, address_type = "dynamic")]
pub fn attention_row_terms(
    terms: &mut [RowTerms],
    statistics: &[Statistics],
    output: &Held,
    upstream: &Held,
    sequences: &Sequences,
    heads: usize,
    rows: usize,
    group: usize,
    lines: usize,
) {
    let index = flat_index();
    if index < heads * rows {
        let window = sequences.window(index / rows, rows, group);
        let starts = (output.row_in(&window, index % rows), upstream.row_in(&window, index % rows));
        let mut product = 0.0f32;
        // The loop tests last, since lavapipe runs the rest of a body after its exit.
        let mut nth = 0usize;
        loop {
            let terms = Vector::<f32, HeldWidth>::cast_from(output.line(starts.0, nth));
            let factors = Vector::<f32, HeldWidth>::cast_from(upstream.line(starts.1, nth));
            #[unroll]
            for lane in 0..terms.vector_size() {
                product = fma(terms.extract(lane), factors.extract(lane), product);
            }
            nth += 1;
            if nth == lines {
                break;
            }
        }
        let total = statistics[index].extract(1usize);
        let mut own = RowTerms::new(statistics[index].extract(0usize));
        own.insert(1usize, select(total == 0.0f32, 0.0f32, 1.0f32 / total));
        own.insert(2usize, product);
        terms[index] = own;
    }
}

/// Zeroed f32 cells that take each score's gradient: one each, or atomically where several share one.
#[derive(CubeType, CubeLaunch)]
pub struct ToBias {
    own: Optional<Box<[f32]>>,
    shared: Optional<Box<[Atomic<f32>]>>,
    places: Places,
}

#[derive(CubeType, CubeLaunch)]
pub struct Context {
    scoring: ReadOnly<Scoring>,
    /// The queries and the upstream gradient, or the keys and the values. The other two are streamed.
    first: ReadOnly<Held>,
    second: ReadOnly<Held>,
    terms: Optional<ReadOnly<Box<[RowTerms]>>>,
    /// In their place.
    copied_terms: Optional<WordInput>,
    to_bias: Optional<ToBias>,
    parts: usize,
    #[cube(comptime)]
    holds_keys: bool,
}

#[cube(launch, launch_unchecked, address_type = "dynamic")]
#[allow(clippy::too_many_arguments)]
pub fn tile_attention_backward<K: Sink>(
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
    // Under a causal mask, the first keys and the last queries have the most to do.
    let job = if comptime![context.holds_keys] { schedule.job(0) } else { schedule.job_from_the_end() };
    if comptime![IS_NATIVE && blueprint.chain.instruction == Instruction::Mma] {
        differentiate::<K, OnMma>(output, streams, context, &job, blueprint);
    } else if comptime![IS_NATIVE && blueprint.chain.instruction == Instruction::Matrix] {
        differentiate::<K, OnFragments>(output, streams, context, &job, blueprint);
    } else {
        differentiate::<K, OnRegisters>(output, streams, context, &job, blueprint);
    }
}

#[cube]
fn differentiate<K: Sink, E: Engine>(
    output: &mut Output<K>,
    streams: &Streams,
    context: &mut Context,
    job: &Job,
    #[comptime] blueprint: Blueprint,
) {
    let (chain, scoring) = (comptime![blueprint.chain], &context.scoring.inner);
    let (span, scale) = (scoring.span(job.batch), scoring.scale);
    let (first, end) = if comptime![context.holds_keys] {
        let first = scoring.first_row_seeing(&span, job.m);
        let end = scoring.first_row_past(&span, job.m + comptime![chain.partitioning.m.tile() - 1]);
        share(first, max(first, end), job.part, context.parts, chain.ring.depth)
    } else {
        let keys = keys_of_job(scoring, &span, job, context.parts, blueprint);
        // A hidden score has no gradient, whatever its weight.
        if comptime![scoring.padding_mask.is_some()] { shown(scoring, &keys, chain) } else { (keys.first, keys.end) }
    };
    let mut tile = Tile::<E>::new(&*context, span, job, blueprint);
    if first < end {
        let stretch = Stretch {
            is_plain: true,
            batch: job.batch,
            lhs_free: 0usize,
            rhs_free: 0usize,
            start: if comptime![context.holds_keys] { span.start * context.scoring.inner.group } else { span.start },
            first,
            plain_end: end,
            end,
        };
        E::mainloop::<Context, Tile<E>>(&mut tile, context, streams, &stretch, chain);
    }
    let (key_size, value_size) = (comptime![blueprint.key_size], comptime![blueprint.value_size]);
    tile.store::<K>(output, job, &tile.sums, scale, comptime![(0, key_size)]);
    if comptime![context.holds_keys] {
        tile.store::<K>(output, job, &tile.value_sums, 1.0f32, comptime![(key_size, value_size)]);
    }
}

/// A query's row, with what the forward pass knew of it.
#[derive(CubeType)]
struct Row {
    query: Query,
    terms: RowTerms,
}

#[cube]
impl Row {
    fn of(context: &Context, span: &Span, row: usize) -> Row {
        let at = span.batch * context.scoring.inner.rows() + min(row, span.rows - 1);
        let mut terms = RowTerms::new(0.0f32);
        if comptime![context.terms.is_some] {
            terms = context.terms.value.as_ref().unwrap().inner[at];
        } else {
            #[unroll]
            for nth in 0..3usize {
                terms.insert(nth, f32::reinterpret(context.copied_terms.value.as_ref().unwrap().at(4 * at + nth)));
            }
        }
        Row { query: context.scoring.inner.query(span, row), terms }
    }
}

#[derive(CubeType)]
struct Tile<E: Engine> {
    engine: E,
    cells: Cells,
    span: Span,
    /// The unit's first query or key.
    top: usize,
    first: E::Left,
    second: E::Left,
    /// Empty if it holds keys.
    rows: Sequence<Row>,
    sums: Array<f32>,
    value_sums: Array<f32>,
    #[cube(comptime)]
    blueprint: Blueprint,
}

#[cube]
impl<E: Engine> Tile<E> {
    fn new(context: &Context, span: Span, job: &Job, #[comptime] blueprint: Blueprint) -> Tile<E> {
        let chain = comptime![blueprint.chain];
        let (key_size, value_size) = (comptime![blueprint.key_size], comptime![blueprint.value_size]);
        let (mut engine, cells) = (E::new(chain), Cells::of_unit(chain));
        let window =
            if comptime![context.holds_keys] { context.scoring.inner.keys_of(job.batch) } else { span.of_queries() };
        let values = context.first.inner.held(&cells, &window, job.m, key_size);
        let first = E::left(&mut engine, &values, comptime![chain.features(key_size)]);
        let values = context.second.inner.held(&cells, &window, job.m, value_size);
        let second = E::left(&mut engine, &values, comptime![chain.features(value_size)]);
        let (top, mut rows) = (job.m + cells.row, Sequence::new());
        #[unroll]
        for i in 0..comptime![if context.holds_keys { 0 } else { chain.rows() }] {
            rows.push(Row::of(context, &span, top + comptime![chain.row_offset(i)]));
        }
        let sums = zeros(comptime![chain.rows() * chain.features(key_size)]);
        let value_sums =
            zeros(comptime![if context.holds_keys { chain.rows() * chain.features(value_size) } else { 1 }]);
        Tile::<E> { engine, cells, span, top, first, second, rows, sums, value_sums, blueprint }
    }

    fn store<K: Sink>(
        &self,
        output: &mut Output<K>,
        job: &Job,
        sums: &Array<f32>,
        factor: f32,
        #[comptime] columns: (usize, usize),
    ) {
        let mut factors = Array::<f32>::new(comptime![self.blueprint.chain.rows()]);
        #[unroll]
        for i in 0..comptime![self.blueprint.chain.rows()] {
            factors[i] = factor;
        }
        self.cells.store::<K>(output, job, sums, &factors, columns);
    }

    /// Gives the bias the gradient of one score.
    fn pass_to_bias(&self, to_bias: &mut ToBias, row: usize, key: usize, gradient: f32, is_live: bool) {
        if is_live && self.cells.owns_scores() {
            let at = to_bias.places.row_start(self.span.batch, row) + key * to_bias.places.stride;
            if comptime![to_bias.own.is_some] {
                to_bias.own.value.as_mut().unwrap()[at] = gradient;
            } else {
                to_bias.shared.value.as_mut().unwrap()[at].fetch_add(gradient);
            }
        }
    }
}

#[cube]
impl<E: Engine> Mma<Context, E::Stream, E::Stream> for Tile<E> {
    fn add_step(tile: &mut Self, context: &mut Context, first: &E::Stream, second: &E::Stream, step: &Step) {
        let (chain, holds_keys) = (comptime![tile.blueprint.chain], comptime![context.holds_keys]);
        let (key_size, value_size) = (comptime![tile.blueprint.key_size], comptime![tile.blueprint.value_size]);
        let columns = comptime![chain.columns(step.edge)];
        let mut weights = E::scores(&mut tile.engine, &tile.first, first, key_size);
        let mut gradients = E::scores(&mut tile.engine, &tile.second, second, value_size);
        #[unroll]
        for j in 0..columns {
            let column = step.k + tile.cells.column + comptime![chain.column_offset(j)];
            let mut streamed = Sequence::<Row>::new();
            if holds_keys {
                streamed.push(Row::of(&*context, &tile.span, column));
            }
            #[unroll]
            for i in 0..comptime![chain.rows()] {
                let (cell, own) = (comptime![i * columns + j], tile.top + comptime![chain.row_offset(i)]);
                let row = if holds_keys { streamed.index(0usize) } else { tile.rows.index(i) };
                let score =
                    context.scoring.inner.score(weights[cell], &row.query, if holds_keys { own } else { column }, true);
                // Another plan may round a huge product to more than the forward pass's greatest.
                let gap = min(score.value - row.terms.extract(0usize), 0.0f32);
                let weight = context.scoring.inner.weight(gap) * row.terms.extract(1usize);
                let gradient = weight * (gradients[cell] * score.kept - row.terms.extract(2usize));
                if comptime![context.to_bias.is_some] {
                    tile.pass_to_bias(context.to_bias.value.as_mut().unwrap(), own, column, gradient, score.is_live);
                }
                gradients[cell] = select(score.is_live, gradient * score.slope, 0.0f32);
                weights[cell] = weight * score.kept;
            }
        }
        if comptime![context.to_bias.is_some] {
            tile.cells.converge();
        }
        let left = E::left(&mut tile.engine, &gradients, columns);
        E::accumulate(&mut tile.engine, &mut tile.sums, &left, first, key_size);
        if holds_keys {
            let left = E::left(&mut tile.engine, &weights, columns);
            E::accumulate(&mut tile.engine, &mut tile.value_sums, &left, second, value_size);
        }
    }
}
