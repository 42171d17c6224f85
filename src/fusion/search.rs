//! The one fuser that Burn sees. It finds what runs next: an attention, or else the best of the [bids](Bids).
//!
//! It bids for every operation, since Burn would run one that nobody wants unfused, along with the next.

use burn_cubecl::CubeDevice;
use burn_cubecl::fusion::{CubeFuser, CubeOptimization, FusedOperation, OptimizationProvider};
use burn_fusion::{FuserProperties, FuserStatus, OperationFuser};
use burn_ir::OperationIr;

use super::attention::{self, Pattern};
use super::bids::{Bids, WINNING_SCORE};
use super::parts::Parts;
use super::segment::{Context, Fallback, Runs, Segment};
use super::{streams, watch};
use crate::bridge;

pub struct Provider;

impl OptimizationProvider for Provider {
    type Operation = Block;

    fn fuser(&self, device: &CubeDevice) -> CubeFuser {
        watch::serve(bridge::open(&device.client()));
        streams::serve(device);
        CubeFuser::new(Search::new(device.clone()))
    }
}

#[derive(Clone)]
struct Search {
    device: CubeDevice,
    operations: Vec<OperationIr>,
    bids: Bids,
    /// Those that have begun and not failed, in the order of their starts.
    patterns: Vec<Pattern>,
    open: bool,
}

impl Search {
    fn new(device: CubeDevice) -> Self {
        Self { bids: Bids::new(device.clone()), device, operations: Vec::new(), patterns: Vec::new(), open: true }
    }

    /// The attention that the queue begins with.
    fn attention(&self) -> Option<&Pattern> {
        self.patterns.first().filter(|it| it.start == 0 && it.is_whole())
    }

    /// How many operations run next.
    fn taken(&self) -> usize {
        self.attention().map_or_else(|| self.bids.len(), Pattern::len)
    }

    /// Those operations as parts. `positions` are the queue's in `block`.
    fn head(&mut self, block: &[OperationIr], positions: &[usize]) -> Parts {
        let Some(pattern) = self.attention() else { return Parts::of(block, positions, self.bids.head()) };
        let [before, own, after] =
            pattern.order().map(|it| it.into_iter().map(|nth| positions[nth]).collect::<Vec<_>>());
        let operations = own.iter().map(|&nth| block[nth].clone()).collect();
        let segment = Box::new(attention::Segment::new(self.device.clone(), pattern.found(), operations));
        let [before, after] = [before, after].map(|it| cover(&self.device, block, &it));
        before.then(Parts::of(block, &own, (segment, Runs::OnTiles))).then(after)
    }
}

/// Searches `positions` of `block` again and again, until all are taken.
fn cover(device: &CubeDevice, block: &[OperationIr], mut positions: &[usize]) -> Parts {
    let mut parts = Parts::default();
    while !positions.is_empty() {
        let mut search = Search::new(device.clone());
        positions.iter().for_each(|&nth| search.fuse(&block[nth]));
        parts = parts.then(search.head(block, positions));
        positions = &positions[search.taken()..];
    }
    parts
}

impl OperationFuser<CubeOptimization> for Search {
    fn fuse(&mut self, operation: &OperationIr) {
        if !self.open {
            return;
        }
        self.patterns.extend(Pattern::starting(self.operations.len(), operation));
        self.patterns.retain_mut(|it| it.take(operation));
        self.operations.push(operation.clone());
        self.bids.fuse(operation);
        self.open = match self.patterns.first() {
            Some(whole) if whole.is_whole() => {
                // Nobody may take part of it, so the queue is searched as if it ended there.
                if (1..self.bids.len()).contains(&whole.start) {
                    self.bids = Bids::over(&self.device, &self.operations[..whole.start]);
                }
                false
            }
            begun => self.bids.is_open() || begun.is_some_and(|it| it.start < self.bids.len()),
        };
    }

    /// Only a sync ends a search that is still open, and Burn would then run unfused whatever is left.
    fn finish(&mut self) -> CubeOptimization {
        let (operations, taken) = (self.operations[..OperationFuser::len(self)].to_vec(), self.taken());
        let positions: Vec<usize> = (0..operations.len()).collect();
        let parts = self.head(&operations, &positions).then(cover(&self.device, &operations, &positions[taken..]));
        CubeOptimization::new(Block { operations, parts })
    }

    fn reset(&mut self) {
        *self = Self::new(self.device.clone());
    }

    fn status(&self) -> FuserStatus {
        if self.open { FuserStatus::Open } else { FuserStatus::Closed }
    }

    fn properties(&self) -> FuserProperties {
        let score = self.attention().map_or_else(|| self.bids.score(), |_| WINNING_SCORE);
        FuserProperties { score, ready: !self.operations.is_empty() }
    }

    fn len(&self) -> usize {
        if self.open { self.operations.len() } else { self.taken() }
    }

    fn clone_dyn(&self) -> Box<dyn OperationFuser<CubeOptimization>> {
        Box::new(self.clone())
    }
}

/// What Burn caches and runs: one segment, an attention with what lies among it, or at a sync all that is left.
pub struct Block {
    operations: Vec<OperationIr>,
    parts: Parts,
}

impl FusedOperation for Block {
    const NAME: &'static str = "BurnTile";

    /// Searching the operations again gives the rest.
    type State = Vec<OperationIr>;

    fn num_ops_fused(&self) -> usize {
        self.operations.len()
    }

    fn max_relative_shape_id(&self) -> Option<usize> {
        self.parts.max_relative_shape_id()
    }

    fn run(&mut self, context: &mut Context, fallback: Fallback<'_>) {
        watch::claim();
        self.parts.run(context, fallback);
    }

    fn to_state(&self) -> Self::State {
        self.operations.clone()
    }

    fn from_state(device: &CubeDevice, operations: Self::State) -> Self {
        Self { parts: cover(device, &operations, &(0..operations.len()).collect::<Vec<_>>()), operations }
    }
}
