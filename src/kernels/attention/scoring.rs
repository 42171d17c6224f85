//! From the product of a query and a key to its score, alike in every pass.

use cubecl::prelude::*;

use super::matrices::{Matrices, Plain, matrices};
use super::score_formula::{Padding, ScoreInput};
use super::sequences::{Sequences, Window};
use super::{Attention, Roots};
use crate::kernels::dropout::DropoutMask;
use crate::kernels::formula::{Evaluator, Flag};
use crate::tile::{Arena, Axis, AxisMap, Many, Optional, Single, WordInput, scaled_exp};

define_scalar!(pub OtherFloat);

type Value = Vector<f32, Const<1>>;

/// One of the formula's inputs, as whichever of these has its type.
#[derive(CubeType, CubeLaunch)]
pub struct Term {
    plain: Optional<Matrices<Plain, Single>>,
    other: Optional<Matrices<OtherFloat, Single>>,
    flags: Optional<Matrices<Flag, Single>>,
    start: usize,
}

#[cube]
impl Term {
    fn row_start(&self, batch: usize, row: usize) -> usize {
        self.start
            + if comptime![self.plain.is_some] {
                self.plain.value.as_ref().unwrap().row_start(batch, row)
            } else if comptime![self.other.is_some] {
                self.other.value.as_ref().unwrap().row_start(batch, row)
            } else {
                self.flags.value.as_ref().unwrap().row_start(batch, row)
            }
    }

    fn at(&self, row_start: usize, key: usize) -> f32 {
        if comptime![self.plain.is_some] {
            f32::cast_from(self.plain.value.as_ref().unwrap().line(row_start, key).extract(0usize))
        } else if comptime![self.other.is_some] {
            f32::cast_from(self.other.value.as_ref().unwrap().line(row_start, key).extract(0usize))
        } else {
            let flag = self.flags.value.as_ref().unwrap().line(row_start, key).extract(0usize);
            select(flag == Flag::from_int(0), 0.0f32, 1.0f32)
        }
    }
}

/// [`Scores`](super::Scores) on the device.
#[derive(CubeType, CubeLaunch)]
pub struct Scoring {
    pub scale: f32,
    formula: Optional<Evaluator>,
    terms: Many<Term>,
    spans: Optional<WordInput>,
    sequences: Sequences,
    dropout: Optional<DropoutMask>,
    /// No score that the padding mask hides is greater.
    pub highest_fill: f32,
    /// From a row to its query's position.
    positions: AxisMap,
    pub group: usize,
    queries: usize,
    keys: usize,
    key_heads: usize,
    window: usize,
    #[cube(comptime)]
    pub is_causal: bool,
    #[cube(comptime)]
    pub slides: bool,
    #[cube(comptime)]
    pub padding_mask: Option<Padding>,
    #[cube(comptime)]
    pub roots: Roots,
    #[cube(comptime)]
    scales_late: bool,
    #[cube(comptime)]
    inline_ptx: bool,
}

impl Attention {
    pub(super) fn scoring(&self, arena: &Arena, inline_ptx: bool) -> ScoringLaunch {
        let (scores, extents) = (&self.scores, &self.extents);
        let (formula, padding) = (scores.formula.as_ref(), scores.formula.as_ref().and_then(|it| it.padding()));
        let term = |(tensor, cells): &ScoreInput| {
            let (input, is_plain) = ((tensor, cells.clone()), tensor.stored == self.query.stored);
            TermLaunch::new(
                is_plain.then(|| matrices(&input, 1, arena)).into(),
                (!is_plain && tensor.stored.is_float()).then(|| matrices(&input, 1, arena)).into(),
                (!tensor.stored.is_float()).then(|| matrices(&input, 1, arena)).into(),
                cells.start as usize,
            )
        };
        ScoringLaunch::new(
            scores.scale,
            formula.map(|it| it.formula.argument(it.roots.last())).into(),
            formula.iter().flat_map(|it| &it.inputs).map(term).collect(),
            scores.spans.as_ref().map(|it| arena.words(it)).into(),
            self.sequences(arena),
            scores.dropout.as_ref().map(|it| it.argument(arena)).into(),
            padding.map_or(f32::NEG_INFINITY, |it| it.1),
            Axis::new([(extents.queries, 1), (extents.group, 0)]).argument(),
            extents.group,
            extents.queries,
            extents.keys,
            extents.key_heads,
            scores.window.map_or(0, |it| it.min(extents.keys + extents.queries)),
            scores.is_causal,
            scores.window.is_some(),
            padding.map(|it| it.0),
            formula.map(|it| it.roots).unwrap_or_default(),
            scores.scales_late(),
            inline_ptx,
        )
    }
}

