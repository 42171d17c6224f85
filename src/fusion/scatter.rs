//! Takes over Burn's additions at indices, such as an embedding's gradient. Each is a segment by itself.

use burn::backend::tensor::IndexingUpdateOp;
use burn_ir::{BaseOperationIr, OperationIr, ScatterOpIr, SelectAssignOpIr, TensorIr, TensorStatus};

use super::context::{Outcome, is_alone, peek_strided};
use super::segment::Context;
use crate::bridge::element;
use crate::bridge::scatter::scatter_add;
use crate::tune::Tuner;

pub struct Addition<'a> {
    target: &'a TensorIr,
    dim: usize,
    indices: &'a TensorIr,
    values: &'a TensorIr,
}

impl<'a> Addition<'a> {
    pub fn of(operation: &'a OperationIr) -> Option<Self> {
        let OperationIr::BaseFloat(
            BaseOperationIr::SelectAssign(SelectAssignOpIr { tensor, dim, indices, value, update, .. })
            | BaseOperationIr::Scatter(ScatterOpIr { tensor, dim, indices, value, update, .. }),
        ) = operation
        else {
            return None;
        };
        let is_served = *update == IndexingUpdateOp::Add && element(tensor.dtype, value.dtype).is_ok();
        is_served.then_some(Self { target: tensor, dim: *dim, indices, values: value })
    }
}

pub fn compute(tuner: &Tuner, operation: &OperationIr, context: &Context) -> Option<Outcome> {
    let Addition { target, dim, indices, values } = Addition::of(operation)?;
    let is_spent = target.status == TensorStatus::ReadWrite && target.id != values.id && is_alone(context, target);
    let [target, indices, values] = [target, indices, values].map(|it| peek_strided(context, it));
    scatter_add(tuner, (target?, is_spent), dim, [&indices?, &values?]).ok().map(|it| Ok(vec![it]))
}
