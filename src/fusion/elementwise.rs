//! Burn's element-wise fuser, given only what its engine reads correctly.
//!
//! Tile fusers change where Burn's segments begin and end, so a chain that stock Burn gets right could otherwise
//! meet one of the engine's faults.

use burn_cubecl::CubeDevice;
use burn_cubecl::fusion::{CubeFuser, CubeFusionHandle, CubeOptimization, FusedOperation, OptimizationProvider};
use burn_cubecl_fusion::optim::elemwise::{ElementWiseFuser, ElemwiseOptimization};
use burn_fusion::stream::Context;
use burn_fusion::{FuserProperties, FuserStatus, NumOperations, OperationFuser};
use burn_ir::OperationIr;

use super::replay::Fallback;
use super::trace::{is_second_layout, with_mended_inputs};

pub const BURNS_NAME: &str = ElemwiseOptimization::NAME;

pub struct Provider;

impl OptimizationProvider for Provider {
    type Operation = Segment;

    fn fuser(&self, device: &CubeDevice) -> CubeFuser {
        CubeFuser::new(Fuser::new(device))
    }
}

#[derive(Clone)]
struct Fuser {
    burns: ElementWiseFuser,
    operations: Vec<OperationIr>,
    open: bool,
}

impl Fuser {
    fn new(device: &CubeDevice) -> Self {
        Self { burns: ElementWiseFuser::new(device.clone()), operations: Vec::new(), open: true }
    }

    fn segment(&mut self) -> Segment {
        Segment { operations: self.operations.clone(), burns: self.burns.finish() }
    }
}

impl OperationFuser<CubeOptimization> for Fuser {
    fn fuse(&mut self, operation: &OperationIr) {
        self.open &= !is_second_layout(operation);
        if self.open {
            self.burns.fuse(operation);
            self.operations.extend((self.burns.len() > self.operations.len()).then(|| operation.clone()));
        }
    }

    fn finish(&mut self) -> CubeOptimization {
        CubeOptimization::new(self.segment())
    }

    fn reset(&mut self) {
        self.burns.reset();
        self.operations.clear();
        self.open = true;
    }

    fn status(&self) -> FuserStatus {
        if self.open { self.burns.status() } else { FuserStatus::Closed }
    }

    /// Ties go to the first fuser, which is the place of Burn's own. The extra point stands for that.
    fn properties(&self) -> FuserProperties {
        let FuserProperties { score, ready } = self.burns.properties();
        FuserProperties { score: score + u64::from(score > 0), ready }
    }

    fn len(&self) -> usize {
        self.burns.len()
    }

    fn clone_dyn(&self) -> Box<dyn OperationFuser<CubeOptimization>> {
        Box::new(self.clone())
    }
}

pub struct Segment {
    operations: Vec<OperationIr>,
    burns: CubeOptimization,
}

impl FusedOperation for Segment {
    const NAME: &'static str = "BurnTileElementWise";

    /// Tracing the operations again gives the rest.
    type State = Vec<OperationIr>;

    fn num_ops_fused(&self) -> usize {
        self.burns.num_ops_fused()
    }

    fn max_relative_shape_id(&self) -> Option<usize> {
        NumOperations::max_relative_shape_id(&self.burns)
    }

    fn run(&mut self, context: &mut Context<CubeFusionHandle>, fallback: Fallback<'_>) {
        with_mended_inputs(&self.operations, context, |context| self.burns.run(context, fallback));
    }

    fn to_state(&self) -> Self::State {
        self.operations.clone()
    }

    fn from_state(device: &CubeDevice, operations: Self::State) -> Self {
        let mut fuser = Fuser::new(device);
        operations.iter().for_each(|operation| fuser.fuse(operation));
        fuser.segment()
    }
}
