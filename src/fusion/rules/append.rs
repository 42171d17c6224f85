//! Adds a position to a cache without copying those that it holds.

use burn::backend::ops::FloatTensorOps;
use burn_cubecl::CubeBackend;
use burn_ir::{BaseOperationIr, OperationIr};

use crate::bridge::growing::appended;
use crate::bridge::layout::readable;
use crate::fusion::capture;
use crate::fusion::context::{free, is_alone, range};
use crate::fusion::graph::{Op, as_append};
use crate::fusion::matching::Match;
use crate::fusion::schedule::{Kernel, kernel};

pub fn rule(m: &mut Match<'_>) -> Option<Kernel> {
    let (graph, &[old, new], &[result]) = (m.graph, &m.anchor.inputs[..], &m.anchor.outputs[..]) else { return None };
    let old_ir = graph[old].ir.clone();
    if let Some(dim) = as_append(&m.anchor.ir).map(|it| it.dim) {
        return kernel(move |run| {
            let is_alone = is_alone(run.context, &old_ir);
            let (cache, new) = (run.strided(old)?, run.strided(new)?);
            // A graph's results keep no spare room, which a replay would not know to be taken.
            (!cache.client.is_capturing()).then_some(())?;
            run.give([(result, appended(&cache, &new, dim, is_alone && capture::shares(&cache, run.context))?)])
        });
    }
    // Burn would copy for `cache = cache.clone().slice_assign(..)`, since the old tensor is dropped only afterwards.
    let OperationIr::BaseFloat(BaseOperationIr::SliceAssign(assignment)) = &m.anchor.ir else { return None };
    let (next, ranges) = (m.anchor.position + 1, assignment.ranges.clone());
    m.waits = graph[old].end.is_none() && next == graph.nodes.len();
    let drop =
        graph.nodes.get(next).filter(|it| matches!(it.op, Op::Drop) && it.inputs == [old] && m.free.has(next))?;
    (old != new && m.take(drop)).then_some(())?;
    kernel(move |run| {
        let (cache, new) = (run.strided(old)?, readable(run.strided(new)?));
        let ranges: Vec<_> = ranges.iter().map(|it| range(run.context, it)).collect();
        free(run.context, &old_ir);
        run.give([(result, CubeBackend::float_slice_assign(cache, &ranges, new))])
    })
}
