//! The one fuser that Burn sees. It gives each operation to the others, and chooses whose segment runs.
//!
//! It bids for every operation, since Burn would run one that nobody wants unfused, along with the next.

use std::ops::Range;

use burn_cubecl::CubeDevice;
use burn_cubecl::fusion::{CubeFuser, CubeOptimization, FusedOperation, OptimizationProvider};
use burn_fusion::{FuserProperties, FuserStatus, OperationFuser};
use burn_ir::OperationIr;

use super::builtin::{self, Builtin};
use super::chains::{self, Chain};
use super::convolution::{self, Convolution};
use super::product::ProductFuser;
use super::reduction::ReductionFuser;
use super::segment::{Context, Fallback, Segment};
use super::unfused::Unfused;
use super::{streams, watch};
use crate::bridge;
use crate::tune::Tuner;

/// Above any score of Burn's own fusers, which count saved reads and writes in hundreds.
const WINNING_SCORE: u64 = 1 << 40;

pub struct Provider;

impl OptimizationProvider for Provider {
    type Operation = Block;

    fn fuser(&self, device: &CubeDevice) -> CubeFuser {
        watch::serve(bridge::open(&device.client()));
        streams::serve(device);
        CubeFuser::new(Search::new(device.clone()))
    }
}

/// Who takes the head of the queue.
#[derive(Clone, Copy)]
enum Winner {
    Chain(Chain),
    Product,
    Reduction,
    Convolution,
    /// One of Burn's fusers, by its position.
    Builtin(usize),
    Nobody,
}

#[derive(Clone)]
struct Search {
    device: CubeDevice,
    operations: Vec<OperationIr>,
    product: ProductFuser,
    reduction: ReductionFuser,
    builtins: [builtin::Fuser; 5],
    /// The longest chain that the queue begins with.
    chain: Option<Chain>,
    open: bool,
}

impl Search {
    fn new(device: CubeDevice) -> Self {
        let (product, reduction) = (ProductFuser::new(device.clone()), ReductionFuser::new(device.clone()));
        let builtins = Builtin::ALL.map(|it| it.on(&device));
        Self { device, operations: Vec::new(), product, reduction, builtins, chain: None, open: true }
    }

    fn over(device: &CubeDevice, operations: &[OperationIr]) -> Self {
        let mut search = Self::new(device.clone());
        operations.iter().for_each(|operation| search.fuse(operation));
        search
    }

    /// With its score, and how many operations it takes.
    fn winner(&self) -> (Winner, u64, usize) {
        let ours = (self.chain.map(|chain| (Winner::Chain(chain), chain.len())))
            .or_else(|| Some((Winner::Product, self.product.len()?)))
            .or_else(|| Some((Winner::Reduction, self.reduction.len()?)))
            .or_else(|| Convolution::of(self.operations.first()?).map(|_| (Winner::Convolution, 1)));
        if let Some((winner, len)) = ours {
            return (winner, WINNING_SCORE + len as u64, len);
        }
        let bids = self.builtins.iter().enumerate().map(|(nth, it)| (Winner::Builtin(nth), it.score(), it.len()));
        // The first of equals wins, as in Burn.
        bids.rev().filter(|bid| bid.1 > 0).max_by_key(|bid| bid.1).unwrap_or((Winner::Nobody, 1, 1))
    }

    fn head(&mut self) -> (Box<dyn Segment>, Runs) {
        let tuner = Tuner::of(&self.device.client());
        match self.winner().0 {
            Winner::Chain(chain) => (Box::new(chain.segment(&self.device, &self.operations)), Runs::OnTiles),
            Winner::Product => (Box::new(self.product.segment()), Runs::OnTiles),
            Winner::Reduction => (Box::new(self.reduction.segment()), Runs::OnTiles),
            Winner::Convolution => {
                (Box::new(convolution::Segment::new(tuner, self.operations[0].clone())), Runs::OnTiles)
            }
            Winner::Builtin(nth) => (Box::new(self.builtins[nth].segment()), Runs::OnBurn),
            Winner::Nobody => (Box::new(Unfused(self.operations[0].clone())), Runs::OnBurn),
        }
    }

