//! A `slice_assign` that a formula makes itself, by writing its value straight into the tensor.

use burn_ir::{BaseOperationIr, OperationIr, TensorStatus};
use burn_std::Slice;
use cubecl::server::Handle;

use crate::fusion::context::{is_alone, range};
use crate::fusion::graph::{Graph, Node, Set, Value};
use crate::fusion::schedule::Running;

pub struct Assignment {
    pub old: Value,
    pub value: Value,
    pub result: Value,
    ranges: Vec<Slice>,
}

impl Assignment {
    /// If `node` assigns to a tensor that it is the only one to read, and ends.
    pub fn of(graph: &Graph, node: &Node) -> Option<Self> {
        let OperationIr::BaseFloat(BaseOperationIr::SliceAssign(it)) = &node.ir else { return None };
        let (old, value) = (it.tensor.id, it.value.id);
        let is_spent = it.tensor.status == TensorStatus::ReadWrite && graph.is_private(old, Set::of(node.position));
        (is_spent && old != value && node.is_served && it.tensor.dtype == it.value.dtype).then(|| Self {
            old,
            value,
            result: it.out.id,
            ranges: it.ranges.clone(),
        })
    }

    pub fn among(graph: &Graph, nodes: Set) -> Option<Self> {
        graph.each(nodes).find_map(|it| Self::of(graph, it))
    }

    /// The memory to write, and the cell at which the slice starts. There is none if another tensor could see the write.
    pub fn target(&self, run: &Running<'_>) -> Option<(Handle, usize)> {
        is_alone(run.context, &run.setting.graph[self.old].ir).then_some(())?;
        let (target, mut start) = (run.strided(self.old).filter(|it| it.is_nonoverlapping())?, 0);
        for ((slice, extent), stride) in self.ranges.iter().zip(run.shape(self.old)).zip(target.meta.strides().iter()) {
            let (taken, 1) = range(run.context, slice).to_range_and_step(*extent) else { return None };
            start += taken.start * stride;
        }
        Some((target.handle, start))
    }
}
