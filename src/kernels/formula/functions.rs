//! The functions that a formula is made of. A truth value is 1 or 0.

use cubecl::prelude::*;

use crate::kernels::activation::{Activation, activate, activation_backward};
use crate::kernels::element_wise::{self, Function};
use crate::tile::{Element, are_finite, are_nan, rounded};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Unary {
    Neg,
    Abs,
    Exp,
    Log,
    Log1p,
    Sqrt,
    Recip,
    Erf,
    Sin,
    Cos,
    Tan,
    Sinh,
    Cosh,
    Tanh,
    ArcSin,
    ArcCos,
    ArcTan,
    ArcTanh,
    Floor,
    Ceil,
    Trunc,
    /// The nearest integer, and the even one of two.
    Nearest,
    IsNan,
    IsInf,
    Not,
    Activate(Activation),
    /// The value that a tensor of this type would hold.
    Round(Element),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Binary {
    Add,
    Sub,
    Mul,
    Div,
    Pow,
    Max,
    Less,
    LessOrEqual,
    Equal,
    /// A function that shading languages leave undefined for some arguments, with those arguments mended.
    Mended(Function),
    /// Zero where the second value is nonzero, and elsewhere the first. A product with a mask would keep a NaN.
    ZeroWhere,
    /// From an activation's input and its result's gradient, its input's gradient.
    ActivationBackward(Activation),
}

#[cube]
pub fn unary<N: Size>(x: Vector<f32, N>, #[comptime] function: Unary) -> Vector<f32, N> {
    match function {
        Unary::Neg => -x,
        Unary::Abs => x.abs(),
        Unary::Exp => x.exp(),
        Unary::Log => x.ln(),
        Unary::Log1p => x.log1p(),
        Unary::Sqrt => x.sqrt(),
        Unary::Recip => Vector::new(1.0f32) / x,
        Unary::Erf => x.erf(),
        Unary::Sin => x.sin(),
        Unary::Cos => x.cos(),
        Unary::Tan => x.tan(),
        Unary::Sinh => x.sinh(),
        Unary::Cosh => x.cosh(),
        Unary::Tanh => bounded_tanh::<N>(x),
        Unary::ArcSin => x.asin(),
        Unary::ArcCos => x.acos(),
        Unary::ArcTan => x.atan(),
        Unary::ArcTanh => x.atanh(),
        Unary::Floor => x.floor(),
        Unary::Ceil => x.ceil(),
        Unary::Trunc => x.trunc(),
        Unary::Nearest => x.round(),
        Unary::IsNan => truth::<N>(are_nan(x)),
        Unary::IsInf => Vector::new(1.0f32) - truth::<N>(are_finite(x)) - truth::<N>(are_nan(x)),
        Unary::Not => truth::<N>(x.equal(&Vector::new(0.0f32))),
        Unary::Activate(activation) => activate::<N>(x, activation),
        Unary::Round(element) => rounded::<N>(x, element),
    }
}

#[cube]
pub fn binary<N: Size>(lhs: Vector<f32, N>, rhs: Vector<f32, N>, #[comptime] function: Binary) -> Vector<f32, N> {
    match function {
        Binary::Add => lhs + rhs,
        Binary::Sub => lhs - rhs,
        Binary::Mul => lhs * rhs,
        Binary::Div => lhs / rhs,
        Binary::Pow => lhs.powf(rhs),
        Binary::Max => max(lhs, rhs),
        Binary::Less => truth::<N>(lhs.less_than(&rhs)),
        Binary::LessOrEqual => truth::<N>(lhs.less_equal(&rhs)),
        Binary::Equal => truth::<N>(lhs.equal(&rhs)),
        Binary::Mended(function) => mended::<N>(lhs, rhs, function),
        Binary::ZeroWhere => chosen::<N>(rhs, Vector::new(0.0f32), lhs),
        Binary::ActivationBackward(activation) => activation_backward::<N>(lhs, rhs, activation),
    }
}

#[cube]
pub fn chosen<N: Size>(condition: Vector<f32, N>, if_true: Vector<f32, N>, if_false: Vector<f32, N>) -> Vector<f32, N> {
    select_many(condition.equal(&Vector::new(0.0f32)), if_false, if_true)
}

#[cube]
fn truth<N: Size>(holds: Vector<bool, N>) -> Vector<f32, N> {
    select_many(holds, Vector::new(1.0f32), Vector::new(0.0f32))
}

/// Some drivers work `tanh` out from an exponential, which overflows to NaN where the result has long been 1.
#[cube]
fn bounded_tanh<N: Size>(x: Vector<f32, N>) -> Vector<f32, N> {
    let (zero, one) = (Vector::<f32, N>::new(0.0f32), Vector::<f32, N>::new(1.0f32));
    select_many(x.abs().greater_than(&Vector::new(10.0f32)), select_many(x.greater_than(&zero), one, -one), x.tanh())
}

#[cube]
fn mended<N: Size>(lhs: Vector<f32, N>, rhs: Vector<f32, N>, #[comptime] function: Function) -> Vector<f32, N> {
    let mut result = lhs;
    #[unroll]
    for lane in 0..lhs.vector_size() {
        result.insert(lane, element_wise::value::<f32>(lhs.extract(lane), rhs.extract(lane), function));
    }
    result
}
