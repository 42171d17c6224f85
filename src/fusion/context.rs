//! The tensors of a running block.

use burn::backend::{ExecutionError, TensorMetadata};
use burn_cubecl::CubeBackend;
use burn_cubecl::fusion::{CubeFusionHandle, FallbackOperation};
use burn_cubecl::tensor::CubeTensor;
use burn_fusion::stream::ScalarId;
use burn_ir::{BackendIr, OperationIr, ScalarIr, TensorError, TensorHandle, TensorId, TensorIr};
use burn_std::{Shape, Slice};

use crate::tile::Refusal;
use crate::tune::Attempt;

/// The tensors and scalars that a block's operations name.
pub type Context = burn_fusion::stream::Context<CubeFusionHandle>;

/// Gives the operation at a position of the block, to run by itself on Burn's kernel.
pub type Fallback<'a> = &'a dyn Fn(usize) -> Box<dyn FallbackOperation>;

/// A tensor, without taking it from the context.
pub fn peek(context: &Context, relative: &TensorIr) -> Option<CubeTensor> {
    let tensor = &context.tensors[&relative.id];
    let handle = context.handles.get_handle_ref(&tensor.id)?.clone();
    Some(CubeBackend::float_tensor(TensorHandle { handle, shape: tensor.shape.clone() }))
}

/// A tensor's memory and strides, at far less cost than the [tensor](peek).
pub fn handle(context: &Context, relative: TensorId) -> Option<&CubeFusionHandle> {
    context.handles.get_handle_ref(&context.tensors[&relative].id)
}

/// A tensor that is not storage-tiled, without taking it from the context.
pub fn peek_strided(context: &Context, relative: &TensorIr) -> Option<CubeTensor> {
    peek(context, relative).filter(|it| !it.meta.is_tiled())
}

pub fn shape<'a>(context: &'a Context, relative: &TensorIr) -> &'a Shape {
    &context.tensors[&relative.id].shape
}

pub fn scalar(context: &Context, relative: ScalarIr) -> Option<f64> {
    Some(context.scalars.get(&ScalarId { value: relative.elem() })?.elem())
}

pub fn range(context: &Context, relative: &Slice) -> Slice {
    context.ranges[relative.start as usize]
}

/// Whether no other tensor shares this one's memory.
pub fn is_alone(context: &Context, relative: &TensorIr) -> bool {
    handle(context, relative.id).is_some_and(|it| it.handle.can_mut())
}

/// The one way in for a kernel's results. Unless each has the shape and the type that Burn recorded, none is
/// registered, and the operations have to run as they were recorded.
#[must_use]
pub fn register<'a>(
    context: &mut Context,
    results: impl IntoIterator<Item = (&'a TensorIr, CubeTensor)>,
) -> Option<()> {
    let results: Vec<_> = results.into_iter().map(|(name, tensor)| (&context.tensors[&name.id], tensor)).collect();
    let differs =
        |(recorded, it): &&(&TensorIr, CubeTensor)| it.shape() != recorded.shape || it.dtype != recorded.dtype;
    if let Some((recorded, tensor)) = results.iter().find(differs) {
        log::debug!("{tensor:?} is not the {:?} of {:?} that Burn recorded", recorded.dtype, recorded.shape);
        return None;
    }
    results.into_iter().for_each(|(recorded, tensor)| context.handles.register_handle(recorded.id, tensor.into()));
    Some(())
}

/// One operation's results in their order, or why it can have none on any kernel.
pub type Outcome = Result<Vec<CubeTensor>, String>;

/// [Registers](register) the results, or leaves the error for whoever reads them.
#[must_use]
pub fn conclude(context: &mut Context, operation: &OperationIr, outcome: Outcome) -> Option<()> {
    let error = match outcome {
        Ok(results) => return register(context, operation.outputs().zip(results)),
        Err(cause) => TensorError::new(ExecutionError::with_context(cause)),
    };
    operation.outputs().for_each(|it| context.handles.set_error(context.tensors[&it.id].id, error.clone()));
    Some(())
}

