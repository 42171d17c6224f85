//! Runs a declined segment as stock Burn would have, with its own fusers.

use std::collections::HashMap;

use burn_cubecl::CubeDevice;
use burn_ir::OperationIr;

use super::builtin::Builtin;
use super::segment::{Context, Fallback, Segment};
use super::unfused::Unfused;

/// For some positions of a segment, the segments that cover them. Each list is planned once.
#[derive(Default)]
pub struct Replays(HashMap<Vec<usize>, Vec<Box<dyn Segment>>>);

impl Replays {
    pub fn run(
        &mut self,
        device: &CubeDevice,
        operations: &[OperationIr],
        positions: Vec<usize>,
        context: &mut Context,
        fallback: Fallback<'_>,
    ) {
        let mut left = &positions[..];
        for segment in self.0.entry(positions.clone()).or_insert_with(|| cover(device, operations, left)) {
            segment.run(context, &|index| fallback(left[index]));
            left = &left[segment.len()..];
        }
    }
}

/// Covers `positions` of `operations` from the front, each time with the best bid.
fn cover(device: &CubeDevice, operations: &[OperationIr], mut positions: &[usize]) -> Vec<Box<dyn Segment>> {
    let mut segments = Vec::new();
    while let Some(&head) = positions.first() {
        let mut fusers = [Builtin::Matmul, Builtin::Reduce, Builtin::ElementWise].map(|it| it.on(device));
        for fuser in &mut fusers {
            positions.iter().for_each(|&position| fuser.fuse(&operations[position]));
        }
        let segment: Box<dyn Segment> = match fusers.iter_mut().filter(|it| it.score() > 0).max_by_key(|it| it.score())
        {
            Some(fuser) => Box::new(fuser.segment()),
            None => Box::new(Unfused(operations[head].clone())),
        };
        positions = &positions[segment.len()..];
        segments.push(segment);
    }
    segments
}
