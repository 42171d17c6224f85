//! Layer norm and RMS norm. Rows are tokens, except in [`ParameterGradients`], where they are features.
//!
//! The forward pass keeps three f32 statistics a token: one of its features, the mean's distance from that, and its
//! inverse deviation. Under RMS norm the first two are 0.

use cubecl::prelude::*;

use super::reduce::add_terms;
use crate::tile::{
    Combiner, Dense, Element, Finish, Optional, PartialState, Pass, ReadOnly, Spot, Terms, View, rounded,
};

pub const STATISTICS: usize = 3;

/// A token's statistics. Its mean is in two parts, since one f32 near 1e8 is good only to the nearest 8.
#[derive(CubeType)]
struct Statistics {
    pivot: f32,
    distance: f32,
    inverse: f32,
}

#[cube]
impl Statistics {
    fn centre(&self, values: Terms) -> Terms {
        (values - Terms::new(self.pivot)) - Terms::new(self.distance)
    }

    fn normalise(&self, values: Terms) -> Terms {
        self.centre(values) * Terms::new(self.inverse)
    }
}

/// The input plus any residual, rounded as the tensor of their sum is.
#[derive(CubeType, CubeLaunch)]
pub struct Summed {
    input: View,
    residual: Optional<View>,
    #[cube(comptime)]
    element: Element,
}

#[cube]
impl Summed {
    fn at_each(&self, spots: &Sequence<Spot>) -> Sequence<Terms> {
        let mut values = Sequence::new();
        #[unroll]
        for nth in 0..spots.len() {
            let mut value = self.input.at(spots[nth]);
            #[comptime]
            if let ComptimeOption::Some(residual) = &self.residual.value {
                value = rounded(value + residual.at(spots[nth]), comptime![self.element]);
            }
            values.push(value);
        }
        values
    }
}

#[cube]
impl Pass for Summed {
    fn visit(pass: &mut Self, spots: &Sequence<Spot>, state: &mut PartialState) {
        let values = pass.at_each(spots);
        let mut terms = Sequence::<Terms>::new();
        #[unroll]
        for nth in 0..spots.len() {
            terms.push(if comptime![state.combiner == Combiner::Moments] {
                values[nth]
            } else {
                values[nth] * values[nth]
            });
        }
        add_terms(state, &terms);
    }
}

#[derive(CubeType, CubeLaunch)]
pub struct Spread {
    features: f32,
    epsilon: f32,
}

#[cube]
impl Spread {
    fn statistics(&self, state: PartialState) -> Statistics {
        let centred = comptime![state.combiner == Combiner::Moments];
        let squares = state.field(comptime![usize::from(centred)]).extract(0usize);
        Statistics {
            pivot: if centred { state.a.extract(0usize) } else { 0.0f32.runtime() },
            distance: if centred { state.d.extract(0usize) } else { 0.0f32.runtime() },
            inverse: 1.0f32 / (squares / self.features + self.epsilon).sqrt(),
        }
    }
}

#[derive(CubeType, CubeLaunch)]
pub struct KeepStatistics {
    statistics: Box<[f32]>,
    spread: Spread,
}

#[cube]
impl Finish for KeepStatistics {
    fn finish(keep: &mut Self, row: usize, _part: usize, state: PartialState, #[comptime] _cells: usize) {
        let token = keep.spread.statistics(state);
        keep.statistics[STATISTICS * row] = token.pivot;
        keep.statistics[STATISTICS * row + 1] = token.distance;
        keep.statistics[STATISTICS * row + 2] = token.inverse;
    }
}

#[derive(CubeType, CubeLaunch)]
pub struct Normalise {
    input: Summed,
    gamma: View,
    beta: Optional<View>,
    output: Dense,
    sum: Optional<Dense>,
    spread: Spread,
}

