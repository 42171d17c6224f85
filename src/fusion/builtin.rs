//! Burn's own fusers, given only what their engine handles correctly.
//!
//! Tile fusers change where Burn's segments begin and end, so a chain that stock Burn gets right could otherwise
//! meet one of the engine's faults.

use burn_cubecl::CubeDevice;
use burn_cubecl::fusion::CubeOptimization;
use burn_cubecl_fusion::optim::reduce::ReduceSettings;
use burn_cubecl_fusion::optim::{elemwise, matmul, nhwc_relayout, reduce, reduce_broadcasted};
use burn_fusion::{FuserStatus, NumOperations, OperationFuser};
use burn_ir::OperationIr;

use super::context::shape;
use super::segment::{self, Context, Fallback};
use super::trace::{Constants, halved_first, is_alias, may_follow, with_mended_inputs};
use super::unfused;

#[derive(Clone, Copy)]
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

    pub fn on(self, device: &CubeDevice) -> Fuser {
        let device = device.clone();
        let burns: Box<dyn OperationFuser<CubeOptimization>> = match self {
            Self::ElementWise => Box::new(elemwise::ElementWiseFuser::new(device)),
            Self::Matmul => Box::new(matmul::MatmulFuser::new(device)),
            Self::Reduce => Box::new(reduce::ReduceFuser::new(device, ReduceSettings::Always)),
            Self::ReduceChain => Box::new(reduce_broadcasted::ReduceBroadcastedFuser::new(device)),
            Self::Relayout => Box::new(nhwc_relayout::NHWCRelayoutFuser::new(device)),
        };
        Fuser { burns, operations: Vec::new(), open: true }
    }
}

pub struct Fuser {
    burns: Box<dyn OperationFuser<CubeOptimization>>,
    /// Those that it was given, of which it takes some from the front.
    operations: Vec<OperationIr>,
    open: bool,
}

impl Clone for Fuser {
    fn clone(&self) -> Self {
        Self { burns: self.burns.clone_dyn(), operations: self.operations.clone(), open: self.open }
    }
}

impl Fuser {
    pub fn fuse(&mut self, operation: &OperationIr) {
        self.open = self.open && may_follow(operation, &self.operations);
        if self.open {
            self.burns.fuse(operation);
            self.operations.push(operation.clone());
        }
    }

    pub fn is_open(&self) -> bool {
        self.open && matches!(self.burns.status(), FuserStatus::Open)
    }

    /// What fusing would save, or 0 if it has nothing to run.
    pub fn score(&self) -> u64 {
        let is_free = |it: &OperationIr| is_alias(it) || matches!(it, OperationIr::Drop(_));
        let only_copies = self.operations.iter().any(is_alias) && self.operations.iter().take(self.len()).all(is_free);
        Some(self.burns.properties()).filter(|bid| bid.ready && !only_copies).map_or(0, |bid| bid.score)
    }

    pub fn len(&self) -> usize {
        self.burns.len()
    }

    pub fn segment(&mut self) -> Segment {
        let burns = self.burns.finish();
        let operations = self.operations[..burns.num_ops_fused()].to_vec();
        let reordered = halved_first(&operations).and_then(|reordered| {
            let mut again = self.burns.clone_dyn();
            again.reset();
            reordered.iter().for_each(|it| again.fuse(it));
            (again.len() == operations.len() && again.properties().ready).then(|| again.finish())
        });
        Segment { constants: Constants::of(&operations), operations, burns, reordered }
    }
}

pub struct Segment {
    operations: Vec<OperationIr>,
    burns: CubeOptimization,
    /// The same with any GELU [halved first](halved_first).
    reordered: Option<CubeOptimization>,
    constants: Constants,
}

impl segment::Segment for Segment {
    fn len(&self) -> usize {
        self.operations.len()
    }

    fn max_relative_shape_id(&self) -> Option<usize> {
        NumOperations::max_relative_shape_id(&self.burns)
    }

    fn run(&mut self, context: &mut Context, fallback: Fallback<'_>) {
        // Burn's kernel would run over no elements, and leave the results that are not empty unwritten.
        if self.operations.iter().flat_map(OperationIr::outputs).any(|it| shape(context, it).contains(&0)) {
            return self
                .operations
                .iter()
                .enumerate()
                .for_each(|(nth, it)| unfused::run(it, context, &|_| fallback(nth)));
        }
        let burns = self.reordered.as_mut().filter(|_| self.constants.hold(context)).unwrap_or(&mut self.burns);
        with_mended_inputs(&self.operations, context, |context| burns.run(context, fallback));
    }
}
