//! Cross-entropy over logits that may come in chunks of the vocabulary. Rows are tokens.
//!
//! A label is only ever compared with a class, never used as an index, so no label reads out of bounds.
//!
//! | f32 buffer | holds |
//! | --- | --- |
//! | chunks | for each chunk and token: the words of its [`CHUNK_COMBINER`], weighed by the target distribution |
//! | statistics | for each token: the greatest logit, and the inverse sum, which a bad label makes NaN |

use cubecl::prelude::*;

use crate::tile::{
    Combiner, Dense, Finish, Held, Lanes, Line, Optional, PartialState, Pass, ReadOnly, ReadOnlyLines, Sink, Spot,
    Stored, Terms, View, Width,
};

/// The label of a token that does not count. Any other outside the vocabulary makes the loss NaN.
pub const IGNORED: i32 = -2;
/// Probabilities are stored times this, so that those of a large vocabulary stay normal in f16.
pub const HEADROOM: f32 = 1024.0;

pub const CHUNK_COMBINER: Combiner = Combiner::Exponentials { weighed: true };
pub const CHUNK_WORDS: usize = 4;

/// The distribution that each token should have predicted.
#[derive(CubeType, CubeLaunch)]
pub struct Targets {
    labels: ReadOnly<Box<[i32]>>,
    /// The class of this chunk's first logit.
    first: usize,
    /// Every class's share, and what the label's has on top.
    floor: Optional<f32>,
    peak: f32,
}

#[cube]
impl Targets {
    /// `floor * values + peak * values` at the label. Without smoothing, a masked logit elsewhere is
    /// passed over rather than multiplied by zero.
    fn weigh<N: Size>(&self, label: i32, classes: Vector<u32, N>, values: Vector<f32, N>) -> Vector<f32, N> {
        let is_label = classes.equal(&Vector::new(label as u32 - self.first as u32));
        let mut weighed = select_many(is_label, values * Vector::new(self.peak), Vector::new(0.0f32));
        #[comptime]
        if let ComptimeOption::Some(floor) = &self.floor.value {
            weighed += values * Vector::new(*floor);
        }
        weighed
    }

    /// The gradient of one token's loss by its logits; zero if it is ignored, whatever they are.
    fn gradient<N: Size>(
        &self,
        statistics: &[f32],
        token: usize,
        classes: Vector<u32, N>,
        logits: Vector<f32, N>,
    ) -> Vector<f32, N> {
        let label = self.labels.inner[token];
        let predicted = (logits - Vector::new(statistics[2 * token])).exp() * Vector::new(statistics[2 * token + 1]);
        let gradient = predicted - self.weigh::<N>(label, classes, Vector::new(1.0f32));
        select_many(Vector::new(label == IGNORED), Vector::new(0.0f32), gradient)
    }
}

#[derive(CubeType, CubeLaunch)]
pub struct Logits {
    logits: View,
    targets: Targets,
}

#[cube]
impl Pass for Logits {
    fn visit(pass: &mut Self, spots: &Sequence<Spot>, state: &mut PartialState) {
        let label = pass.targets.labels.inner[spots[0usize].row];
        let logits = pass.logits.at_each(spots);
        let step = state.of_exponentials(&logits);
        let mut gaps = Terms::new(0.0f32);
        let mut weights = Terms::new(0.0f32);
        #[unroll]
        for nth in 0..spots.len() {
            gaps += pass.targets.weigh::<Lanes>(label, spots[nth].ks(), step.a - logits[nth]);
            weights += pass.targets.weigh::<Lanes>(label, spots[nth].ks(), Terms::new(1.0f32));
        }
        let step = step.like(step.a, step.b, gaps, weights);
        state.merge(step);
    }
}

#[derive(CubeType, CubeLaunch)]
pub struct KeepChunk {
    chunks: Box<[f32]>,
}

#[cube]
impl Finish for KeepChunk {
    fn finish(keep: &mut Self, row: usize, _part: usize, state: PartialState, #[comptime] _cells: usize) {
        #[unroll]
        for field in 0..CHUNK_WORDS {
            keep.chunks[CHUNK_WORDS * row + field] = state.field(field).extract(0usize);
        }
    }
}

/// Joins each token's chunks, keeps its statistics, and sums the losses and their count. Tokens lie along `k`.
#[derive(CubeType, CubeLaunch)]
pub struct TokenLosses {
    chunks: ReadOnly<Box<[f32]>>,
    labels: ReadOnly<Box<[i32]>>,
    statistics: Box<[f32]>,
    chunk_count: usize,
    tokens: usize,
    classes: u32,
    /// A run-time value, since some compilers refuse it as a constant.
    nan: f32,
}

