//! Reductions over any [`Source`].

use cubecl::prelude::*;

use crate::tile::{Fold, Pass, Source, Spot, Tally, Terms};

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

    pub fn fold(self) -> Fold {
        match self {
            Self::Sum | Self::Mean => Fold::Sums(1),
            Self::Product => Fold::Product,
            Self::Max | Self::Min => Fold::Extreme { greatest: self == Self::Max, marked: false },
            Self::ArgMax | Self::ArgMin => Fold::Extreme { greatest: self == Self::ArgMax, marked: true },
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
    fn visit(pass: &mut Self, spots: &Sequence<Spot>, tally: &mut Tally) {
        // A step is tallied apart, which shortens both the chain of roundings and that of latencies.
        let mut step = Tally::empty(comptime![tally.fold]);
        #[unroll]
        for nth in 0..spots.len() {
            let spot = spots[nth];
            let zero = Terms::new(0.0f32);
            let term = Tally {
                a: S::read(&mut pass.source, spot),
                b: zero,
                c: zero,
                d: zero,
                mark: spot.ks(),
                fold: comptime![tally.fold],
            };
            if comptime![nth == 0] {
                step.replace(term);
            } else {
                step.absorb(term);
            }
        }
        tally.absorb(step);
    }
}

#[cfg(test)]
mod tests;
