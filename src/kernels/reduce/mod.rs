//! Reductions over any [`Source`].

use cubecl::prelude::*;

use crate::tile::{Combiner, PartialState, Pass, Source, Spot, Terms};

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
        }
    }

    pub fn combiner(self) -> Combiner {
        match self {
            Self::Sum | Self::Mean => Combiner::Sums(1),
            Self::Product => Combiner::Product,
            Self::Max | Self::Min => Combiner::Extreme { greatest: self == Self::Max, marked: false },
            Self::ArgMax | Self::ArgMin => Combiner::Extreme { greatest: self == Self::ArgMax, marked: true },
        }
    }
}

/// Takes each value of a source as one term.
#[derive(CubeType, CubeLaunch)]
pub struct Values<S: Source> {
    source: S,
}

#[cube]
impl<S: Source> Pass for Values<S> {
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

#[cfg(test)]
mod tests;