    /// Segments from the head on, until they cover `count` operations.
    fn block(&mut self, count: usize) -> Block {
        let (mut parts, mut end) = (Vec::new(), 0);
        while end < count {
            let (segment, runs) = match end {
                0 => self.head(),
                _ => Self::over(&self.device, &self.operations[end..]).head(),
            };
            let positions = end..end + segment.len();
            end = positions.end;
            parts.push(Part { positions, segment, runs });
        }
        Block { operations: self.operations[..end].to_vec(), parts }
    }
}

impl OperationFuser<CubeOptimization> for Search {
    fn fuse(&mut self, operation: &OperationIr) {
        if !self.open {
            return;
        }
        self.operations.push(operation.clone());
        self.product.fuse(operation);
        self.reduction.fuse(operation);
        self.builtins.iter_mut().for_each(|it| it.fuse(operation));

        let (whole, begun) = chains::at_the_end(&self.operations);
        self.open = match (whole, self.chain) {
            (Some((0, chain)), _) => {
                self.chain = Some(chain);
                begun == Some(0)
            }
            (_, Some(_)) => begun == Some(0),
            // Nobody may take part of a chain, so the queue is searched as if it ended there.
            (Some((start, _)), None) => {
                *self = Self::over(&self.device, &self.operations[..start]);
                false
            }
            (None, None) => {
                self.product.is_open()
                    || self.reduction.is_open()
                    || self.builtins.iter().any(builtin::Fuser::is_open)
                    || begun.is_some_and(|start| start < self.winner().2)
            }
        };
    }

    /// Only a sync ends a search that is still open, and Burn would then run unfused whatever is left.
    fn finish(&mut self) -> CubeOptimization {
        CubeOptimization::new(self.block(if self.open { self.operations.len() } else { 1 }))
    }

    fn reset(&mut self) {
        *self = Self::new(self.device.clone());
    }

    fn status(&self) -> FuserStatus {
        if self.open { FuserStatus::Open } else { FuserStatus::Closed }
    }

    fn properties(&self) -> FuserProperties {
        FuserProperties { score: self.winner().1, ready: !self.operations.is_empty() }
    }

    fn len(&self) -> usize {
        if self.open { self.operations.len() } else { self.winner().2 }
    }

    fn clone_dyn(&self) -> Box<dyn OperationFuser<CubeOptimization>> {
        Box::new(self.clone())
    }
}

#[derive(PartialEq)]
enum Runs {
    /// Or else says in the report why not.
    OnTiles,
    OnBurn,
}

struct Part {
    positions: Range<usize>,
    segment: Box<dyn Segment>,
    runs: Runs,
}

/// What Burn caches and runs: one segment, or at a sync all that are left.
pub struct Block {
    operations: Vec<OperationIr>,
    parts: Vec<Part>,
}

impl FusedOperation for Block {
    const NAME: &'static str = "BurnTile";

    /// Searching the operations again gives the rest.
    type State = Vec<OperationIr>;

    fn num_ops_fused(&self) -> usize {
        self.operations.len()
    }

    fn max_relative_shape_id(&self) -> Option<usize> {
        self.parts.iter().filter_map(|it| it.segment.max_relative_shape_id()).max()
    }

    fn run(&mut self, context: &mut Context, fallback: Fallback<'_>) {
        watch::claim();
        for Part { positions, segment, runs } in &mut self.parts {
            let operations = &self.operations[positions.clone()];
            streams::in_order(operations, context, |context| {
                segment.run(context, &|position| fallback(positions.start + position));
            });
            if *runs == Runs::OnBurn {
                watch::report_on_burn(operations, context);
            }
        }
    }

    fn to_state(&self) -> Self::State {
        self.operations.clone()
    }

    fn from_state(device: &CubeDevice, operations: Self::State) -> Self {
        let mut search = Search::over(device, &operations);
        search.operations = operations;
        search.block(search.operations.len())
    }
}
