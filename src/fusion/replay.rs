//! Runs a declined segment as stock Burn would have, with its own fusers.

use std::collections::HashMap;

use burn_cubecl::CubeDevice;
use burn_cubecl::fusion::{CubeFusionHandle, CubeOptimization, FallbackOperation};
use burn_cubecl_fusion::optim::elemwise::ElementWiseFuser;
use burn_cubecl_fusion::optim::matmul::MatmulFuser;
use burn_cubecl_fusion::optim::reduce::{ReduceFuser, ReduceSettings};
use burn_fusion::OperationFuser;
use burn_fusion::stream::Context;
use burn_ir::OperationIr;

use super::trace::{is_second_layout, with_mended_inputs};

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
        let replay = self.0.entry(positions).or_insert_with_key(|it| Replay::new(device, operations, it));
        replay.run(operations, context, fallback);
    }
}

struct Replay(Vec<Step>);

impl Replay {
    /// Covers `positions` of `operations` from the front, each time with the best bid.
    fn new(device: &CubeDevice, operations: &[OperationIr], mut positions: &[usize]) -> Self {
        let mut steps = Vec::new();
        while !positions.is_empty() {
            let mut fusers: [Box<dyn OperationFuser<CubeOptimization>>; 3] = [
                Box::new(MatmulFuser::new(device.clone())),
                Box::new(ReduceFuser::new(device.clone(), ReduceSettings::Always)),
                Box::new(ElementWiseFuser::new(device.clone())),
            ];
            let sound = 1 + positions[1..].iter().take_while(|&&at| !is_second_layout(&operations[at])).count();
            for fuser in &mut fusers {
                positions[..sound].iter().for_each(|&position| fuser.fuse(&operations[position]));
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

    fn run(&mut self, operations: &[OperationIr], context: &mut Context<CubeFusionHandle>, fallback: Fallback<'_>) {
        for Step(positions, optimization) in &mut self.0 {
            match optimization {
                Some(optimization) => {
                    let covered = positions.iter().map(|&at| &operations[at]);
                    with_mended_inputs(covered, context, |it| {
                        optimization.run(it, &|index| fallback(positions[index]))
                    });
                }
                None => fallback(positions[0]).run(context),
            }
        }
    }
}
