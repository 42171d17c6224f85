//! Takes over Burn's reductions, with the element-wise operations before and after them.

mod fuser;
mod prologue;
mod segment;

use burn_ir::{NumericOperationIr, OperationIr, ReduceDimOpIr, ReduceDimWithIndicesOpIr, ReduceOpIr, TensorIr};
pub use fuser::ReductionFuser;

use crate::bridge::element;
use crate::kernels::reduce::Reducer;

/// A reduction of a type that tile kernels serve.
#[derive(Clone)]
pub struct Reduction {
    pub reducer: Reducer,
    pub input: TensorIr,
    dimensions: Vec<usize>,
    values: Option<TensorIr>,
    indices: Option<TensorIr>,
}

impl Reduction {
    pub fn of(operation: &OperationIr) -> Option<Self> {
        use NumericOperationIr::*;
        let OperationIr::NumericFloat(_, operation) = operation else { return None };
        let new = |reducer, input: &TensorIr, dimensions, values: Option<&TensorIr>, indices: Option<&TensorIr>| Self {
            reducer,
            input: input.clone(),
            dimensions,
            values: values.cloned(),
            indices: indices.cloned(),
        };
        let whole = |reducer, it: &ReduceOpIr| {
            new(reducer, &it.input, (0..it.input.shape.rank()).collect(), Some(&it.out), None)
        };
        let along = |reducer, it: &ReduceDimOpIr| new(reducer, &it.input, vec![it.axis], Some(&it.out), None);
        let arg = |reducer, it: &ReduceDimOpIr| new(reducer, &it.input, vec![it.axis], None, Some(&it.out));
        let both = |reducer, it: &ReduceDimWithIndicesOpIr| {
            new(reducer, &it.tensor, vec![it.dim], Some(&it.out), Some(&it.out_indices))
        };
        let reduction = match operation {
            Sum(it) => whole(Reducer::Sum, it),
            Mean(it) => whole(Reducer::Mean, it),
            Prod(it) => whole(Reducer::Product, it),
            Max(it) => whole(Reducer::Max, it),
            Min(it) => whole(Reducer::Min, it),
            SumDim(it) => along(Reducer::Sum, it),
            MeanDim(it) => along(Reducer::Mean, it),
            ProdDim(it) => along(Reducer::Product, it),
            MaxDim(it) => along(Reducer::Max, it),
            MinDim(it) => along(Reducer::Min, it),
            SumDims(it) => {
                let dimensions = (0..it.input.shape.rank()).filter(|dim| it.axes.contains(dim)).collect();
                new(Reducer::Sum, &it.input, dimensions, Some(&it.out), None)
            }
            ArgMax(it) => arg(Reducer::ArgMax, it),
            ArgMin(it) => arg(Reducer::ArgMin, it),
            MaxDimWithIndices(it) => both(Reducer::ArgMax, it),
            MinDimWithIndices(it) => both(Reducer::ArgMin, it),
            _ => return None,
        };
        element(reduction.input.dtype, reduction.input.dtype).is_ok().then_some(reduction)
    }
}
