//! From the product of a query and a key to its score, alike in every pass.

use cubecl::prelude::*;

use super::matrices::{Matrices, Plain, matrices};
use super::sequences::{Sequences, Window};
use super::{Attention, Heads};
use crate::kernels::dropout::DropoutMask;
use crate::tile::{Arena, Axis, AxisMap, Optional, Single, WordInput, scaled_exp};

define_scalar!(pub Flag);

#[derive(CubeType, CubeLaunch)]
pub struct Mask {
    flags: Matrices<Flag, Single>,
    fill: f32,
}

/// [`Scores`](super::Scores) on the device.
#[derive(CubeType, CubeLaunch)]
pub struct Scoring {
    pub scale: f32,
    softcap: Optional<f32>,
    bias: Optional<Matrices<Plain, Single>>,
    masks: Sequence<Mask>,
    spans: Optional<WordInput>,
    sequences: Sequences,
    dropout: Optional<DropoutMask>,
    /// No score that a mask hides is greater.
    pub highest_fill: f32,
    /// From a row to its query's position.
    positions: AxisMap,
    pub group: usize,
    queries: usize,
    keys: usize,
    key_heads: usize,
    #[cube(comptime)]
    pub is_causal: bool,
    #[cube(comptime)]
    pub padding_mask: Option<usize>,
    #[cube(comptime)]
    scales_late: bool,
    #[cube(comptime)]
    inline_ptx: bool,
}

impl Attention {
    pub(super) fn scoring(&self, arena: &Arena, inline_ptx: bool) -> ScoringLaunch {
        let (scores, extents) = (&self.scores, &self.extents);
        let by_score = |tensor: &Heads| extents.by_query(tensor.strides, extents.keys);
        ScoringLaunch::new(
            scores.scale,
            scores.softcap.into(),
            scores.bias.as_ref().map(|bias| matrices(&(bias, by_score(bias)), 1, arena)).into(),
            scores
                .masks
                .iter()
                .map(|(mask, fill)| MaskLaunch::new(matrices(&(mask, by_score(mask)), 1, arena), *fill))
                .collect(),
            scores.spans.as_ref().map(|it| arena.words(it)).into(),
            self.sequences(arena),
            scores.dropout.as_ref().map(|it| it.argument(arena)).into(),
            scores
                .masks
                .iter()
                .map(|it| if it.1.is_nan() { f32::INFINITY } else { it.1 })
                .fold(f32::NEG_INFINITY, f32::max),
            Axis::new([(extents.queries, 1), (extents.group, 0)]).argument(),
            extents.group,
            extents.queries,
            extents.keys,
            extents.key_heads,
            scores.is_causal,
            scores.padding_mask(extents),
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
    /// It sees no key from here on.
    pub end: usize,
    bias: usize,
    masks: Sequence<usize>,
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
        let flags = &self.masks.index(comptime![self.padding_mask.unwrap()]).flags;
        flags.line(flags.row_start(batch, 0usize), key).extract(0usize) == Flag::from_int(0)
    }

    /// How many keys a row sees. One past the last row repeats it.
    pub fn keys_seen(&self, span: &Span, row: usize) -> usize {
        if comptime![self.is_causal] {
            let later = self.queries - 1 - self.positions.offset(min(row, self.rows() - 1));
            min(max(span.diagonal, later) - later, span.keys)
        } else {
            span.keys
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
        let mut masks = Sequence::new();
        #[unroll]
        for nth in 0..self.masks.len() {
            masks.push(self.masks.index(nth).flags.row_start(span.batch, row));
        }
        let mut bias = 0usize;
        #[comptime]
        if let ComptimeOption::Some(matrices) = &self.bias.value {
            bias = matrices.row_start(span.batch, row);
        }
        let mut salt = 0u32;
        #[comptime]
        if let ComptimeOption::Some(dropout) = &self.dropout.value {
            salt = dropout.salt(span.batch * self.rows() + row);
        }
        Query { end: select(row < span.rows, self.keys_seen(span, row), 0usize), bias, masks, salt }
    }

    /// Unless the key `may_be_hidden`, the query is known to see it.
    pub fn score(&self, product: f32, query: &Query, key: usize, #[comptime] may_be_hidden: bool) -> Score {
        let column = if may_be_hidden { min(key, self.keys - 1) } else { key };
        let mut value = if comptime![self.scales_late] { product } else { product * self.scale };
        let mut slope = 1.0f32;
        let mut is_live = true;
        let mut kept = 1.0f32;
        #[comptime]
        if let ComptimeOption::Some(cap) = &self.softcap.value {
            let bounded = bounded_tanh(value / *cap);
            value = bounded * *cap;
            slope = 1.0f32 - bounded * bounded;
        }
        #[comptime]
        if let ComptimeOption::Some(bias) = &self.bias.value {
            value += f32::cast_from(bias.line(query.bias, column).extract(0usize));
        }
        #[unroll]
        for nth in 0..self.masks.len() {
            let mask = self.masks.index(nth);
            let is_shown = mask.flags.line(query.masks[nth], column).extract(0usize) == Flag::from_int(0);
            value = select(is_shown, value, mask.fill);
            is_live &= is_shown;
        }
        if may_be_hidden {
            // WGSL has no literal for infinity.
            value = select(key < query.end, value, f32::reinterpret(comptime![f32::NEG_INFINITY.to_bits()].runtime()));
            is_live &= key < query.end;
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

/// Some drivers work `tanh` out from an exponential, which overflows to NaN where the result has long been 1.
#[cube]
fn bounded_tanh(value: f32) -> f32 {
    select(value.abs() > 10.0f32, select(value > 0.0f32, 1.0f32, -1.0f32), value.tanh())
}
