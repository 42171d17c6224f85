//! Takes over Burn's additions at indices, such as an embedding's gradient. Each is a segment by itself.

use std::sync::Arc;

use burn::backend::tensor::IndexingUpdateOp;
use burn_cubecl::tensor::CubeTensor;
use burn_ir::{BaseOperationIr, OperationIr, ScatterOpIr, SelectAssignOpIr, TensorIr, TensorStatus};
use derive_new::new;

use super::context::{peek, register};
use super::segment::{self, Context, Fallback};
use super::unfused;
use crate::bridge::element;
use crate::bridge::scatter::scatter_add;
use crate::tune::Tuner;

pub struct Addition<'a> {
    target: &'a TensorIr,
    dim: usize,
    indices: &'a TensorIr,
    values: &'a TensorIr,
    result: &'a TensorIr,
}

impl<'a> Addition<'a> {
    pub fn of(operation: &'a OperationIr) -> Option<Self> {
        let OperationIr::BaseFloat(
            BaseOperationIr::SelectAssign(SelectAssignOpIr { tensor, dim, indices, value, update, out })
            | BaseOperationIr::Scatter(ScatterOpIr { tensor, dim, indices, value, update, out }),
        ) = operation
        else {
            return None;
        };
        let is_served = *update == IndexingUpdateOp::Add && element(tensor.dtype, value.dtype).is_ok();
        is_served.then_some(Self { target: tensor, dim: *dim, indices, values: value, result: out })
    }

    fn run(&self, tuner: &Tuner, context: &Context) -> Option<CubeTensor> {
        let is_last_use = self.target.status == TensorStatus::ReadWrite && self.target.id != self.values.id;
        let is_alone =
            is_last_use && context.handles.get_handle_ref(&context.tensors[&self.target.id].id)?.handle.can_mut();
        let plain = |it: &TensorIr| peek(context, it).filter(|it| !it.meta.is_tiled());
        scatter_add(tuner, (plain(self.target)?, is_alone), self.dim, [&plain(self.indices)?, &plain(self.values)?])
            .ok()
    }
}

#[derive(new)]
pub struct Segment {
    tuner: Arc<Tuner>,
    operation: OperationIr,
}

impl segment::Segment for Segment {
    fn len(&self) -> usize {
        1
    }

    fn run(&mut self, context: &mut Context, fallback: Fallback<'_>) {
        match Addition::of(&self.operation).and_then(|it| Some((it.result, it.run(&self.tuner, context)?))) {
            Some((name, result)) => register(context, name, result),
            None => unfused::run(&self.operation, context, fallback),
        }
    }
}
