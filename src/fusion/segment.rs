//! Runs what the fuser found, now that sizes and strides are known.

use std::sync::Arc;

use burn_cubecl::fusion::{CubeFusionHandle, FusedOperation};
use burn_cubecl::tensor::CubeTensor;
use burn_cubecl::{CubeBackend, CubeDevice};
use burn_fusion::OperationFuser;
use burn_fusion::stream::Context;
use burn_ir::{BackendIr, MatmulOpIr, OperationIr, TensorHandle, TensorId, TensorIr};

use super::epilogue::Epilogue;
use super::fuser::TileFuser;
use super::replay::{Fallback, Replay};
use super::watch;
use crate::bridge::{Choice, Matmul};
use crate::tune::{Declined, Tuner};

/// A product and what follows it in the same launch.
pub struct Fused {
    pub position: usize,
    pub tensors: MatmulOpIr,
    pub choice: Choice,
    pub epilogue: Option<Epilogue>,
}

pub struct Segment {
    device: CubeDevice,
    tuner: Arc<Tuner>,
    operations: Vec<OperationIr>,
    /// Positions of the operations that run first, one by one.
    unfused: Vec<usize>,
    fused: Option<Fused>,
    replay: Option<Replay>,
}

impl Segment {
    pub fn new(device: CubeDevice, operations: Vec<OperationIr>, unfused: Vec<usize>, fused: Option<Fused>) -> Self {
        Self { tuner: Tuner::of(&device.client()), device, operations, unfused, fused, replay: None }
    }

    /// Leaves the context as it was if it declines. Burn frees the operands after the segment.
    fn run_on_tiles(&self, fused: &Fused, context: &mut Context<CubeFusionHandle>) -> Result<(), Declined> {
        let operands = peek(context, &fused.tensors.lhs).zip(peek(context, &fused.tensors.rhs));
        let (lhs, rhs) = operands.ok_or(Declined("an operand failed".into()))?;
        let matmul = Matmul::new(&self.tuner, &lhs, &rhs)?;
        let Some(epilogue) = &fused.epilogue else {
            let result = matmul.compute(fused.choice)?;
            context.handles.register_handle(context.tensors[&fused.tensors.out.id].id, result.into());
            return Ok(());
        };
        matmul.run(fused.choice, |launch, confirm| {
            if !confirm {
                return epilogue.run(launch, &self.device, context);
            }
            let inputs = held(context, self.operations.iter().flat_map(OperationIr::inputs));
            let sound = matmul.confirm(inputs.iter().map(|(_, it)| &it.handle)).is_ok();
            epilogue.run(launch, &self.device, context)?;
            let outputs = held(context, self.operations.iter().flat_map(OperationIr::outputs));
            let written = outputs.iter().filter(|_| sound).map(|(_, it)| &it.handle);
            matmul.confirm(written).inspect_err(|_| {
                inputs.into_iter().for_each(|(id, handle)| context.handles.register_handle(id, handle));
            })
        })
    }
}

/// Those of `tensors` that have memory now, by their global ids.
fn held<'a>(
    context: &Context<CubeFusionHandle>,
    tensors: impl Iterator<Item = &'a TensorIr>,
) -> Vec<(TensorId, CubeFusionHandle)> {
    let ids = tensors.map(|tensor| context.tensors[&tensor.id].id);
    ids.filter_map(|id| Some((id, context.handles.get_handle_ref(&id)?.clone()))).collect()
}

fn peek(context: &Context<CubeFusionHandle>, relative: &TensorIr) -> Option<CubeTensor> {
    let tensor = &context.tensors[&relative.id];
    let handle = context.handles.get_handle_ref(&tensor.id)?.clone();
    Some(CubeBackend::float_tensor(TensorHandle { handle, shape: tensor.shape.clone() }))
}

impl FusedOperation for Segment {
    const NAME: &'static str = "BurnTile";

    /// The operations, and whether they are fused. Tracing them again gives the rest.
    type State = (Vec<OperationIr>, bool);

    fn num_ops_fused(&self) -> usize {
        self.operations.len()
    }

    fn max_relative_shape_id(&self) -> Option<usize> {
        self.fused.as_ref()?.epilogue.as_ref()?.trace.max_relative_shape_id()
    }

    fn run(&mut self, context: &mut Context<CubeFusionHandle>, fallback: Fallback<'_>) {
        for &position in &self.unfused {
            fallback(position).run(context);
        }
        let Some(fused) = &self.fused else { return };
        watch::claim();
        if self.run_on_tiles(fused, context).is_err() {
            let rest = (fused.position..self.operations.len()).filter(|position| !self.unfused.contains(position));
            let replay = self
                .replay
                .get_or_insert_with(|| Replay::new(&self.device, &self.operations, &rest.collect::<Vec<_>>()));
            replay.run(context, fallback);
        }
    }

    fn to_state(&self) -> Self::State {
        (self.operations.clone(), self.fused.is_some())
    }

    fn from_state(device: &CubeDevice, (operations, fused): Self::State) -> Self {
        if !fused {
            return Self::new(device.clone(), operations, vec![0], None);
        }
        let mut fuser = TileFuser::new(device.clone());
        operations.iter().for_each(|operation| fuser.fuse(operation));
        fuser.segment()
    }
}