/// One key head of one sequence.
#[derive(CubeType, Clone, Copy)]
#[expand(derive(Clone, Copy))]
pub struct Span {
    pub batch: usize,
    /// The positions before its own.
    pub start: usize,
    pub rows: usize,
    pub keys: usize,
    /// The keys that the last query would see under a causal mask.
    pub diagonal: usize,
}

#[cube]
impl Span {
    pub fn of_queries(&self) -> Window {
        Window { batch: self.batch, start: self.start, rows: self.rows }
    }
}

/// What the scores of one row have in common.
#[derive(CubeType)]
pub struct Query {
    /// It sees no key before this one.
    first: usize,
    /// It sees no key from here on.
    pub end: usize,
    /// Where the row starts in each of the formula's inputs.
    starts: Sequence<usize>,
    salt: u32,
}

#[derive(CubeType)]
pub struct Score {
    pub value: f32,
    /// Whether it depends on the product and the bias.
    pub is_live: bool,
    /// Its derivative by the scaled product, if it is live.
    pub slope: f32,
    /// What dropout multiplies its weight by.
    pub kept: f32,
}

#[cube]
impl Scoring {
    pub fn rows(&self) -> usize {
        self.positions.extent
    }

    /// Whatever the spans hold, no key outside the tensor is seen.
    pub fn span(&self, batch: usize) -> Span {
        let window = self.sequences.window(batch, self.rows(), self.group);
        let (start, rows) = (window.start, window.rows);
        if comptime![self.spans.is_some] {
            let (spans, at) = (self.spans.value.as_ref().unwrap(), batch / self.key_heads * 2);
            let diagonal = min(spans.at(at + 1) as usize, self.keys + self.queries);
            Span { batch, start, rows, keys: min(spans.at(at) as usize, self.keys), diagonal }
        } else {
            Span { batch, start, rows, keys: self.keys_of(batch).rows, diagonal: self.keys }
        }
    }

    /// All that lie in memory, whatever the spans say.
    pub fn keys_of(&self, batch: usize) -> Window {
        self.sequences.window(batch, self.keys, 1usize)
    }

    /// Whether the padding mask shows a key.
    pub fn shows(&self, batch: usize, key: usize) -> bool {
        let padding = comptime![self.padding_mask.unwrap()];
        let mask = self.terms.index(comptime![padding.input]);
        mask.at(mask.row_start(batch, 0usize), key) == comptime![f32::from(!padding.hides)]
    }

    /// How many keys a row sees. One past the last row repeats it.
    pub fn keys_seen(&self, span: &Span, row: usize) -> usize {
        if comptime![self.is_causal] { min(self.diagonal_of(span, row), span.keys) } else { span.keys }
    }

    /// The keys up to a row's own.
    fn diagonal_of(&self, span: &Span, row: usize) -> usize {
        let later = self.queries - 1 - self.positions.offset(min(row, self.rows() - 1));
        max(span.diagonal, later) - later
    }

    pub fn first_key_seen(&self, span: &Span, row: usize) -> usize {
        if comptime![self.slides] {
            max(self.diagonal_of(span, row), self.window) - self.window
        } else {
            0usize.runtime()
        }
    }

