//! Element-wise operations around reductions of each row, or around a swap of its halves.
//!
//! That is what norms, softmaxes, their gradients and rotary embeddings come to, in whichever order they are written.

mod compute;
mod frame;

use burn_ir::{BaseOperationIr, FloatOperationIr, NumericOperationIr, OperationIr, TensorId, TensorIr, TensorStatus};
pub use compute::{compute_by_channel, compute_by_token};

use self::frame::{Extent, Frame};
use super::arithmetic::{Arithmetic, has_served_types};
use super::trail::{Trail, survivors};
use crate::fusion::reduction::Reduction;
use crate::kernels::formula::Binary;
use crate::kernels::reduce::Reducer;

/// A partial state holds this many.
const MAX_SUMS: usize = 3;

#[derive(Clone, Copy, PartialEq)]
enum Step {
    Arithmetic(Arithmetic),
    /// Autodiff spreads a sum's gradient by multiplying these.
    Ones,
    /// The same values in another shape.
    View,
    Reduce(Reducer),
    Half,
    Join,
}

impl Step {
    fn of(operation: &OperationIr) -> Option<Self> {
        use {BaseOperationIr as Base, NumericOperationIr as Numeric, OperationIr as Ir};
        let is_last = |dim: usize| operation.inputs().all(|it| dim + 1 == it.shape.rank());
        let step = match operation {
            Ir::NumericFloat(_, Numeric::SumDim(it)) if is_last(it.axis) => Self::Reduce(Reducer::Sum),
            Ir::NumericFloat(_, Numeric::MeanDim(it)) if is_last(it.axis) => Self::Reduce(Reducer::Mean),
            Ir::NumericFloat(_, Numeric::MaxDim(it)) if is_last(it.axis) => Self::Reduce(Reducer::Max),
            Ir::Float(_, FloatOperationIr::PowfScalar(it)) => {
                Self::Arithmetic(Arithmetic::WithScalar(Binary::Pow, it.rhs))
            }
            Ir::BaseFloat(Base::Ones(_)) => Self::Ones,
            Ir::BaseFloat(Base::Reshape(_) | Base::SwapDims(_)) => Self::View,
            Ir::BaseFloat(Base::Slice(_)) => Self::Half,
            Ir::BaseFloat(Base::Cat(it)) if it.tensors.len() == 2 && is_last(it.dim) => Self::Join,
            other => Self::Arithmetic(Arithmetic::of(other)?),
        };
        has_served_types(operation).then_some(step)
    }

    /// The tensor whose shape is that of all the terms, if a pattern starts here.
    fn whole(self, operation: &OperationIr) -> Option<&TensorIr> {
        match self {
            Self::Reduce(_) | Self::Half | Self::View => operation.inputs().next(),
            _ => operation.outputs().next(),
        }
    }
}

#[derive(Clone)]
pub struct Rows {
    pub trail: Trail,
    frame: Frame,
    /// Each with its terms, as they were before any view.
    reductions: Vec<(Reducer, TensorId)>,
    /// The results of reductions and of a join, and all that comes of them.
    dependent: Vec<TensorId>,
    /// Whether a reduction's result has reached every term, or two halves were joined.
    spreads: bool,
    /// Whether its latest step is one of those that come of them.
    is_tied: bool,
}

impl Rows {
    /// Rows are all dimensions but the last, or `by_channel` the second alone.
    pub fn starting(operation: &OperationIr, by_channel: bool) -> Option<Self> {
        let step = Step::of(operation)?;
        let frame = Frame::starting(step, operation, by_channel)?;
        let (trail, reductions, dependent) = Default::default();
        let new = Self { trail, frame, reductions, dependent, spreads: false, is_tied: false };
        new.admits(operation).map(|_| new)
    }

    pub fn is_by_channel(&self) -> bool {
        self.frame.is_by_channel()
    }

    /// Whether it goes on.
    pub fn take(&mut self, operation: &OperationIr) -> bool {
        let goes_on = match self.admits(operation) {
            Some((step, extent)) => self.trail.adopt(operation) && self.follow(step, extent, operation).is_some(),
            None => self.trail.pass(operation, false),
        };
        // A maximum is served only as the shift of a sum of exponentials.
        let is_whole = self.spreads && self.is_tied && !matches!(self.reductions[..], [(Reducer::Max, _)]);
        if !goes_on {
            self.leave_to_next_reduction(operation);
        } else if is_whole && !survivors(&self.trail.own).any(|it| self.frame.is_view(it)) {
            self.trail.mark();
        }
        goes_on
    }

