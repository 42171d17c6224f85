//! A linear layer's bias and activation, as a product's sink and as a reduction's source.

use std::f32::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI};

use cubecl::prelude::*;
use serde::{Deserialize, Serialize};

use crate::tile::{
    Dense, Element, Line, Optional, PartialState, Pass, ReadOnlyLines, Rows, Sink, Spot, Stored, TermSource, Terms,
    View, Width,
};

/// The slope of both GELUs' inner functions at zero, √(2/π).
const SLOPE: f32 = FRAC_2_SQRT_PI * FRAC_1_SQRT_2;
const CUBIC: f32 = 0.044_715;

/// What follows a linear layer's bias.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Activation {
    /// Nothing.
    #[default]
    Identity,
    /// Burn's `relu`.
    Relu,
    /// Burn's `gelu`, through the error function.
    Gelu,
    /// Burn's `gelu_approximate`, through `tanh`, as in GPT-2.
    GeluApproximate,
    /// Burn's `silu`.
    Silu,
}

/// Every activation is its input times a gate. This gives the gate and its derivative.
#[cube]
fn gate<N: Size>(x: Vector<f32, N>, #[comptime] activation: Activation) -> (Vector<f32, N>, Vector<f32, N>) {
    let (half, one) = (Vector::<f32, N>::new(0.5f32), Vector::<f32, N>::new(1.0f32));
    if comptime![activation == Activation::Gelu] {
        let density = (-half * x * x).exp() * Vector::new(comptime![SLOPE / 2.0]);
        (half + half * (x * Vector::new(FRAC_1_SQRT_2)).erf(), density)
    } else if comptime![activation == Activation::GeluApproximate] {
        // (1 + tanh u) / 2 is the logistic function of 2u, which overflows on no device.
        let (slope, square) = (Vector::<f32, N>::new(comptime![2.0 * SLOPE]), x * x * Vector::new(CUBIC));
        let gate = one / (one + (-slope * x * (one + square)).exp());
        (gate, gate * (one - gate) * slope * (one + square * Vector::new(3.0f32)))
    } else {
        let gate = one / (one + (-x).exp());
        (gate, gate * (one - gate))
    }
}

#[cube]
pub fn activate<N: Size>(x: Vector<f32, N>, #[comptime] activation: Activation) -> Vector<f32, N> {
    let zero = Vector::<f32, N>::new(0.0f32);
    match comptime![activation] {
        Activation::Identity => x,
        Activation::Relu => select_many(x.less_equal(&zero), zero, x),
        _ => x * gate::<N>(x, activation).0,
    }
}

/// The gradient of an activation's input `x`, from that of its result.
#[cube]
pub fn activation_backward<N: Size>(
    x: Vector<f32, N>,
    gradient: Vector<f32, N>,
    #[comptime] activation: Activation,
) -> Vector<f32, N> {
    let zero = Vector::<f32, N>::new(0.0f32);
    match comptime![activation] {
        Activation::Identity => gradient,
        Activation::Relu => select_many(x.less_equal(&zero), zero, gradient),
        _ => {
            let (gate, slope) = gate::<N>(x, activation);
            gradient * (gate + x * slope)
        }
    }
}

/// A row that a sink adds, in the result's type or in f32. It may be absent.
#[derive(CubeType, CubeLaunch)]
pub struct Bias {
    stored: Optional<ReadOnlyLines<Stored>>,
    in_f32: Optional<ReadOnlyLines<f32>>,
}

impl Bias {
    pub fn argument(bias: Option<&Rows>) -> BiasLaunch {
        let [stored, in_f32] = [false, true].map(|is_f32| bias.filter(|it| (it.element == Element::F32) == is_f32));
        BiasLaunch::new(stored.map(Rows::argument).into(), in_f32.map(Rows::argument).into())
    }
}

#[cube]
impl Bias {
    /// `line` plus its own line at `index`.
    pub fn added(&self, line: Line, index: usize) -> Line {
        if comptime![self.stored.is_some] {
            line + Line::cast_from(self.stored.value.as_ref().unwrap().inner[index])
        } else if comptime![self.in_f32.is_some] {
            line + self.in_f32.value.as_ref().unwrap().inner[index]
        } else {
            line
        }
    }
}

/// Writes `activation(sum + bias)`, and for the backward pass `sum + bias` too.
#[derive(CubeType, CubeLaunch)]
pub struct Activate {
    output: Box<[Vector<Stored, Width>]>,
    before: Optional<Box<[Vector<Stored, Width>]>>,
    bias: Bias,
    lines_in_row: usize,
    #[cube(comptime)]
    activation: Activation,
}

#[cube]
impl Sink for Activate {
    fn write(sink: &mut Self, index: usize, line: Line) {
        let sum = sink.bias.added(line, index % sink.lines_in_row);
        #[comptime]
        if let ComptimeOption::Some(before) = &mut sink.before.value {
            before[index] = Vector::cast_from(sum);
        }
        sink.output[index] = Vector::cast_from(activate::<Width>(sum, comptime![sink.activation]));
    }
}

/// The gradient before the activation. It is written as it is read, so that the sum which gives
/// the bias's gradient costs no pass of its own.
#[derive(CubeType, CubeLaunch)]
pub struct ActivationBackward {
    before: View,
    gradient: View,
    result: Dense,
    #[cube(comptime)]
    activation: Activation,
}

#[cube]
impl TermSource for ActivationBackward {
    fn read(source: &mut Self, spot: Spot) -> Terms {
        let result =
            activation_backward(source.before.at(spot), source.gradient.at(spot), comptime![source.activation]);
        source.result.write(spot, result);
        result
    }
}

/// The same with no sum.
#[cube]
impl Pass for ActivationBackward {
    fn visit(pass: &mut Self, spots: &Sequence<Spot>, _state: &mut PartialState) {
        #[unroll]
        for nth in 0..spots.len() {
            ActivationBackward::read(pass, spots[nth]);
        }
    }
}
