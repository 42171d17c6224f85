//! Finds the stretch of a queue that one reduction can run.

use burn_cubecl::CubeDevice;
use burn_ir::{OperationIr, TensorIr};

use super::Reduction;
use super::prologue::PrologueTracer;
use super::segment::Segment;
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
}

impl ReductionFuser {
    pub fn new(device: CubeDevice) -> Self {
        let before = PrologueTracer::new(&device);
        Self { device, operations: Vec::new(), before, reduction: None, after: None, open: true }
    }

    pub fn fuse(&mut self, operation: &OperationIr) {
        if self.open {
            match self.take(operation) {
                true => self.operations.push(operation.clone()),
                false => self.open = false,
            }
        }
    }

    pub fn is_open(&self) -> bool {
        self.open
    }

    /// How many operations it takes, if it has found a reduction.
    pub fn len(&self) -> Option<usize> {
        self.reduction.as_ref().map(|_| self.operations.len())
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
}
