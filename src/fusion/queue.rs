//! The one fuser that Burn sees. It reads the queue into a graph until the first step is settled, and makes a block of it.
//!
//! It bids for every operation, since Burn would run one that nobody wants unfused, along with the next.

use std::sync::{Arc, Once};

use burn_cubecl::CubeDevice;
use burn_cubecl::fusion::{CubeFuser, CubeOptimization, FusedOperation, OptimizationProvider};
use burn_fusion::{FuserProperties, FuserStatus, OperationFuser};
use burn_ir::OperationIr;
use burn_std::config::{BurnConfig, RuntimeConfig};

use super::context::{Context, Fallback};
use super::graph::{Graph, Set};
use super::rules::RULES;
use super::schedule::{Schedule, Setting};
use super::{capture, streams, transcript, watch};
use crate::bridge;
use crate::tune::Tuner;

/// This is above any score of a fuser like Burn's own, which count saved reads and writes in hundreds.
const WINNING_SCORE: u64 = 1 << 40;

pub struct Provider;

impl OptimizationProvider for Provider {
    type Operation = Block;

    fn fuser(&self, device: &CubeDevice) -> CubeFuser {
        // Burn reads its setting next. At `install`, loading it would keep the program from setting its own.
        static ORDERED: Once = Once::new();
        ORDERED.call_once(keep_queue_order);
        let tuner = bridge::open(&device.client());
        watch::serve(tuner.clone());
        streams::serve(device);
        CubeFuser::new(Search { device: device.clone(), tuner, graph: Graph::default(), settled: None })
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
    tuner: Arc<Tuner>,
    graph: Graph,
    /// How many operations run next, once that is known.
    settled: Option<usize>,
}

impl OperationFuser<CubeOptimization> for Search {
    fn fuse(&mut self, operation: &OperationIr) {
        if self.settled.is_none() {
            self.graph.push(operation);
            let setting = Setting { graph: &self.graph, device: &self.device, tuner: &self.tuner };
            self.settled = Schedule::settled(setting, RULES, self.graph.nodes.len() == Set::CAPACITY);
        }
    }

    fn finish(&mut self) -> CubeOptimization {
        CubeOptimization::new(Block::from_state(&self.device, self.graph.operations((0..self.len()).collect())))
    }

    fn reset(&mut self) {
        (self.graph, self.settled) = Default::default();
    }

    fn status(&self) -> FuserStatus {
        if self.settled.is_none() { FuserStatus::Open } else { FuserStatus::Closed }
    }

    fn properties(&self) -> FuserProperties {
        FuserProperties { score: WINNING_SCORE, ready: !self.graph.nodes.is_empty() }
    }

    /// Only a sync ends a search that is still open, and Burn would then run unfused whatever the block left out.
    fn len(&self) -> usize {
        self.settled.unwrap_or(self.graph.nodes.len())
    }

    fn clone_dyn(&self) -> Box<dyn OperationFuser<CubeOptimization>> {
        Box::new(self.clone())
    }
}

/// What Burn caches and runs. Burn reuses it whatever follows it, so its schedule comes of its own operations alone.
pub struct Block {
    device: CubeDevice,
    tuner: Arc<Tuner>,
    operations: Vec<OperationIr>,
    graph: Graph,
    schedule: Schedule,
}

impl FusedOperation for Block {
    const NAME: &'static str = "BurnTile";
    type State = Vec<OperationIr>;

    fn num_ops_fused(&self) -> usize {
        self.operations.len()
    }

    fn run(&mut self, context: &mut Context, fallback: Fallback<'_>) {
        watch::claim();
        transcript::before_block(&self.operations, context);
        let setting = Setting { graph: &self.graph, device: &self.device, tuner: &self.tuner };
        let mut run = |context: &mut Context| self.schedule.run(setting, context, fallback, Set::default());
        if self.tuner.client.is_capturing() { capture::capturing(&self.operations, context, run) } else { run(context) }
    }

    fn to_state(&self) -> Self::State {
        self.operations.clone()
    }

    fn from_state(device: &CubeDevice, operations: Self::State) -> Self {
        let (mut graph, tuner) = (Graph::default(), Tuner::of(&device.client()));
        operations.iter().for_each(|it| graph.push(it));
        let schedule = Schedule::new(Setting { graph: &graph, device, tuner: &tuner }, graph.all(), RULES);
        Self { device: device.clone(), tuner, operations, graph, schedule }
    }
}