#[cube]
impl TokenLosses {
    fn join(&self, token: usize) -> PartialState {
        let mut joined = PartialState::empty(CHUNK_COMBINER);
        let mut chunk = 0usize;
        loop {
            let (at, chunks) = (CHUNK_WORDS * (chunk * self.tokens + token), &self.chunks.inner);
            let (greatest, sum) = (Terms::new(chunks[at]), Terms::new(chunks[at + 1]));
            let next = joined.like(greatest, sum, Terms::new(chunks[at + 2]), Terms::new(chunks[at + 3]));
            joined.merge(next);
            chunk += 1;
            if chunk == self.chunk_count {
                break;
            }
        }
        joined
    }
}

#[cube]
impl Pass for TokenLosses {
    fn visit(pass: &mut Self, spots: &Sequence<Spot>, state: &mut PartialState) {
        #[unroll]
        for nth in 0..spots.len() {
            let token = spots[nth].k;
            let (joined, label) = (pass.join(token), pass.labels.inner[token]);
            let greatest = joined.a.extract(0usize);
            let sum = select((label as u32) < pass.classes, joined.b.extract(0usize), pass.nan);
            pass.statistics[2 * token] = greatest;
            pass.statistics[2 * token + 1] = 1.0f32 / sum;
            let loss = joined.c.extract(0usize) + sum.ln();
            state.a += Terms::new(select(label == IGNORED, 0.0f32, loss));
            state.b += Terms::new(select(label == IGNORED, 0.0f32, 1.0f32));
        }
    }
}

/// With no token that counts, the loss and its gradients are zero.
#[derive(CubeType, CubeLaunch)]
pub struct MeanLoss {
    loss: Box<[Held]>,
    share: Box<[f32]>,
}

#[cube]
impl Finish for MeanLoss {
    fn finish(mean: &mut Self, _row: usize, _part: usize, state: PartialState, #[comptime] _cells: usize) {
        let count = max(state.b.extract(0usize), 1.0f32);
        mean.loss[0] = Held::cast_from(state.a.extract(0usize) / count);
        mean.share[0] = 1.0f32 / count;
    }
}

/// Writes the gradient of logits that are held whole.
#[derive(CubeType, CubeLaunch)]
pub struct LogitGradient {
    logits: View,
    targets: Targets,
    statistics: ReadOnly<Box<[f32]>>,
    /// One value: the loss's own gradient over the count of tokens.
    factor: ReadOnly<Box<[f32]>>,
    result: Dense,
}

#[cube]
impl Pass for LogitGradient {
    fn visit(pass: &mut Self, spots: &Sequence<Spot>, _state: &mut PartialState) {
        let logits = pass.logits.at_each(spots);
        let factor = Terms::new(pass.factor.inner[0]);
        let mut gradients = Sequence::<Terms>::new();
        #[unroll]
        for nth in 0..spots.len() {
            let token = spots[0usize].row;
            gradients.push(pass.targets.gradient::<Lanes>(&pass.statistics.inner, token, spots[nth].ks(), logits[nth]));
        }
        #[unroll]
        for nth in 0..spots.len() {
            pass.result.write(spots[nth], gradients[nth] * factor);
        }
    }
}

/// A product's sink for one chunk of logits. It adds the bias, and writes either the logits or,
/// given their statistics, their gradient times [`HEADROOM`].
#[derive(CubeType, CubeLaunch)]
pub struct Chunk {
    output: Box<[Vector<Stored, Width>]>,
    bias: Optional<ReadOnlyLines<f32>>,
    statistics: Optional<ReadOnly<Box<[f32]>>>,
    targets: Targets,
    lines_in_row: usize,
}

#[cube]
impl Sink for Chunk {
    fn write(sink: &mut Self, index: usize, line: Line) {
        let (token, column) = (index / sink.lines_in_row, index % sink.lines_in_row);
        let mut values = line;
        #[comptime]
        if let ComptimeOption::Some(bias) = &sink.bias.value {
            values += bias.inner[sink.targets.first / line.vector_size() + column];
        }
        #[comptime]
        if let ComptimeOption::Some(statistics) = &sink.statistics.value {
            let classes = crate::tile::count_from::<Width>(column * line.vector_size());
            values = sink.targets.gradient::<Width>(&statistics.inner, token, classes, values) * Line::new(HEADROOM);
        }
        sink.output[index] = Vector::cast_from(values);
    }
}

/// Multiplies each sum by a value on the device before it is rounded.
#[derive(CubeType, CubeLaunch)]
pub struct Scaled {
    output: Box<[Vector<Stored, Width>]>,
    factor: ReadOnly<Box<[f32]>>,
}

#[cube]
impl Sink for Scaled {
    fn write(sink: &mut Self, index: usize, line: Line) {
        sink.output[index] = Vector::cast_from(line * Line::new(sink.factor.inner[0]));
    }
}
