//! Gives each operation to the fusers that take a stretch from the head of the queue, and chooses whose segment runs.

use burn_cubecl::CubeDevice;
use burn_ir::{ModuleOperationIr, OperationIr};

use super::builtin::{self, Builtin};
use super::chains::{self, Chain};
use super::convolution::{self, Convolution};
use super::product::ProductFuser;
use super::reduction::ReductionFuser;
use super::scatter::{self, Addition};
use super::segment::{Runs, Segment};
use super::single::{self, Single};
use super::unfused::Unfused;
use super::{appending, attention};
use crate::tune::Tuner;

/// Above any score of Burn's own fusers, which count saved reads and writes in hundreds.
pub const WINNING_SCORE: u64 = 1 << 40;

/// Who takes the head of the queue.
#[derive(Clone, Copy)]
enum Winner {
    Chain(Chain),
    Product,
    Reduction,
    Single(single::Compute),
    /// A write into a cache.
    Append,
    /// One of Burn's fusers, by its position.
    Builtin(usize),
    Nobody,
}

#[derive(Clone)]
pub struct Bids {
    device: CubeDevice,
    operations: Vec<OperationIr>,
    product: ProductFuser,
    reduction: ReductionFuser,
    builtins: [builtin::Fuser; 5],
    /// The longest chain that the queue begins with.
    chain: Option<Chain>,
    open: bool,
}

impl Bids {
    pub fn new(device: CubeDevice) -> Self {
        let (product, reduction) = (ProductFuser::new(device.clone()), ReductionFuser::new(device.clone()));
        let builtins = Builtin::ALL.map(|it| it.on(&device));
        Self { device, operations: Vec::new(), product, reduction, builtins, chain: None, open: true }
    }

    pub fn over(device: &CubeDevice, operations: &[OperationIr]) -> Self {
        let mut bids = Self::new(device.clone());
        operations.iter().for_each(|operation| bids.fuse(operation));
        bids
    }

    /// With its score, and how many operations it takes.
    fn winner(&self) -> (Winner, u64, usize) {
        let ours = (self.chain.map(|chain| (Winner::Chain(chain), chain.len())))
            .or_else(|| Some((Winner::Product, self.product.len()?)))
            .or_else(|| Some((Winner::Reduction, self.reduction.len()?)))
            .or_else(|| Some((Winner::Single(served_alone(self.operations.first()?)?), 1)))
            .or_else(|| Some((Winner::Append, appending::len(&self.operations)?)));
        if let Some((winner, len)) = ours {
            return (winner, WINNING_SCORE + len as u64, len);
        }
        let bids = self.builtins.iter().enumerate().map(|(nth, it)| (Winner::Builtin(nth), it.score(), it.len()));
        // The first of equals wins, as in Burn.
        bids.rev().filter(|bid| bid.1 > 0).max_by_key(|bid| bid.1).unwrap_or((Winner::Nobody, 1, 1))
    }

    pub fn head(&mut self) -> (Box<dyn Segment>, Runs) {
        let tuner = Tuner::of(&self.device.client());
        match self.winner().0 {
            Winner::Chain(chain) => (Box::new(chain.segment(&self.device, &self.operations)), Runs::OnTiles),
            Winner::Product => (Box::new(self.product.segment()), Runs::OnTiles),
            Winner::Reduction => (Box::new(self.reduction.segment()), Runs::OnTiles),
            Winner::Single(compute) => {
                (Box::new(Single::new(tuner, self.operations[0].clone(), compute)), Runs::OnTiles)
            }
            Winner::Append => (Box::new(appending::Segment::new(&self.operations)), Runs::OnTiles),
            Winner::Builtin(nth) => (Box::new(self.builtins[nth].segment()), Runs::OnBurn),
            Winner::Nobody => (Box::new(Unfused(self.operations[0].clone())), Runs::OnBurn),
        }
    }

    pub fn fuse(&mut self, operation: &OperationIr) {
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
                    || appending::may_grow(&self.operations)
                    || self.reduction.is_open()
                    || self.builtins.iter().any(builtin::Fuser::is_open)
                    || begun.is_some_and(|start| start < self.winner().2)
            }
        };
    }

    pub fn is_chain(&self) -> bool {
        self.chain.is_some()
    }

    pub fn is_open(&self) -> bool {
        self.open
    }

    pub fn score(&self) -> u64 {
        self.winner().1
    }

    /// How many operations the best bid takes.
    pub fn len(&self) -> usize {
        self.winner().2
    }
}

fn served_alone(operation: &OperationIr) -> Option<single::Compute> {
    match operation {
        OperationIr::Module(ModuleOperationIr::Attention(_)) => Some(attention::compute_operation),
        _ if Convolution::of(operation).is_some() => Some(convolution::compute),
        _ => Addition::of(operation).and(Some(scatter::compute)),
    }
}