    /// A last step that only scales a tensor which is written anyway is better made where its result is read.
    fn leave_to_next_reduction(&mut self, operation: &OperationIr) {
        let (Some(Reduction { input, .. }), Some(last)) = (Reduction::of(operation), self.trail.own.last()) else {
            return;
        };
        let scales = matches!(Arithmetic::of(last), Some(Arithmetic::WithScalar(..)));
        if scales
            && last.outputs().all(|it| it.id == input.id)
            && last.inputs().all(|it| it.status == TensorStatus::ReadOnly)
        {
            self.trail.forget_from(input.id);
        }
    }

    fn admits(&self, operation: &OperationIr) -> Option<(Step, Extent)> {
        let (step, is_linked) = (Step::of(operation)?, self.trail.reads_a_result(operation));
        let extent = self.frame.extent(step, operation, is_linked)?;
        let fits = match (step, extent) {
            // The gradient of a square root, and not the start of GELU's.
            (Step::Arithmetic(Arithmetic::WithScalar(Binary::Pow, _)), Extent::Terms | Extent::Half) => false,
            (Step::Arithmetic(_), _) => true,
            (Step::View, _) => is_linked || !self.spreads,
            (Step::Reduce(reducer), _) => self.joins_state(reducer, self.origin(operation.inputs().next()?)),
            (Step::Half, _) => self.reductions.is_empty() && (is_linked || !self.spreads),
            (Step::Ones | Step::Join, _) => !self.spreads,
        };
        fits.then_some((step, extent))
    }

    /// What `tensor` is a view of.
    fn origin<'a>(&'a self, tensor: &'a TensorIr) -> &'a TensorIr {
        let view = self.trail.maker(tensor).filter(|it| Step::of(it) == Some(Step::View));
        view.and_then(|it| it.inputs().next()).map_or(tensor, |it| self.origin(it))
    }

    /// Whether one pass gives this reduction as well as the earlier ones: several sums, a mean with the squared distances
    /// from it, or a maximum with the exponentials of those distances.
    fn joins_state(&self, reducer: Reducer, terms: &TensorIr) -> bool {
        use {NumericOperationIr as Numeric, OperationIr as Ir, Reducer::*};
        let is_distance = |it: &TensorIr| matches!(self.trail.maker(it), Some(Ir::NumericFloat(_, Numeric::Sub(it))) if self.origin(&it.rhs).id == self.dependent[0]);
        match (&self.reductions[..], reducer, self.trail.maker(terms)) {
            ([], ..) => true,
            (earlier, Sum | Mean, _) if !self.spreads => {
                let mut summed: Vec<TensorId> = earlier.iter().map(|it| it.1).chain([terms.id]).collect();
                summed.sort_unstable();
                summed.dedup();
                summed.len() <= MAX_SUMS && earlier[0].0 != Max
            }
            ([(Mean, _)], Sum | Mean, Some(Ir::NumericFloat(_, Numeric::Mul(it)))) => {
                it.lhs.id == it.rhs.id && is_distance(&it.lhs)
            }
            ([(Max, _)], Sum, Some(Ir::Float(_, FloatOperationIr::Exp(it)))) => is_distance(&it.input),
            _ => false,
        }
    }

    fn follow(&mut self, step: Step, extent: Extent, operation: &OperationIr) -> Option<()> {
        let (result, depends) =
            (operation.outputs().next()?, operation.inputs().any(|it| self.dependent.contains(&it.id)));
        if let Step::Reduce(reducer) = step {
            self.reductions.push((reducer, self.origin(operation.inputs().next()?).id));
        }
        self.frame.follow(step, extent, result);
        self.spreads |= step == Step::Join || (depends && extent == Extent::Terms);
        self.is_tied = depends || matches!(step, Step::Reduce(_) | Step::Join);
        self.dependent.extend(self.is_tied.then_some(result.id));
        Some(())
    }
}
