//! The one fuser that Burn sees. It finds what runs next: a [pattern](Pattern), or else the best of the [bids](Bids).
//!
//! It bids for every operation, since Burn would run one that nobody wants unfused, along with the next.

use std::sync::{Arc, Once};

use burn_cubecl::CubeDevice;
use burn_cubecl::fusion::{CubeFuser, CubeOptimization, FusedOperation, OptimizationProvider};
use burn_fusion::{FuserProperties, FuserStatus, OperationFuser};
use burn_ir::OperationIr;
use burn_std::config::{BurnConfig, RuntimeConfig};
use cubecl::client::Client;

use super::bids::{Bids, WINNING_SCORE};
use super::parts::Parts;
use super::patterns::Pattern;
use super::segment::{Context, Fallback, Runs, Segment, Turn};
use super::trace::simplified;
use super::{graphs, streams, watch};
use crate::bridge;

pub struct Provider;

impl OptimizationProvider for Provider {
    type Operation = Block;

    fn fuser(&self, device: &CubeDevice) -> CubeFuser {
        // Burn reads its setting next. At `install`, loading it would keep the program from setting its own.
        static ORDERED: Once = Once::new();
        ORDERED.call_once(keep_queue_order);
        watch::serve(bridge::open(&device.client()));
        streams::serve(device);
        CubeFuser::new(Search::new(device.clone()))
    }
}

/// Burn normally explores several independent blocks at once. It then runs a whole stretch unfused
/// if it cannot order them, and at a sync whatever follows each block's head. With one block, a
/// product behind other work ends the search, and is the head of the next.
fn keep_queue_order() {
    // The fields are private, so the change goes through the serialised form.
    let mut settings = serde_json::to_value(&*BurnConfig::get()).expect("Burn's settings serialise");
    settings["fusion"]["beam_search"]["max_blocks"] = 1.into();
    *BurnConfig::storage().lock() = Some(Arc::new(serde_json::from_value(settings).expect("and read back")));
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

    /// The pattern that the queue begins with.
    fn leading(&self) -> Option<&Pattern> {
        self.patterns.iter().find(|it| it.start == 0 && it.is_found())
    }

    /// How many operations run next.
    fn taken(&self) -> usize {
        self.leading().map_or_else(|| self.bids.len(), |it| it.turns().len())
    }

    /// Nobody may take part of the first pattern that was found, so the queue is searched as if it ended there.
    fn stop_at_pattern(&mut self) {
        let start = self.patterns.iter().find(|it| it.is_found()).map_or(0, |it| it.start);
        if (1..self.bids.len()).contains(&start) && !self.bids.is_chain() {
            self.bids = Bids::over(&self.device, &self.operations[..start]);
        }
    }

    /// The operations that run next, as parts, if no more come. `positions` are the queue's in `block`.
    fn head(&mut self, block: &[OperationIr], positions: &[usize]) -> Parts {
        self.stop_at_pattern();
        let Some(pattern) = self.leading() else { return Parts::of(block, positions, self.bids.head()) };
        let (turns, device) = (pattern.turns(), &self.device);
        let [before, own, after] = [Turn::Before, Turn::Own, Turn::After]
            .map(|turn| turns.iter().zip(positions).filter(|it| *it.0 == turn).map(|it| *it.1).collect::<Vec<_>>());
        let segment = pattern.segment(device, own.iter().map(|&nth| block[nth].clone()).collect());
        cover(device, block, &before)
            .then(Parts::of(block, &own, (segment, Runs::OnTiles)))
            .then(cover(device, block, &after))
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
        let operation = &simplified(operation);
        self.patterns.extend(Pattern::starting(self.operations.len(), operation));
        self.patterns.retain_mut(|it| it.take(operation));
        self.operations.push(operation.clone());
        self.bids.fuse(operation);
        self.open = match self.patterns.first() {
            Some(first) if first.start == 0 => first.is_open(),
            Some(first) if first.is_found() => self.bids.is_chain() && self.bids.is_open(),
            begun => self.bids.is_open() || begun.is_some_and(|it| it.start < self.bids.len()),
        };
        if !self.open {
            self.stop_at_pattern();
        }
    }

    /// Only a sync ends a search that is still open, and Burn would then run unfused whatever is left.
    fn finish(&mut self) -> CubeOptimization {
        let operations = self.operations[..OperationFuser::len(self)].to_vec();
        let positions: Vec<usize> = (0..operations.len()).collect();
        let parts =
            self.head(&operations, &positions).then(cover(&self.device, &operations, &positions[self.taken()..]));
        CubeOptimization::new(Block { client: self.device.client(), operations, parts })
    }

    /// Burn also calls it after each block that it had cached, and new fusers cost as much as a launch.
    fn reset(&mut self) {
        if !self.operations.is_empty() {
            *self = Self::new(self.device.clone());
        }
    }

    fn status(&self) -> FuserStatus {
        if self.open { FuserStatus::Open } else { FuserStatus::Closed }
    }

    fn properties(&self) -> FuserProperties {
        let score = self.leading().map_or_else(|| self.bids.score(), |_| WINNING_SCORE);
        FuserProperties { score, ready: !self.operations.is_empty() }
    }

    fn len(&self) -> usize {
        if self.open { self.operations.len() } else { self.taken() }
    }

    fn clone_dyn(&self) -> Box<dyn OperationFuser<CubeOptimization>> {
        Box::new(self.clone())
    }
}

/// What Burn caches and runs: one segment, a pattern with what lies among it, or at a sync all that is left.
pub struct Block {
    client: Client,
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
        match self.client.is_capturing() {
            true => graphs::capturing(&self.operations, context, |context| self.parts.run(context, fallback)),
            false => self.parts.run(context, fallback),
        }
    }

    fn to_state(&self) -> Self::State {
        self.operations.clone()
    }

    fn from_state(device: &CubeDevice, operations: Self::State) -> Self {
        let parts = cover(device, &operations, &(0..operations.len()).collect::<Vec<_>>());
        Self { client: device.client(), operations, parts }
    }
}
