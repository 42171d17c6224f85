//! Softmax and log-softmax: one online pass for a row's greatest term and its sum, and one to write it.

use cubecl::prelude::*;

use crate::tile::{Dense, PartialState, Pass, Spot, Terms, View};

#[derive(CubeType, CubeLaunch)]
pub struct Exponentials {
    input: View,
}

#[cube]
impl Pass for Exponentials {
    fn visit(pass: &mut Self, spots: &Sequence<Spot>, state: &mut PartialState) {
        let step = state.of_exponentials(&pass.input.at_each(spots));
        state.merge(step);
    }
}

#[derive(CubeType, CubeLaunch)]
pub struct Probabilities {
    input: View,
    output: Dense,
    #[cube(comptime)]
    log: bool,
}

#[cube]
impl Pass for Probabilities {
    fn visit(pass: &mut Self, spots: &Sequence<Spot>, state: &mut PartialState) {
        let inputs = pass.input.at_each(spots);
        let whole = if comptime![pass.log] { state.b.ln() } else { Terms::new(1.0f32) / state.b };
        #[unroll]
        for nth in 0..spots.len() {
            let shifted = inputs[nth] - state.a;
            pass.output.write(spots[nth], if comptime![pass.log] { shifted - whole } else { shifted.exp() * whole });
        }
    }
}

/// The one sum that a row's gradient needs, from the forward result alone.
#[derive(CubeType, CubeLaunch)]
pub struct SoftmaxGradientSum {
    output: View,
    gradient: View,
    #[cube(comptime)]
    log: bool,
}

#[cube]
impl Pass for SoftmaxGradientSum {
    fn visit(pass: &mut Self, spots: &Sequence<Spot>, state: &mut PartialState) {
        let mut sum = Terms::new(0.0f32);
        #[unroll]
        for nth in 0..spots.len() {
            let gradient = pass.gradient.at(spots[nth]);
            sum += if comptime![pass.log] { gradient } else { gradient * pass.output.at(spots[nth]) };
        }
        state.a += sum;
    }
}

#[derive(CubeType, CubeLaunch)]
pub struct SoftmaxGradient {
    output: View,
    gradient: View,
    result: Dense,
    #[cube(comptime)]
    log: bool,
}

#[cube]
impl Pass for SoftmaxGradient {
    fn visit(pass: &mut Self, spots: &Sequence<Spot>, state: &mut PartialState) {
        let (outputs, gradients) = (pass.output.at_each(spots), pass.gradient.at_each(spots));
        #[unroll]
        for nth in 0..spots.len() {
            let (output, gradient) = (outputs[nth], gradients[nth]);
            let result =
                if comptime![pass.log] { gradient - output.exp() * state.a } else { output * (gradient - state.a) };
            pass.result.write(spots[nth], result);
        }
    }
}