#[cube]
impl Pass for Normalise {
    fn visit(pass: &mut Self, spots: &Sequence<Spot>, state: &mut PartialState) {
        let token = pass.spread.statistics(*state);
        let values = pass.input.at_each(spots);
        #[unroll]
        for nth in 0..spots.len() {
            let spot = spots[nth];
            let mut output = token.normalise(values[nth]) * pass.gamma.at(spot);
            #[comptime]
            if let ComptimeOption::Some(beta) = &pass.beta.value {
                output += beta.at(spot);
            }
            pass.output.write(spot, output);
            #[comptime]
            if let ComptimeOption::Some(sum) = &mut pass.sum.value {
                sum.write(spot, values[nth]);
            }
        }
    }
}

/// What every backward pass reads.
#[derive(CubeType, CubeLaunch)]
pub struct Saved {
    input: View,
    gradient: View,
    statistics: ReadOnly<Box<[f32]>>,
}

#[cube]
impl Saved {
    fn of_token(&self, token: usize) -> Statistics {
        let (at, words) = (STATISTICS * token, &self.statistics.inner);
        Statistics { pivot: words[at], distance: words[at + 1], inverse: words[at + 2] }
    }
}

/// A token's two sums: of the scaled gradient times the normalised input, and of the scaled gradient.
#[derive(CubeType, CubeLaunch)]
pub struct NormGradientSums {
    saved: Saved,
    gamma: View,
}

#[cube]
impl Pass for NormGradientSums {
    fn visit(pass: &mut Self, spots: &Sequence<Spot>, state: &mut PartialState) {
        let token = pass.saved.of_token(spots[0usize].row);
        let mut along = Terms::new(0.0f32);
        let mut sum = Terms::new(0.0f32);
        #[unroll]
        for nth in 0..spots.len() {
            let scaled = pass.saved.gradient.at(spots[nth]) * pass.gamma.at(spots[nth]);
            along += scaled * token.centre(pass.saved.input.at(spots[nth]));
            sum += scaled;
        }
        state.a += along * Terms::new(token.inverse);
        state.b += sum;
    }
}

#[derive(CubeType, CubeLaunch)]
pub struct InputGradient {
    saved: Saved,
    gamma: View,
    /// The gradient that the sum of the input and the residual got directly.
    of_sum: Optional<View>,
    result: Dense,
    features: f32,
}

#[cube]
impl Pass for InputGradient {
    fn visit(pass: &mut Self, spots: &Sequence<Spot>, state: &mut PartialState) {
        let token = pass.saved.of_token(spots[0usize].row);
        let share = Terms::new(1.0f32 / pass.features);
        let (inputs, gradients) = (pass.saved.input.at_each(spots), pass.saved.gradient.at_each(spots));
        #[unroll]
        for nth in 0..spots.len() {
            let mut result = gradients[nth] * pass.gamma.at(spots[nth]);
            result -= token.normalise(inputs[nth]) * (state.a * share);
            // RMS norm subtracts no mean, and so has no second sum.
            if comptime![state.combiner == Combiner::Sums(2)] {
                result -= state.b * share;
            }
            result *= Terms::new(token.inverse);
            #[comptime]
            if let ComptimeOption::Some(of_sum) = &pass.of_sum.value {
                result += of_sum.at(spots[nth]);
            }
            pass.result.write(spots[nth], result);
        }
    }
}

/// The gradients of gamma and beta: sums over tokens, which here lie along `k`.
#[derive(CubeType, CubeLaunch)]
pub struct ParameterGradients {
    saved: Saved,
}

#[cube]
impl Pass for ParameterGradients {
    fn visit(pass: &mut Self, spots: &Sequence<Spot>, state: &mut PartialState) {
        let mut gamma = Terms::new(0.0f32);
        let mut beta = Terms::new(0.0f32);
        #[unroll]
        for nth in 0..spots.len() {
            let token = pass.saved.of_token(spots[nth].k);
            let gradient = pass.saved.gradient.at(spots[nth]);
            gamma += gradient * token.normalise(pass.saved.input.at(spots[nth]));
            beta += gradient;
        }
        state.a += gamma;
        state.b += beta;
    }
}
