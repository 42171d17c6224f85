//! The one place that reads Burn's opcodes for the rules. It gives each meaning a single form.

use burn_ir::{
    BaseOperationIr, BoolOperationIr, CatOpIr, FloatOperationIr, IntOperationIr, NumericOperationIr, OperationIr,
    ScalarIr, ShapeOpIr,
};
use burn_std::Slice;

use super::{ONE, Value};
use crate::bridge::element;
use crate::kernels::element_wise::Function as Mended;
use crate::kernels::formula::{Binary, Unary};
use crate::kernels::reduce::Reducer;

#[derive(Clone)]
pub enum Op {
    ElementWise(Function, Vec<Operand>),
    Reshape,
    /// Each of the result's dimensions is this one of the input's.
    Permute(Vec<usize>),
    Expand,
    Slice(Vec<Slice>),
    Cat(usize),
    /// A reduction along these dimensions, in a type that tile kernels take.
    Reduce(Reducer, Vec<usize>),
    Product,
    Dequantize,
    Drop,
    Other,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Function {
    /// A cast, or a tensor that is filled with one number.
    Same,
    Unary(Unary),
    Binary(Binary),
    /// The second operand where the first is true, and elsewhere the third.
    Select,
    Clamp,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Operand {
    Tensor(Value),
    Scalar(ScalarIr),
    Constant(f32),
}

impl Op {
    pub fn of(operation: &OperationIr) -> Self {
        use {BaseOperationIr as Base, FloatOperationIr as Float};
        let rank = operation.inputs().next().map_or(0, |it| it.shape.rank());
        match (as_base(operation), operation) {
            (Some(Base::Reshape(_)), _) => Self::Reshape,
            (Some(Base::Permute(it)), _) => Self::Permute(it.axes.clone()),
            (Some(Base::SwapDims(it)), _) => {
                let mut axes = Vec::from_iter(0..rank);
                axes.swap(it.dim1, it.dim2);
                Self::Permute(axes)
            }
            (Some(Base::Expand(_)), _) => Self::Expand,
            (Some(Base::RepeatDim(it)), _) if it.tensor.shape[it.dim] == ONE => Self::Expand,
            (Some(Base::Slice(it)), _) => Self::Slice(it.ranges.clone()),
            (Some(Base::Cat(it)), _) => Self::Cat(it.dim),
            (_, OperationIr::Float(_, Float::Matmul(_))) => Self::Product,
            (_, OperationIr::Float(_, Float::Dequantize(_))) => Self::Dequantize,
            (_, OperationIr::Drop(_)) => Self::Drop,
            _ => element_wise(operation).or_else(|| reduction(operation)).unwrap_or(Self::Other),
        }
    }
}

/// The tensor form and the scalar form of a function are one, and a comparison is always "less".
fn element_wise(operation: &OperationIr) -> Option<Op> {
    use {BaseOperationIr as Base, FloatOperationIr as Float, NumericOperationIr as Numeric, OperationIr as Ir};
    let mut operands: Vec<Operand> = operation.inputs().map(|it| Operand::Tensor(it.id)).collect();
    let mut with = |function: Function, more: &[Operand]| {
        operands.extend(more);
        function
    };
    let binary = Function::Binary;
    let function = match operation {
        Ir::BaseFloat(base) => match base {
            Base::Cast(_) => Function::Same,
            Base::Ones(_) => with(Function::Same, &[Operand::Constant(1.0)]),
            Base::Zeros(_) => with(Function::Same, &[Operand::Constant(0.0)]),
            Base::MaskWhere(_) => Function::Select,
            Base::MaskFill(it) => with(Function::Select, &[Operand::Scalar(it.value)]),
            Base::Equal(_) => binary(Binary::Equal),
            Base::EqualElem(it) => with(binary(Binary::Equal), &[Operand::Scalar(it.rhs)]),
            _ => return None,
        },
        Ir::NumericFloat(_, numeric) => match numeric {
            Numeric::Add(_) => binary(Binary::Add),
            Numeric::Sub(_) => binary(Binary::Sub),
            Numeric::Mul(_) => binary(Binary::Mul),
            Numeric::Div(_) => binary(Binary::Div),
            Numeric::Rem(_) => binary(Binary::Mended(Mended::Remainder)),
            Numeric::Lower(_) | Numeric::Greater(_) => binary(Binary::Less),
            Numeric::LowerEqual(_) | Numeric::GreaterEqual(_) => binary(Binary::LessOrEqual),
            Numeric::AddScalar(it) => with(binary(Binary::Add), &[Operand::Scalar(it.rhs)]),
            Numeric::SubScalar(it) => with(binary(Binary::Sub), &[Operand::Scalar(it.rhs)]),
            Numeric::MulScalar(it) => with(binary(Binary::Mul), &[Operand::Scalar(it.rhs)]),
            Numeric::DivScalar(it) => with(binary(Binary::Div), &[Operand::Scalar(it.rhs)]),
            Numeric::RemScalar(it) => with(binary(Binary::Mended(Mended::Remainder)), &[Operand::Scalar(it.rhs)]),
            Numeric::LowerElem(it) | Numeric::GreaterElem(it) => with(binary(Binary::Less), &[Operand::Scalar(it.rhs)]),
            Numeric::LowerEqualElem(it) | Numeric::GreaterEqualElem(it) => {
                with(binary(Binary::LessOrEqual), &[Operand::Scalar(it.rhs)])
            }
            Numeric::Clamp(it) => with(Function::Clamp, &[it.min, it.max].map(Operand::Scalar)),
            Numeric::Full(it) => with(Function::Same, &[Operand::Scalar(it.value)]),
            Numeric::Abs(_) => Function::Unary(Unary::Abs),
            _ => return None,
        },
        Ir::Float(_, float) => match float {
            Float::PowfScalar(it) => with(binary(Binary::Pow), &[Operand::Scalar(it.rhs)]),
            Float::Powf(_) => binary(Binary::Mended(Mended::Power)),
            Float::ArcTan2(_) => binary(Binary::Mended(Mended::ArcTan2)),
            Float::Hypot(_) => binary(Binary::Mended(Mended::Hypot)),
            Float::ArcSinh(it) => with(binary(Binary::Mended(Mended::ArcSinh)), &[Operand::Tensor(it.input.id)]),
            Float::ArcCosh(it) => with(binary(Binary::Mended(Mended::ArcCosh)), &[Operand::Tensor(it.input.id)]),
            Float::Round(_) => Function::Unary(Unary::Nearest),
            other => Function::Unary(namesake(other)?),
        },
        Ir::Bool(BoolOperationIr::IntoFloat(_)) => Function::Same,
        Ir::Bool(BoolOperationIr::Not(_)) => Function::Unary(Unary::Not),
        Ir::Bool(BoolOperationIr::And(_)) => binary(Binary::Mul),
        Ir::Bool(BoolOperationIr::Or(_)) => binary(Binary::Max),
        _ => return None,
    };
    use Numeric::{Greater, GreaterElem, GreaterEqual, GreaterEqualElem};
    match operation {
        Ir::NumericFloat(_, Greater(_) | GreaterElem(_) | GreaterEqual(_) | GreaterEqualElem(_)) => operands.reverse(),
        // Burn lists the tensor first, which is what the selection gives where the mask is false.
        _ if function == Function::Select => operands.rotate_left(1),
        _ => {}
    }
    Some(Op::ElementWise(function, operands))
}

/// The function of a formula that has the same name as Burn's.
fn namesake(operation: &FloatOperationIr) -> Option<Unary> {
    macro_rules! one_of {
        ($($name:ident)*) => {
            match operation {
                $(FloatOperationIr::$name(_) => Some(Unary::$name),)*
                _ => None,
            }
        };
    }
    one_of!(Exp Log Log1p Sqrt Recip Erf Sin Cos Tan Sinh Cosh Tanh ArcSin ArcCos ArcTan ArcTanh Floor Ceil Trunc IsNan IsInf)
}

fn reduction(operation: &OperationIr) -> Option<Op> {
    use NumericOperationIr::*;
    let (OperationIr::NumericFloat(_, numeric), input) = (operation, operation.inputs().next()?) else { return None };
    let all = 0..input.shape.rank();
    let (reducer, dimensions) = match numeric {
        Sum(_) => (Reducer::Sum, all.collect()),
        Mean(_) => (Reducer::Mean, all.collect()),
        Prod(_) => (Reducer::Product, all.collect()),
        Max(_) => (Reducer::Max, all.collect()),
        Min(_) => (Reducer::Min, all.collect()),
        SumDims(it) => (Reducer::Sum, all.filter(|dim| it.axes.contains(dim)).collect()),
        SumDim(it) => (Reducer::Sum, vec![it.axis]),
        MeanDim(it) => (Reducer::Mean, vec![it.axis]),
        ProdDim(it) => (Reducer::Product, vec![it.axis]),
        MaxDim(it) => (Reducer::Max, vec![it.axis]),
        MinDim(it) => (Reducer::Min, vec![it.axis]),
        ArgMax(it) => (Reducer::ArgMax, vec![it.axis]),
        ArgMin(it) => (Reducer::ArgMin, vec![it.axis]),
        MaxDimWithIndices(it) => (Reducer::ArgMax, vec![it.dim]),
        MinDimWithIndices(it) => (Reducer::ArgMin, vec![it.dim]),
        _ => return None,
    };
    element(input.dtype, input.dtype).ok().map(|_| Op::Reduce(reducer, dimensions))
}

/// A sum or a mean of single values becomes an [alias](is_alias), which launches nothing and breaks no fusion. Autodiff
/// makes one for the gradient of each sum along a dimension.
pub(super) fn simplified(operation: &OperationIr) -> OperationIr {
    use NumericOperationIr::{Mean, MeanDim, Sum, SumDim, SumDims};
    let is_sum =
        matches!(operation, OperationIr::NumericFloat(_, Sum(_) | SumDim(_) | SumDims(_) | Mean(_) | MeanDim(_)));
    match operation.inputs().next().zip(operation.outputs().next()) {
        Some((input, out)) if is_sum && input.shape == out.shape && input.dtype == out.dtype => {
            OperationIr::BaseFloat(BaseOperationIr::Reshape(ShapeOpIr { input: input.clone(), out: out.clone() }))
        }
        _ => operation.clone(),
    }
}

/// The operation on a tensor's layout that this is, whatever the tensor holds.
pub fn as_base(operation: &OperationIr) -> Option<&BaseOperationIr> {
    match operation {
        OperationIr::BaseFloat(base) | OperationIr::BaseInt(base) | OperationIr::BaseBool(base) => Some(base),
        _ => None,
    }
}

/// Whether it is a product of floats or of integers.
pub fn is_product(operation: &OperationIr) -> bool {
    use OperationIr::{Float, Int};
    matches!(operation, Float(_, FloatOperationIr::Matmul(_)) | Int(IntOperationIr::Matmul(_)))
}

/// Whether it is a reshape to the same shape.
pub fn is_alias(operation: &OperationIr) -> bool {
    matches!(operation, OperationIr::BaseFloat(BaseOperationIr::Reshape(it)) if it.input.shape == it.out.shape)
}

/// An append is a `cat` of one more position onto several.
pub fn as_append(operation: &OperationIr) -> Option<&CatOpIr> {
    let OperationIr::BaseFloat(BaseOperationIr::Cat(it)) = operation else { return None };
    let [cache, new] = &it.tensors[..] else { return None };
    let grows = cache.shape[it.dim] != ONE && new.shape[it.dim] == ONE && it.dim + 1 < cache.shape.rank();
    (grows && cache.dtype.is_float() && cache.dtype == new.dtype).then_some(it)
}
