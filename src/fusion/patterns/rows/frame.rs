//! Which dimensions are a pattern's rows, and so what each tensor's shape makes it.

use burn_ir::{BaseOperationIr, NumericOperationIr, OperationIr, TensorId, TensorIr};

use super::Step;
use crate::fusion::trace::{ONE, is_alias};
use crate::kernels::reduce::Reducer;

/// What a tensor has a value for.
#[derive(Clone, Copy, PartialEq)]
pub enum Extent {
    Terms,
    Half,
    Row,
}

#[derive(Clone)]
pub enum Frame {
    /// Terms lie along the last dimension.
    Tokens { rows: Vec<usize>, terms: usize, half: Option<usize> },
    /// As in Burn's batch norm, which reduces a view of `[batch, channels, ..]` with the channels first and the rest merged.
    Channels { shape: Vec<usize>, views: Vec<TensorId> },
}

impl Frame {
    pub(super) fn starting(step: Step, operation: &OperationIr, by_channel: bool) -> Option<Self> {
        let shape = step.whole(operation)?.shape.to_vec();
        if !by_channel {
            let (&terms, rows) = shape.split_last()?;
            return (terms != ONE).then(|| Self::Tokens { rows: rows.to_vec(), terms, half: None });
        }
        let begins = match operation {
            OperationIr::BaseFloat(BaseOperationIr::SwapDims(_)) => true,
            OperationIr::NumericFloat(_, NumericOperationIr::Sub(it)) => {
                it.lhs.shape[..] == shape && it.rhs.shape[..] != shape
            }
            _ => false,
        };
        let has_terms = shape.len() > 1 && shape[1] != ONE && !is_vector(&shape, shape[1]);
        (begins && has_terms).then_some(Self::Channels { shape, views: Vec::new() })
    }

    pub fn is_by_channel(&self) -> bool {
        matches!(self, Self::Channels { .. })
    }

    /// Whether `tensor` has the terms in another order.
    pub fn is_view(&self, tensor: &TensorIr) -> bool {
        matches!(self, Self::Channels { views, .. } if views.contains(&tensor.id))
    }

    /// That of the step's result, if the step keeps to the frame. It `is_linked` if it reads one of the pattern's results.
    pub(super) fn extent(&self, step: Step, operation: &OperationIr, is_linked: bool) -> Option<Extent> {
        let (result, mut inputs) = (operation.outputs().next()?, operation.inputs());
        match self {
            Self::Tokens { rows, terms, half } => {
                let length = |it: &TensorIr| it.shape.split_last().filter(|it| it.1 == rows).map(|it| *it.0);
                let extent = match length(result)? {
                    ONE => Extent::Row,
                    own if own == *terms => Extent::Terms,
                    own => (half.is_none_or(|it| it == own) && (half.is_some() || step == Step::Half))
                        .then_some(Extent::Half)?,
                };
                let fits = match step {
                    Step::Arithmetic(_) => true,
                    Step::Ones => extent == Extent::Terms,
                    Step::View => is_linked && is_alias(operation),
                    Step::Reduce(_) => half.is_none() && inputs.all(|it| length(it) == Some(*terms)),
                    Step::Half => extent == Extent::Half && inputs.all(|it| length(it) == Some(*terms)),
                    Step::Join => extent == Extent::Terms && half.is_some() && inputs.all(|it| length(it) == *half),
                };
                fits.then_some(extent)
            }
            Self::Channels { shape, .. } => {
                let is_whole = |it: &TensorIr| it.shape[..] == *shape && !self.is_view(it);
                let is_by_row = |it: &TensorIr| is_vector(&it.shape, shape[1]);
                let is_spread = |it: &TensorIr| is_by_row(it) && it.shape.rank() == shape.len() && it.shape[1] != ONE;
                let is_flat = |it: &TensorIr| it.shape.rank() == 2 && it.shape[0] == shape[1];
                let (fits, extent) = match (step, operation) {
                    (Step::Arithmetic(_), _) if is_whole(result) => {
                        (inputs.all(|it| is_whole(it) || is_spread(it)), Extent::Terms)
                    }
                    (Step::Arithmetic(_), _) => {
                        (is_by_row(result) && inputs.all(|it| it.shape == result.shape), Extent::Row)
                    }
                    (Step::View, OperationIr::BaseFloat(BaseOperationIr::SwapDims(it))) => {
                        (it.dim1 + it.dim2 == 1 && is_whole(&it.input), Extent::Terms)
                    }
                    (Step::View, _) if is_by_row(result) => (is_linked && inputs.all(is_by_row), Extent::Row),
                    (Step::View, _) => (is_flat(result) && inputs.all(|it| self.is_view(it)), Extent::Terms),
                    (Step::Reduce(Reducer::Sum | Reducer::Mean), _) => {
                        (inputs.all(|it| self.is_view(it) && is_flat(it)), Extent::Row)
                    }
                    _ => return None,
                };
                fits.then_some(extent)
            }
        }
    }

    pub(super) fn follow(&mut self, step: Step, extent: Extent, result: &TensorIr) {
        match (self, step, extent) {
            (Self::Tokens { half, .. }, Step::Half, _) => *half = result.shape.last().copied(),
            (Self::Channels { views, .. }, Step::View, Extent::Terms) => views.push(result.id),
            _ => {}
        }
    }
}

/// Whether all dimensions are 1 but for one of this length.
fn is_vector(shape: &[usize], length: usize) -> bool {
    shape.iter().filter(|it| **it != ONE).eq([&length])
}