    /// No row from this one on sees `key`.
    pub fn first_row_past(&self, span: &Span, key: usize) -> usize {
        if comptime![self.slides] {
            let position = max(key + self.window + self.queries, span.diagonal) - span.diagonal;
            min(min(position, self.queries) * self.group, span.rows)
        } else {
            span.rows
        }
    }

    /// No earlier row sees `key`.
    pub fn first_row_seeing(&self, span: &Span, key: usize) -> usize {
        let position = if comptime![self.is_causal] {
            min(max(key + self.queries, span.diagonal) - span.diagonal, self.queries)
        } else {
            0usize.runtime()
        };
        select(key < span.keys, position * self.group, span.rows)
    }

    pub fn query(&self, span: &Span, row: usize) -> Query {
        let mut starts = Sequence::new();
        #[unroll]
        for nth in 0..self.terms.len() {
            starts.push(self.terms.index(nth).row_start(span.batch, row));
        }
        let mut salt = 0u32;
        #[comptime]
        if let ComptimeOption::Some(dropout) = &self.dropout.value {
            salt = dropout.salt(span.batch * self.rows() + row);
        }
        let end = select(row < span.rows, self.keys_seen(span, row), 0usize);
        Query { first: self.first_key_seen(span, row), end, starts, salt }
    }

    /// The value of every node of the formula, which there has to be.
    fn nodes(&self, scaled: f32, query: &Query, key: usize) -> Sequence<Value> {
        let mut reads = Sequence::<Value>::new();
        #[unroll]
        for nth in 0..self.terms.len() {
            reads.push(Value::new(self.terms.index(nth).at(query.starts[nth], key)));
        }
        let mut totals = Sequence::<Value>::new();
        totals.push(Value::new(scaled));
        self.formula.value.as_ref().unwrap().values::<Const<1>>(&reads, &totals)
    }

    /// The further score of a row, which is 0 unless the formula has a sink.
    pub fn sink(&self, query: &Query) -> f32 {
        if comptime![self.roots.sink.is_some()] {
            let nodes = self.nodes(0.0f32, query, 0usize);
            nodes[comptime![self.roots.sink.unwrap()]].extract(0usize)
        } else {
            0.0f32.runtime()
        }
    }

    /// Unless the key `may_be_hidden`, the query is known to see it.
    pub fn score(&self, product: f32, query: &Query, key: usize, #[comptime] may_be_hidden: bool) -> Score {
        let column = if may_be_hidden { min(key, self.keys - 1) } else { key };
        let mut value = if comptime![self.scales_late] { product } else { product * self.scale };
        let mut slope = 1.0f32;
        let mut is_live = true;
        let mut kept = 1.0f32;
        if comptime![self.formula.is_some] {
            let (nodes, roots) = (self.nodes(value, query, column), comptime![self.roots]);
            value = nodes[comptime![roots.score]].extract(0usize);
            if comptime![roots.slope.is_some()] {
                slope = nodes[comptime![roots.slope.unwrap()]].extract(0usize);
            }
            if comptime![roots.is_filled.is_some()] {
                is_live = nodes[comptime![roots.is_filled.unwrap()]].extract(0usize) == 0.0f32;
            }
        }
        if may_be_hidden {
            let is_seen = if comptime![self.slides] { key >= query.first && key < query.end } else { key < query.end };
            // WGSL has no literal for infinity.
            value = select(is_seen, value, f32::reinterpret(comptime![f32::NEG_INFINITY.to_bits()].runtime()));
            is_live &= is_seen;
        }
        #[comptime]
        if let ComptimeOption::Some(dropout) = &self.dropout.value {
            kept = dropout.factor(query.salt, key);
        }
        Score { value, is_live, slope, kept }
    }

    /// The weight of a score that lies `gap` from another, relative to that one's.
    pub fn weight(&self, gap: f32) -> f32 {
        scaled_exp(gap, if comptime![self.scales_late] { self.scale } else { 1.0f32.runtime() }, self.inline_ptx)
    }
}
