//! Element-wise operations around a reduction of the last dimension, or around a swap of its halves.
//!
//! That is what norms, softmaxes, their gradients and rotary embeddings come to, in whichever order they are written.

mod compute;

use burn_ir::{BaseOperationIr, FloatOperationIr, NumericOperationIr, OperationIr, TensorId, TensorIr};
pub use compute::compute;

use super::arithmetic::{Arithmetic, has_served_types};
use super::trail::Trail;
use crate::fusion::trace::ONE;
use crate::kernels::reduce::Reducer;

#[derive(Clone, Copy, PartialEq)]
enum Step {
    Arithmetic(Arithmetic),
    Reduce(Reducer),
    Half,
    Join,
}

impl Step {
    fn of(operation: &OperationIr) -> Option<Self> {
        let is_last = |dim: usize| operation.inputs().all(|it| dim + 1 == it.shape.rank());
        let step = match operation {
            OperationIr::NumericFloat(_, NumericOperationIr::SumDim(it)) if is_last(it.axis) => {
                Self::Reduce(Reducer::Sum)
            }
            OperationIr::NumericFloat(_, NumericOperationIr::MeanDim(it)) if is_last(it.axis) => {
                Self::Reduce(Reducer::Mean)
            }
            OperationIr::NumericFloat(_, NumericOperationIr::MaxDim(it)) if is_last(it.axis) => {
                Self::Reduce(Reducer::Max)
            }
            OperationIr::BaseFloat(BaseOperationIr::Slice(_)) => Self::Half,
            OperationIr::BaseFloat(BaseOperationIr::Cat(it)) if it.tensors.len() == 2 && is_last(it.dim) => Self::Join,
            other => Self::Arithmetic(Arithmetic::of(other)?),
        };
        has_served_types(operation).then_some(step)
    }

    /// The tensor whose shape is that of all the terms.
    fn whole(self, operation: &OperationIr) -> Option<&TensorIr> {
        if matches!(self, Self::Reduce(_) | Self::Half) {
            operation.inputs().next()
        } else {
            operation.outputs().next()
        }
    }
}

#[derive(Clone, Default)]
pub struct Rows {
    pub trail: Trail,
    rows: Vec<usize>,
    terms: usize,
    half: Option<usize>,
    reducers: Vec<Reducer>,
    /// The first reduction's result, and then all that comes of it.
    dependent: Vec<TensorId>,
    /// Whether a reduction's result has reached every term, or two halves were joined.
    spreads: bool,
}

impl Rows {
    pub fn starting(operation: &OperationIr) -> Option<Self> {
        let (&terms, rows) = Step::of(operation)?.whole(operation)?.shape.split_last()?;
        let new = Self { rows: rows.to_vec(), terms, ..Self::default() };
        (terms != ONE && new.admits(operation).is_some()).then_some(new)
    }

    /// Whether it goes on.
    pub fn take(&mut self, operation: &OperationIr) -> bool {
        let goes_on = match self.admits(operation) {
            Some(step) => self.trail.adopt(operation) && self.follow(step, operation).is_some(),
            None => self.trail.pass(operation, false),
        };
        // A maximum is served only as the shift of a sum of exponentials.
        if goes_on && self.spreads && self.reducers != [Reducer::Max] {
            self.trail.mark();
        }
        goes_on
    }

    fn admits(&self, operation: &OperationIr) -> Option<Step> {
        let (step, input) = (Step::of(operation)?, operation.inputs().next()?);
        let extent = |it: &TensorIr| it.shape.split_last().filter(|(_, rows)| *rows == self.rows).map(|it| *it.0);
        let (result, is_linked) = (extent(operation.outputs().next()?)?, self.trail.reads_a_result(operation));
        let fits = match step {
            Step::Arithmetic(_) if result == ONE => is_linked,
            Step::Arithmetic(_) => result == self.terms || Some(result) == self.half,
            Step::Reduce(reducer) => {
                extent(input)? == self.terms && self.half.is_none() && self.joins_state(reducer, input)
            }
            Step::Half => {
                let is_half = self.half.map_or(![ONE, self.terms].contains(&result), |half| half == result);
                extent(input)? == self.terms && is_half && self.reducers.is_empty()
            }
            Step::Join => {
                result == self.terms && self.half.is_some() && operation.inputs().all(|it| extent(it) == self.half)
            }
        };
        (fits && (is_linked || !self.spreads)).then_some(step)
    }

    /// Whether one pass gives this reduction as well as any earlier one: a mean with the squared distances from it, or a
    /// maximum with the exponentials of those distances.
    fn joins_state(&self, reducer: Reducer, input: &TensorIr) -> bool {
        let is_distance = |it: &TensorIr| matches!(self.trail.maker(it), Some(OperationIr::NumericFloat(_, NumericOperationIr::Sub(it))) if it.rhs.id == self.dependent[0]);
        match (&self.reducers[..], reducer, self.trail.maker(input)) {
            ([], ..) => true,
            (
                [Reducer::Mean],
                Reducer::Mean | Reducer::Sum,
                Some(OperationIr::NumericFloat(_, NumericOperationIr::Mul(it))),
            ) => it.lhs.id == it.rhs.id && is_distance(&it.lhs),
            ([Reducer::Max], Reducer::Sum, Some(OperationIr::Float(_, FloatOperationIr::Exp(it)))) => {
                is_distance(&it.input)
            }
            _ => false,
        }
    }

    fn follow(&mut self, step: Step, operation: &OperationIr) -> Option<()> {
        let result = operation.outputs().next()?;
        let (extent, depends) = (*result.shape.last()?, operation.inputs().any(|it| self.dependent.contains(&it.id)));
        match step {
            Step::Reduce(reducer) => self.reducers.push(reducer),
            Step::Half => self.half = Some(extent),
            Step::Join => self.spreads = true,
            Step::Arithmetic(_) => self.spreads |= depends && extent == self.terms,
        }
        self.dependent.extend((depends || matches!(step, Step::Reduce(_))).then_some(result.id));
        Some(())
    }
}
