//! Adds a position to a cache without copying those that it holds.

use burn::backend::ops::FloatTensorOps;
use burn_cubecl::CubeBackend;
use burn_cubecl::tensor::CubeTensor;
use burn_ir::{BaseOperationIr, CatOpIr, OperationIr, SliceAssignOpIr, TensorIr, TensorStatus};

use super::context::{is_alone, peek_strided, range, register};
use super::segment::{self, Context, Fallback};
use super::trace::as_append;
use super::{graphs, unfused};
use crate::bridge::growing::appended;
use crate::bridge::layout::readable;

/// A `slice_assign` that Burn would make on a copy.
fn as_assignment(operation: &OperationIr) -> Option<&SliceAssignOpIr> {
    let OperationIr::BaseFloat(BaseOperationIr::SliceAssign(it)) = operation else { return None };
    (it.tensor.status == TensorStatus::ReadOnly && it.tensor.id != it.value.id).then_some(it)
}

/// How many operations from the first are a write into a cache. `cache = cache.clone().slice_assign(..)` is two, since
/// the old tensor is dropped only afterwards.
pub fn len(operations: &[OperationIr]) -> Option<usize> {
    match operations {
        [first, OperationIr::Drop(old), ..] if as_assignment(first).is_some_and(|it| it.tensor.id == old.id) => Some(2),
        [first, ..] => as_append(first).map(|_| 1),
        [] => None,
    }
}

pub fn may_grow(operations: &[OperationIr]) -> bool {
    matches!(operations, [only] if as_assignment(only).is_some())
}

pub struct Segment(Vec<OperationIr>);

impl Segment {
    /// The queue begins with such a write.
    pub fn new(queue: &[OperationIr]) -> Self {
        Self(queue[..len(queue).expect("the write was found")].to_vec())
    }

    fn write(&self, context: &mut Context) -> Option<(&TensorIr, CubeTensor)> {
        let plain = |it: &TensorIr| peek_strided(context, it);
        if let Some(CatOpIr { tensors, dim, out }) = as_append(&self.0[0]) {
            let is_alone = is_alone(context, &tensors[0]);
            let (cache, new) = (plain(&tensors[0])?, plain(&tensors[1])?);
            // A graph's results keep no spare room, which a replay would not know to be taken.
            (!cache.client.is_capturing()).then_some(())?;
            return Some((out, appended(&cache, &new, *dim, is_alone && graphs::shares(&cache, context))?));
        }
        let SliceAssignOpIr { tensor, ranges, value, out } = as_assignment(&self.0[0])?;
        let (cache, value) = (plain(tensor)?, readable(plain(value)?));
        let ranges: Vec<_> = ranges.iter().map(|it| range(context, it)).collect();
        drop(context.handles.remove_handle(context.tensors[&tensor.id].id));
        Some((out, CubeBackend::float_slice_assign(cache, &ranges, value)))
    }
}

impl segment::Segment for Segment {
    fn len(&self) -> usize {
        self.0.len()
    }

    fn run(&mut self, context: &mut Context, fallback: Fallback<'_>) {
        if self.write(context).and_then(|result| register(context, [result])).is_none() {
            self.0.iter().enumerate().for_each(|(nth, it)| unfused::run(it, context, &|_| fallback(nth)));
        }
    }
}
