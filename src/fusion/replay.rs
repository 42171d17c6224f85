//! Runs a declined segment as stock Burn would have, with its own fusers.

use std::collections::HashMap;

use burn_cubecl::CubeDevice;
use burn_cubecl::fusion::{CubeFusionHandle, CubeOptimization, FallbackOperation};
use burn_fusion::OperationFuser;
use burn_fusion::stream::Context;
use burn_ir::OperationIr;

use super::builtin::Builtin;

pub type Fallback<'a> = &'a dyn Fn(usize) -> Box<dyn FallbackOperation>;

/// Positions in the segment, and the optimization that covers them, unless they run one by one.
struct Step(Vec<usize>, Option<CubeOptimization>);

/// A segment's replays, each planned once.
#[derive(Default)]
pub struct Replays(HashMap<Vec<usize>, Replay>);

impl Replays {
    pub fn run(
        &mut self,
        device: &CubeDevice,
        operations: &[OperationIr],
        positions: Vec<usize>,
        context: &mut Context<CubeFusionHandle>,
        fallback: Fallback<'_>,
    ) {
        self.0.entry(positions).or_insert_with_key(|it| Replay::new(device, operations, it)).run(context, fallback);
    }
}

struct Replay(Vec<Step>);

impl Replay {
    /// Covers `positions` of `operations` from the front, each time with the best bid.
    fn new(device: &CubeDevice, operations: &[OperationIr], mut positions: &[usize]) -> Self {
        let mut steps = Vec::new();
        while !positions.is_empty() {
            let mut fusers = [Builtin::Matmul, Builtin::Reduce, Builtin::ElementWise].map(|it| it.on(device));
            for fuser in &mut fusers {
                positions.iter().for_each(|&position| fuser.fuse(&operations[position]));
            }
            let bids = fusers.iter_mut().map(|fuser| (fuser.properties(), fuser));
            let best = bids.filter(|(bid, _)| bid.ready && bid.score > 0).max_by_key(|(bid, _)| bid.score);
            let optimization = best.map(|(_, fuser)| fuser.finish());
            let (covered, rest) = positions.split_at(optimization.as_ref().map_or(1, CubeOptimization::num_ops_fused));
            steps.push(Step(covered.to_vec(), optimization));
            positions = rest;
        }
        Self(steps)
    }

    fn run(&mut self, context: &mut Context<CubeFusionHandle>, fallback: Fallback<'_>) {
        for Step(positions, optimization) in &mut self.0 {
            match optimization {
                Some(optimization) => optimization.run(context, &|index| fallback(positions[index])),
                None => fallback(positions[0]).run(context),
            }
        }
    }
}
