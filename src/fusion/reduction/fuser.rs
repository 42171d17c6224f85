//! Finds the stretch of a queue that one reduction can run.

use burn_cubecl::CubeDevice;
use burn_cubecl::fusion::CubeOptimization;
use burn_fusion::{FuserProperties, FuserStatus, OperationFuser};
use burn_ir::{OperationIr, TensorIr};

use super::Reduction;
use super::prologue::PrologueTracer;
use super::segment::Segment;
use crate::Config;
use crate::fusion::WINNING_SCORE;
use crate::fusion::builtin::{self, Builtin};
use crate::fusion::epilogue::Tracer;

/// A segment is element-wise operations, one reduction, and element-wise operations on its result.
#[derive(Clone)]
pub struct ReductionFuser {
    device: CubeDevice,
    operations: Vec<OperationIr>,
    before: PrologueTracer,
    /// With its position.
    reduction: Option<(usize, Reduction)>,
    after: Option<Tracer>,
    open: bool,
    /// Burn runs a chain of reductions along the last axis, such as a softmax, as one kernel. Where
    /// that chain is longer than this segment, the fuser does not bid.
    chain: Option<builtin::Fuser>,
}

impl ReductionFuser {
    pub fn new(device: CubeDevice) -> Self {
        let chain = Config::active().is_ok_and(Config::admits_burn).then(|| Builtin::ReduceChain.on(&device));
        let before = PrologueTracer::new(&device);
        Self { device, operations: Vec::new(), before, reduction: None, after: None, open: true, chain }
    }

    pub fn segment(&self) -> Segment {
        let (position, reduction) = self.reduction.clone().expect("only a ready fuser is finished");
        let (prologue, epilogue) = (self.before.finish(&reduction.input), self.after.as_ref().and_then(Tracer::finish));
        Segment::new(self.device.clone(), self.operations.clone(), position, reduction, prologue, epilogue)
    }

    fn take(&mut self, operation: &OperationIr) -> bool {
        if let Some((position, _)) = &self.reduction {
            // What the prologue writes is not there to be read until the kernel ends.
            let made = || self.operations[..*position].iter().flat_map(OperationIr::outputs);
            let is_made = |tensor: &TensorIr| made().any(|it| it.id == tensor.id);
            return !operation.inputs().any(is_made) && self.after.as_mut().is_some_and(|it| it.take(operation));
        }
        let Some(reduction) = Reduction::of(operation) else { return self.before.take(operation) };
        let taken = self.before.finish(&reduction.input).map_or(1, |prologue| prologue.bindings());
        let values = reduction.values.clone().filter(|_| reduction.indices.is_none());
        self.after = values.map(|values| Tracer::new(&self.device, values, taken));
        self.open = self.after.is_some();
        self.reduction = Some((self.operations.len(), reduction));
        true
    }

    fn is_outdone(&self) -> bool {
        self.chain.as_ref().is_some_and(|chain| {
            let bid = chain.properties();
            chain.len() > self.operations.len() && bid.ready && bid.score > 0
        })
    }
}

impl OperationFuser<CubeOptimization> for ReductionFuser {
    fn fuse(&mut self, operation: &OperationIr) {
        if self.open {
            match self.take(operation) {
                true => self.operations.push(operation.clone()),
                false => self.open = false,
            }
        }
        if let Some(chain) = self.chain.as_mut().filter(|_| self.open || self.reduction.is_some()) {
            chain.fuse(operation);
        }
    }

    fn finish(&mut self) -> CubeOptimization {
        CubeOptimization::new(self.segment())
    }

    fn reset(&mut self) {
        *self = Self::new(self.device.clone());
    }

    fn status(&self) -> FuserStatus {
        if self.open { FuserStatus::Open } else { FuserStatus::Closed }
    }

    fn properties(&self) -> FuserProperties {
        let ready = self.reduction.is_some() && !self.is_outdone();
        FuserProperties { score: if ready { WINNING_SCORE + self.operations.len() as u64 } else { 0 }, ready }
    }

    fn len(&self) -> usize {
        self.operations.len()
    }

    fn clone_dyn(&self) -> Box<dyn OperationFuser<CubeOptimization>> {
        Box::new(self.clone())
    }
}
