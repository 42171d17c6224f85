//! A chain of operations as data, and whether a stretch of the queue follows it.

use burn_ir::{BaseOperationIr, FloatOperationIr, NumericOperationIr, OperationIr, ScalarIr, TensorIr, TensorStatus};

use crate::fusion::trace::ONE;

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Add,
    Sub,
    Mul,
    Div,
    AddScalar,
    MulScalar,
    PowScalar,
    Sqrt,
    Recip,
    Tanh,
    MeanOfLast,
    /// A vector, reshaped to lie along the last dimension.
    AsRow,
}

/// Where an input comes from.
#[derive(Clone, Copy, PartialEq)]
pub enum From {
    Operand(usize),
    Step(usize),
}

/// Each step's operation, its inputs, and its scalar where that is a constant of the chain.
pub type Recipe = &'static [(Kind, &'static [From], Option<f64>)];

/// What remains to be checked when the operations run, since the queue holds neither scalars nor memory.
pub struct Match {
    /// Each use of an operand, with the operand's number.
    pub reads: Vec<(usize, TensorIr)>,
    /// Each scalar, with the constant that it must be.
    pub scalars: Vec<(ScalarIr, Option<f64>)>,
    pub result: TensorIr,
}

impl Match {
    /// `operations` are the recipe's first steps, in one type, and no result but the last outlives the recipe.
    pub fn of(recipe: Recipe, operations: &[OperationIr]) -> Option<Self> {
        let (mut reads, mut scalars, mut made) = (Vec::new(), Vec::new(), Vec::<&TensorIr>::new());
        for (position, operation) in operations.iter().enumerate() {
            let ((kind, scalar), &(expected, sources, constant)) = (decode(operation)?, recipe.get(position)?);
            (kind == expected).then_some(())?;
            for (input, source) in operation.inputs().zip(sources) {
                match *source {
                    From::Operand(nth) if made.iter().all(|it| it.id != input.id) => reads.push((nth, input.clone())),
                    From::Step(step) if made[step].id == input.id => {}
                    _ => return None,
                }
                (input.dtype == operations[0].inputs().next()?.dtype).then_some(())?;
            }
            let is_last_use = |source: &From| recipe[position + 1..].iter().all(|step| !step.1.contains(source));
            let frees = |step: usize| {
                operation.inputs().any(|it| it.id == made[step].id && it.status == TensorStatus::ReadWrite)
            };
            let survives = |source: &From| matches!(*source, From::Step(step) if is_last_use(source) && !frees(step));
            (!sources.iter().any(survives)).then_some(())?;
            scalars.extend(scalar.map(|it| (it, constant)));
            made.push(operation.outputs().next()?);
        }
        let (input, result) = (&reads.first()?.1, made.pop()?.clone());
        (operations.len() < recipe.len() || result.shape == input.shape).then_some(Self { reads, scalars, result })
    }
}

fn decode(operation: &OperationIr) -> Option<(Kind, Option<ScalarIr>)> {
    let is_row = |shape: &[usize]| shape.iter().rev().skip(1).all(|it| *it == ONE);
    Some(match operation {
        OperationIr::NumericFloat(_, numeric) => match numeric {
            NumericOperationIr::Add(_) => (Kind::Add, None),
            NumericOperationIr::Sub(_) => (Kind::Sub, None),
            NumericOperationIr::Mul(_) => (Kind::Mul, None),
            NumericOperationIr::Div(_) => (Kind::Div, None),
            NumericOperationIr::AddScalar(it) => (Kind::AddScalar, Some(it.rhs)),
            NumericOperationIr::MulScalar(it) => (Kind::MulScalar, Some(it.rhs)),
            NumericOperationIr::MeanDim(it) if it.axis + 1 == it.input.shape.rank() => (Kind::MeanOfLast, None),
            _ => return None,
        },
        OperationIr::Float(_, FloatOperationIr::PowfScalar(it)) => (Kind::PowScalar, Some(it.rhs)),
        OperationIr::Float(_, FloatOperationIr::Sqrt(_)) => (Kind::Sqrt, None),
        OperationIr::Float(_, FloatOperationIr::Recip(_)) => (Kind::Recip, None),
        OperationIr::Float(_, FloatOperationIr::Tanh(_)) => (Kind::Tanh, None),
        OperationIr::BaseFloat(BaseOperationIr::Reshape(it)) if it.input.shape.rank() == 1 && is_row(&it.out.shape) => {
            (Kind::AsRow, None)
        }
        _ => return None,
    })
}
