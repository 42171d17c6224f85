//! Layer norm and RMS norm. Rows are tokens, except in [`ParameterGradients`], where they are features.
//!
//! The forward pass keeps two f32 statistics a token: its mean (0 under RMS norm) and its inverse deviation.

use cubecl::prelude::*;

use crate::tile::{Dense, Finish, Fold, Held, Lanes, Pass, ReadOnly, Spot, Tally, Terms, View};

/// The input plus any residual, rounded as the tensor of their sum is.
#[derive(CubeType, CubeLaunch)]
pub struct Summed {
    input: View,
    residual: ComptimeOption<View>,
}

#[cube]
impl Summed {
    fn at_each(&self, spots: &Sequence<Spot>) -> Sequence<Terms> {
        let mut values = Sequence::new();
        #[unroll]
        for nth in 0..spots.len() {
            let mut value = self.input.at(spots[nth]);
            #[comptime]
            if let ComptimeOption::Some(residual) = &self.residual {
                value = Terms::cast_from(Vector::<Held, Lanes>::cast_from(value + residual.at(spots[nth])));
            }
            values.push(value);
        }
        values
    }
}

/// Moments about each step's own mean, so that a large common offset costs no precision.
#[cube]
impl Pass for Summed {
    fn visit(pass: &mut Self, spots: &Sequence<Spot>, tally: &mut Tally) {
        let values = pass.at_each(spots);
        let count = Terms::new(comptime![spots.len() as f32]);
        let mut mean = Terms::new(0.0f32);
        if comptime![tally.fold == Fold::Moments] {
            #[unroll]
            for nth in 0..spots.len() {
                mean += values[nth];
            }
            mean /= count;
        }
        let mut squares = Terms::new(0.0f32);
        #[unroll]
        for nth in 0..spots.len() {
            squares += (values[nth] - mean) * (values[nth] - mean);
        }
        if comptime![tally.fold == Fold::Moments] {
            let step = tally.like(mean, squares, count);
            tally.absorb(step);
        } else {
            tally.a += squares;
        }
    }
}

#[derive(CubeType, CubeLaunch)]
pub struct Spread {
    features: f32,
    epsilon: f32,
}

#[cube]
impl Spread {
    fn statistics(&self, tally: Tally) -> (f32, f32) {
        let centred = comptime![tally.fold == Fold::Moments];
        let mean = if centred { tally.a.extract(0usize) } else { 0.0f32.runtime() };
        let squares = tally.field(comptime![usize::from(centred)]).extract(0usize);
        (mean, 1.0f32 / (squares / self.features + self.epsilon).sqrt())
    }
}

#[derive(CubeType, CubeLaunch)]
pub struct KeepStatistics {
    statistics: Box<[f32]>,
    spread: Spread,
}

#[cube]
impl Finish for KeepStatistics {
    fn finish(keep: &mut Self, row: usize, _part: usize, tally: Tally, #[comptime] _cells: usize) {
        let (mean, inverse) = keep.spread.statistics(tally);
        keep.statistics[2 * row] = mean;
        keep.statistics[2 * row + 1] = inverse;
    }
}

#[derive(CubeType, CubeLaunch)]
pub struct Normalise {
    input: Summed,
    gamma: View,
    beta: ComptimeOption<View>,
    output: Dense,
    sum: ComptimeOption<Dense>,
    spread: Spread,
}

#[cube]
impl Pass for Normalise {
    fn visit(pass: &mut Self, spots: &Sequence<Spot>, tally: &mut Tally) {
        let (mean, inverse) = pass.spread.statistics(*tally);
        let values = pass.input.at_each(spots);
        #[unroll]
        for nth in 0..spots.len() {
            let spot = spots[nth];
            let mut output = (values[nth] - Terms::new(mean)) * Terms::new(inverse) * pass.gamma.at(spot);
            #[comptime]
            if let ComptimeOption::Some(beta) = &pass.beta {
                output += beta.at(spot);
            }
            pass.output.write(spot, output);
            #[comptime]
            if let ComptimeOption::Some(sum) = &mut pass.sum {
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
    fn of_token(&self, token: usize) -> (Terms, Terms) {
        (Terms::new(self.statistics.inner[2 * token]), Terms::new(self.statistics.inner[2 * token + 1]))
    }
}

/// A token's two sums: of the scaled gradient times the normalised input, and of the scaled gradient.
#[derive(CubeType, CubeLaunch)]
pub struct NormPull {
    saved: Saved,
    gamma: View,
}

#[cube]
impl Pass for NormPull {
    fn visit(pass: &mut Self, spots: &Sequence<Spot>, tally: &mut Tally) {
        let (mean, inverse) = pass.saved.of_token(spots[0usize].row);
        let mut along = Terms::new(0.0f32);
        let mut sum = Terms::new(0.0f32);
        #[unroll]
        for nth in 0..spots.len() {
            let scaled = pass.saved.gradient.at(spots[nth]) * pass.gamma.at(spots[nth]);
            along += scaled * (pass.saved.input.at(spots[nth]) - mean);
            sum += scaled;
        }
        tally.a += along * inverse;
        tally.b += sum;
    }
}

#[derive(CubeType, CubeLaunch)]
pub struct InputGradient {
    saved: Saved,
    gamma: View,
    result: Dense,
    features: f32,
}

#[cube]
impl Pass for InputGradient {
    fn visit(pass: &mut Self, spots: &Sequence<Spot>, tally: &mut Tally) {
        let (mean, inverse) = pass.saved.of_token(spots[0usize].row);
        let share = Terms::new(1.0f32 / pass.features);
        let (inputs, gradients) = (pass.saved.input.at_each(spots), pass.saved.gradient.at_each(spots));
        #[unroll]
        for nth in 0..spots.len() {
            let mut result = gradients[nth] * pass.gamma.at(spots[nth]);
            result -= (inputs[nth] - mean) * (inverse * tally.a * share);
            // RMS norm subtracts no mean, and so has no second sum.
            if comptime![tally.fold == Fold::Sums(2)] {
                result -= tally.b * share;
            }
            pass.result.write(spots[nth], result * inverse);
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
    fn visit(pass: &mut Self, spots: &Sequence<Spot>, tally: &mut Tally) {
        let mut gamma = Terms::new(0.0f32);
        let mut beta = Terms::new(0.0f32);
        #[unroll]
        for nth in 0..spots.len() {
            let (mean, inverse) = pass.saved.of_token(spots[nth].k);
            let gradient = pass.saved.gradient.at(spots[nth]);
            gamma += gradient * ((pass.saved.input.at(spots[nth]) - mean) * inverse);
            beta += gradient;
        }
        tally.a += gamma;
        tally.b += beta;
    }
}
