//! Burn's element-wise operations as the nodes of a formula.

use burn_ir::{BaseOperationIr, FloatOperationIr, NumericOperationIr, OperationIr, ScalarIr};

use crate::bridge::element;
use crate::fusion::context::scalar;
use crate::fusion::segment::Context;
use crate::kernels::formula::{Binary, Formula, Unary};

#[derive(Clone, Copy, PartialEq)]
pub enum Arithmetic {
    Cast,
    Unary(Unary),
    Binary(Binary),
    WithScalar(Binary, ScalarIr),
}

impl Arithmetic {
    /// If a formula holds it, and tile kernels take its types.
    pub fn of(operation: &OperationIr) -> Option<Self> {
        use {FloatOperationIr as Float, NumericOperationIr as Numeric};
        let arithmetic = match operation {
            OperationIr::BaseFloat(BaseOperationIr::Cast(_)) => Self::Cast,
            OperationIr::NumericFloat(_, numeric) => match numeric {
                Numeric::Add(_) => Self::Binary(Binary::Add),
                Numeric::Sub(_) => Self::Binary(Binary::Sub),
                Numeric::Mul(_) => Self::Binary(Binary::Mul),
                Numeric::Div(_) => Self::Binary(Binary::Div),
                Numeric::AddScalar(it) => Self::WithScalar(Binary::Add, it.rhs),
                Numeric::SubScalar(it) => Self::WithScalar(Binary::Sub, it.rhs),
                Numeric::MulScalar(it) => Self::WithScalar(Binary::Mul, it.rhs),
                Numeric::DivScalar(it) => Self::WithScalar(Binary::Div, it.rhs),
                Numeric::Neg(_) => Self::Unary(Unary::Neg),
                Numeric::Abs(_) => Self::Unary(Unary::Abs),
                _ => return None,
            },
            OperationIr::Float(_, float) => Self::Unary(match float {
                Float::Exp(_) => Unary::Exp,
                Float::Log(_) => Unary::Log,
                Float::Sqrt(_) => Unary::Sqrt,
                Float::Recip(_) => Unary::Recip,
                Float::Erf(_) => Unary::Erf,
                _ => return None,
            }),
            _ => return None,
        };
        has_served_types(operation).then_some(arithmetic)
    }

    /// The node of its result, before any rounding.
    pub fn apply(self, formula: &mut Formula, inputs: &[usize], context: &Context) -> Option<usize> {
        Some(match self {
            Self::Cast => inputs[0],
            Self::Unary(function) => formula.unary(function, inputs[0]),
            Self::Binary(function) => formula.binary(function, inputs[0], inputs[1]),
            Self::WithScalar(function, it) => formula.with_scalar(function, inputs[0], scalar(context, it)? as f32),
        })
    }
}

pub fn has_served_types(operation: &OperationIr) -> bool {
    operation.nodes().into_iter().all(|it| element(it.dtype, it.dtype).is_ok())
}
