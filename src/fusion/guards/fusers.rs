//! Burn's own fusers, given only what their engine handles correctly.
//!
//! Rules change where Burn's fused kernels begin and end, so a chain that stock Burn gets right could otherwise meet one
//! of the engine's faults.

use std::sync::Arc;

use burn_cubecl::CubeDevice;
use burn_cubecl::fusion::CubeOptimization;
use burn_cubecl_fusion::optim::reduce::ReduceSettings;
use burn_cubecl_fusion::optim::{elemwise, matmul, nhwc_relayout, reduce, reduce_broadcasted};
use burn_fusion::{FuserStatus, OperationFuser};
use burn_ir::OperationIr;

use super::inputs::with_mended_inputs;
use super::{Constants, halved_first, may_follow, unfused};
use crate::fusion::context::{Context, Fallback, peek, shape};
use crate::fusion::graph::{Graph, Op, is_alias, is_product};
use crate::fusion::{naming, watch};
use crate::tune::Tuner;

/// A fused kernel holds at most this many operations, so that it never fills the graph that rules look ahead in.
const LONGEST: usize = 64;

type Fuser = Box<dyn OperationFuser<CubeOptimization>>;

/// One launch on Burn's kernels, or one view.
pub struct OnBurn {
    /// The positions of its operations, in the order in which they run.
    pub positions: Vec<usize>,
    fuser: Option<Fuser>,
    /// These are made at the first run, since most candidates never run.
    fused: Option<Fused>,
    name: Option<Arc<str>>,
}

struct Fused {
    as_recorded: CubeOptimization,
    /// The same operations with any GELU [halved first](halved_first).
    reordered: Option<(CubeOptimization, Constants)>,
}

impl OnBurn {
    /// The best bid for the first of these nodes, and whether some fuser would take more after the last.
    pub fn head(device: &CubeDevice, graph: &Graph, positions: &[usize]) -> (Self, bool) {
        // Views that no work follows would only turn into copies.
        let mut nodes: Vec<_> = positions.iter().take(LONGEST).map(|it| &graph.nodes[*it]).collect();
        let is_idle = |nth: usize| nodes[nth].effort == 0 && nodes[nth].function().is_none();
        let after_work = (0..nodes.len()).rposition(|nth| !is_idle(nth)).map_or(0, |it| it + 1);
        nodes.truncate(after_work + nodes[after_work..].iter().take_while(|it| matches!(it.op, Op::Drop)).count());
        let mut offered: Vec<OperationIr> = Vec::new();
        for node in nodes.iter().filter(|_| after_work > 0) {
            if !may_follow(&node.ir, &offered) {
                break;
            }
            offered.push(node.ir.clone());
        }
        let mut fusers = if offered.is_empty() { Vec::new() } else { fusers(device) };
        fusers.iter_mut().for_each(|fuser| offered.iter().for_each(|it| fuser.fuse(it)));
        let took_all = offered.len() == nodes.len() && positions.len() < LONGEST;
        let is_open = took_all && fusers.iter().any(|it| matches!(it.status(), FuserStatus::Open));
        let score = |fuser: &Fuser| {
            let is_free = |it: &OperationIr| is_alias(it) || matches!(it, OperationIr::Drop(_));
            let only_copies = offered.iter().take(fuser.len()).all(is_free);
            Some(fuser.properties()).filter(|bid| bid.ready && !only_copies).map_or(0, |bid| bid.score)
        };
        // The first of equals wins, as in Burn.
        let fuser = fusers.into_iter().rev().filter(|it| score(it) > 0).max_by_key(score);
        let positions = positions[..fuser.as_ref().map_or(1, |it| it.len())].to_vec();
        (Self { positions, fuser, fused: None, name: None }, is_open)
    }

    pub fn run(
        &mut self,
        tuner: &Tuner,
        operations: &[OperationIr],
        context: &mut Context,
        fallback: Fallback<'_>,
        reports: bool,
    ) {
        let fallback = |nth: usize| fallback(self.positions[nth]);
        // A fused kernel would run over no elements and leave its other results unwritten, and it panics on a tiled factor.
        let has_empty_result =
            || operations.iter().flat_map(OperationIr::outputs).any(|it| shape(context, it).contains(&0));
        let mut factors = operations.iter().filter(|it| is_product(it)).flat_map(OperationIr::inputs);
        let has_tiled_factor = factors.any(|it| peek(context, it).is_some_and(|it| it.meta.is_tiled()));
        let launches = match self.fuser.as_mut().filter(|_| !has_tiled_factor && !has_empty_result()) {
            None => (0..operations.len())
                .filter(|nth| unfused::run(&operations[*nth], context, |it| fallback(*nth).run(it)))
                .count(),
            Some(fuser) => {
                let Fused { as_recorded, reordered } = self.fused.get_or_insert_with(|| Fused::new(fuser, operations));
                let fused = reordered.as_mut().filter(|it| it.1.hold(context)).map_or(as_recorded, |it| &mut it.0);
                with_mended_inputs(operations, context, |context| fused.run(context, &fallback));
                1
            }
        };
        for _ in 0..launches * usize::from(reports) {
            watch::report(tuner, self.name.get_or_insert_with(|| naming::name(operations)), operations, context);
        }
    }
}

impl Fused {
    fn new(fuser: &mut Fuser, operations: &[OperationIr]) -> Self {
        let as_recorded = fuser.finish();
        let reordered = halved_first(operations).and_then(|reordered| {
            fuser.reset();
            reordered.iter().for_each(|it| fuser.fuse(it));
            (fuser.len() == operations.len() && fuser.properties().ready).then(|| fuser.finish())
        });
        Self { as_recorded, reordered: reordered.map(|it| (it, Constants::of(operations))) }
    }
}

/// They come in Burn's order, which decides a tie.
fn fusers(device: &CubeDevice) -> Vec<Fuser> {
    vec![
        Box::new(elemwise::ElementWiseFuser::new(device.clone())),
        Box::new(matmul::MatmulFuser::new(device.clone())),
        Box::new(reduce::ReduceFuser::new(device.clone(), ReduceSettings::Always)),
        Box::new(reduce_broadcasted::ReduceBroadcastedFuser::new(device.clone())),
        Box::new(nhwc_relayout::NHWCRelayoutFuser::new(device.clone())),
    ]
}
