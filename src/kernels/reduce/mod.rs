//! Reductions over any [`TermSource`].

mod cost;
mod plans;

use cubecl::prelude::*;

use crate::signature::{Notation, Signature};
use crate::tile::{Combiner, PartialState, Pass, RowReduction, Spot, TermSource, Terms, are_finite};

/// What decides the plans of any row reduction, softmax, norms and losses included.
#[derive(Clone, Copy)]
pub struct RowFamily {
    pub combiner: Combiner,
    pub work: Work,
    /// Whether each row is walked again, to write a result for each term.
    pub sweeps: bool,
    /// Whether its results are plain sums, which an accumulator can take.
    pub adds: bool,
}

impl RowFamily {
    pub fn signature(&self, operation: &'static str, reduction: &RowReduction) -> Signature {
        let notation = Notation::Rows(match (self.work, reduction.combiner) {
            (Work::Traced, _) => " fused",
            (Work::LightlyTraced, _) => " lightly fused",
            // Each takes shared memory, so a plan for fewer may not fit.
            (_, Combiner::Sums(2)) => " of 2 sums",
            (_, Combiner::Sums(3)) => " of 3 sums",
            (Work::Read | Work::Computed, _) => "",
        });
        let (element, along_k) = (reduction.element, [reduction.along_k; 2]);
        Signature { operation, notation, element, space: reduction.space(), along_k, overlap: [1; 2] }
    }
}

/// What a row reduction does to get a term.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Work {
    Read,
    /// It runs the element-wise operations that came before it.
    Traced,
    /// The same, where those cost about as little as the read.
    LightlyTraced,
    /// It does the arithmetic of its own operation.
    Computed,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reducer {
    Sum,
    Mean,
    Product,
    Max,
    Min,
    /// These two give the extreme as well as its first index.
    ArgMax,
    ArgMin,
    /// The greatest of each stretch of a row, which is how a top-k begins.
    TopK,
}

impl Reducer {
    pub fn name(self) -> &'static str {
        match self {
            Self::Sum => "sum",
            Self::Mean => "mean",
            Self::Product => "prod",
            Self::Max => "max",
            Self::Min => "min",
            Self::ArgMax => "argmax",
            Self::ArgMin => "argmin",
            Self::TopK => "topk",
        }
    }

    pub fn combiner(self) -> Combiner {
        match self {
            Self::Sum | Self::Mean => Combiner::Sums(1),
            Self::Product => Combiner::Product,
            Self::Max | Self::Min => Combiner::Extreme { greatest: self == Self::Max, marked: false },
            Self::ArgMax | Self::ArgMin => Combiner::Extreme { greatest: self == Self::ArgMax, marked: true },
            Self::TopK => Combiner::LastInOrder,
        }
    }
}

/// Takes each value of a source as one term.
#[derive(CubeType, CubeLaunch)]
pub struct Values<S: TermSource> {
    source: S,
}

#[cube]
impl<S: TermSource> Pass for Values<S> {
    fn visit(pass: &mut Self, spots: &Sequence<Spot>, state: &mut PartialState) {
        // A step is reduced apart, which shortens both the chain of roundings and that of latencies.
        let mut step = PartialState::empty(comptime![state.combiner]);
        #[unroll]
        for nth in 0..spots.len() {
            let spot = spots[nth];
            let zero = Terms::new(0.0f32);
            let term = PartialState {
                a: S::read(&mut pass.source, spot),
                b: zero,
                c: zero,
                d: zero,
                mark: spot.ks(),
                combiner: comptime![state.combiner],
            };
            if comptime![nth == 0] {
                step.replace(term);
            } else {
                step.merge(term);
            }
        }
        state.merge(step);
    }
}

/// Adds one step's terms to exponentials, to moments, or to the sum in this `field`.
#[cube]
pub fn add_terms(state: &mut PartialState, terms: &Sequence<Terms>, #[comptime] field: usize) {
    let zero = Terms::new(0.0f32);
    if comptime![matches!(state.combiner, Combiner::Exponentials { .. })] {
        let step = state.of_exponentials(terms);
        state.merge(step);
    } else if comptime![state.combiner == Combiner::Moments] {
        let (mut offset, mut squares, count) = (zero, zero, comptime![terms.len() as f32]);
        let base = select_many(are_finite(terms[0usize]), terms[0usize], zero);
        #[unroll]
        for nth in 0..terms.len() {
            offset += terms[nth] - base;
        }
        offset /= Terms::new(count);
        #[unroll]
        for nth in 0..terms.len() {
            let distance = terms[nth] - base - offset;
            squares += distance * distance;
        }
        let step = state.like(base, squares, Terms::new(count), offset);
        state.merge(step);
    } else {
        let mut sum = zero;
        #[unroll]
        for nth in 0..terms.len() {
            sum += terms[nth];
        }
        if comptime![field == 0] {
            state.a += sum;
        } else if comptime![field == 1] {
            state.b += sum;
        } else {
            state.c += sum;
        }
    }
}

#[cfg(test)]
mod tests;
