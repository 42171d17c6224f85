//! Burn's own fusers, given only what their engine handles correctly.
//!
//! Tile fusers change where Burn's segments begin and end, so a chain that stock Burn gets right could otherwise
//! meet one of the engine's faults.

use burn_cubecl::CubeDevice;
use burn_cubecl::fusion::{CubeFuser, CubeFusionHandle, CubeOptimization, FusedOperation, OptimizationProvider};
use burn_cubecl_fusion::optim::reduce::ReduceSettings;
use burn_cubecl_fusion::optim::{elemwise, matmul, nhwc_relayout, reduce, reduce_broadcasted};
use burn_fusion::stream::Context;
use burn_fusion::{FuserProperties, FuserStatus, NumOperations, OperationFuser};
use burn_ir::OperationIr;
use serde::{Deserialize, Serialize};

use super::replay::Fallback;
use super::trace::{may_follow, with_mended_inputs};

#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum Builtin {
    ElementWise,
    Matmul,
    Reduce,
    ReduceChain,
    Relayout,
}

impl Builtin {
    /// In Burn's order, which decides a tie.
    pub const ALL: [Self; 5] = [Self::ElementWise, Self::Matmul, Self::Reduce, Self::ReduceChain, Self::Relayout];

    pub fn burns_name(self) -> &'static str {
        match self {
            Self::ElementWise => elemwise::NAME,
            Self::Matmul => matmul::NAME,
            Self::Reduce => reduce::NAME,
            Self::ReduceChain => reduce_broadcasted::NAME,
            Self::Relayout => nhwc_relayout::NAME,
        }
    }

    pub fn on(self, device: &CubeDevice) -> Fuser {
        let device = device.clone();
        let burns: Box<dyn OperationFuser<CubeOptimization>> = match self {
            Self::ElementWise => Box::new(elemwise::ElementWiseFuser::new(device)),
            Self::Matmul => Box::new(matmul::MatmulFuser::new(device)),
            Self::Reduce => Box::new(reduce::ReduceFuser::new(device, ReduceSettings::Always)),
            Self::ReduceChain => Box::new(reduce_broadcasted::ReduceBroadcastedFuser::new(device)),
            Self::Relayout => Box::new(nhwc_relayout::NHWCRelayoutFuser::new(device)),
        };
        Fuser { kind: self, burns, operations: Vec::new(), open: true }
    }
}

impl OptimizationProvider for Builtin {
    type Operation = Segment;

    /// A saved segment is restored by the provider with its name, and any of these restores all.
    fn name(&self) -> &str {
        if matches!(self, Self::ElementWise) { Segment::NAME } else { self.burns_name() }
    }

    fn fuser(&self, device: &CubeDevice) -> CubeFuser {
        CubeFuser::new(self.on(device))
    }
}

pub struct Fuser {
    kind: Builtin,
    burns: Box<dyn OperationFuser<CubeOptimization>>,
    /// Those that it was given, of which it takes some from the front.
    operations: Vec<OperationIr>,
    open: bool,
}

impl Clone for Fuser {
    fn clone(&self) -> Self {
        Self { burns: self.burns.clone_dyn(), operations: self.operations.clone(), ..*self }
    }
}

impl Fuser {
    fn segment(&mut self) -> Segment {
        let operations = self.operations.iter().take(self.burns.len()).cloned().collect();
        Segment { kind: self.kind, operations, burns: self.burns.finish() }
    }
}

impl OperationFuser<CubeOptimization> for Fuser {
    fn fuse(&mut self, operation: &OperationIr) {
        self.open = self.open && may_follow(operation, &self.operations);
        if self.open {
            self.burns.fuse(operation);
            self.operations.push(operation.clone());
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

    fn properties(&self) -> FuserProperties {
        self.burns.properties()
    }

    fn len(&self) -> usize {
        self.burns.len()
    }

    fn clone_dyn(&self) -> Box<dyn OperationFuser<CubeOptimization>> {
        Box::new(self.clone())
    }
}

pub struct Segment {
    kind: Builtin,
    operations: Vec<OperationIr>,
    burns: CubeOptimization,
}

impl FusedOperation for Segment {
    const NAME: &'static str = "BurnTileBuiltin";

    /// Tracing the operations again gives the rest.
    type State = (Builtin, Vec<OperationIr>);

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
        (self.kind, self.operations.clone())
    }

    fn from_state(device: &CubeDevice, (kind, operations): Self::State) -> Self {
        let mut fuser = kind.on(device);
        operations.iter().for_each(|operation| fuser.fuse(operation));
        fuser.segment()
    }
}