/// If an input holds an error in place of values, it gives that error to every result, and tells so.
pub fn passes_on_an_error(operations: &[OperationIr], context: &mut Context) -> bool {
    let mut inputs = operations.iter().filter(|it| !matches!(it, OperationIr::Drop(_))).flat_map(OperationIr::inputs);
    let error = |it: &TensorIr| context.handles.error(&context.tensors[&it.id].id).map(TensorError::propagated);
    let Some(error) = context.handles.has_errors().then(|| inputs.find_map(error)).flatten() else { return false };
    let results = operations.iter().flat_map(OperationIr::outputs);
    results.for_each(|it| context.handles.set_error(context.tensors[&it.id].id, error.clone()));
    true
}

pub fn free(context: &mut Context, relative: &TensorIr) {
    context.handles.remove_handle(context.tensors[&relative.id].id);
}

/// Gives a tensor other memory that holds the same values.
pub fn replace(context: &mut Context, relative: &TensorIr, copy: CubeTensor) {
    context.handles.register_handle(context.tensors[&relative.id].id, copy.into());
}

/// Runs `launch` with a stand-in for each of the `inputs` that has one. Those that outlive it get their own memory
/// back. Meanwhile that memory is held here, so nothing overwrites it.
pub fn with_stand_ins<'a>(
    inputs: impl IntoIterator<Item = &'a TensorIr>,
    stand_in: impl Fn(&CubeTensor) -> Option<CubeTensor>,
    context: &mut Context,
    launch: impl FnOnce(&mut Context),
) {
    let mut originals: Vec<(&TensorIr, CubeTensor)> = Vec::new();
    for input in inputs {
        let is_new = originals.iter().all(|(other, _)| other.id != input.id);
        let original = peek(context, input).filter(|it| is_new && it.qparams.is_none() && !it.meta.is_tiled());
        if let Some((replacement, original)) = original.and_then(|it| Some((stand_in(&it)?, it))) {
            replace(context, input, replacement);
            originals.push((input, original));
        }
    }
    launch(context);
    for (input, original) in originals {
        if context.handles.has_handle(&context.tensors[&input.id].id) {
            replace(context, input, original);
        }
    }
}

/// Runs `launch` as `attempt`. If it fails, the inputs that it took are put back and its spoiled results removed.
pub fn guarded(
    attempt: &mut Attempt<'_>,
    operations: &[OperationIr],
    context: &mut Context,
    launch: impl FnOnce(&mut Context) -> Result<(), Refusal>,
) -> Result<(), Refusal> {
    let (inputs, outputs) =
        (operations.iter().flat_map(OperationIr::inputs), || operations.iter().flat_map(OperationIr::outputs));
    let inputs: Vec<_> = held(context, inputs).map(|(id, it)| (id, it.clone())).collect();
    // These results came of operations that ran before the launch.
    let made: Vec<TensorId> = held(context, outputs()).map(|(id, _)| id).collect();
    attempt.reads(inputs.iter().map(|(_, it)| &it.handle));
    let outcome = launch(context).and_then(|()| attempt.wrote(held(context, outputs()).map(|(_, it)| &it.handle)));
    if outcome.is_err() {
        let spoiled: Vec<TensorId> =
            held(context, outputs()).map(|(id, _)| id).filter(|id| !made.contains(id)).collect();
        spoiled.into_iter().for_each(|id| drop(context.handles.remove_handle(id)));
        inputs.into_iter().for_each(|(id, handle)| context.handles.register_handle(id, handle));
    }
    outcome
}

/// Those of `tensors` that have memory now, by their global ids.
pub fn held<'a, 't>(
    context: &'a Context,
    tensors: impl Iterator<Item = &'t TensorIr>,
) -> impl Iterator<Item = (TensorId, &'a CubeFusionHandle)> {
    let ids = tensors.map(|tensor| context.tensors[&tensor.id].id);
    ids.filter_map(|id| Some((id, context.handles.get_handle_ref(&id)?)))
}
