//! The tensors of a running segment.

use burn_cubecl::CubeBackend;
use burn_cubecl::fusion::CubeFusionHandle;
use burn_cubecl::tensor::CubeTensor;
use burn_fusion::stream::Context;
use burn_ir::{BackendIr, OperationIr, TensorHandle, TensorId, TensorIr};
use cubecl::client::Client;

use crate::bridge::confirm;
use crate::tile::Refusal;

/// A tensor, without taking it from the context.
pub fn peek(context: &Context<CubeFusionHandle>, relative: &TensorIr) -> Option<CubeTensor> {
    let tensor = &context.tensors[&relative.id];
    let handle = context.handles.get_handle_ref(&tensor.id)?.clone();
    Some(CubeBackend::float_tensor(TensorHandle { handle, shape: tensor.shape.clone() }))
}

/// Runs `launch`, and puts back the inputs that it took if it fails. With `confirming`, that
/// includes kernels that turn out not to compile; see [`Attempt::confirm`](crate::tune::Attempt::confirm).
pub fn guarded(
    client: &Client,
    operations: &[OperationIr],
    context: &mut Context<CubeFusionHandle>,
    confirming: &mut bool,
    launch: impl FnOnce(&mut Context<CubeFusionHandle>) -> Result<(), Refusal>,
) -> Result<(), Refusal> {
    let inputs = held(context, operations.iter().flat_map(OperationIr::inputs));
    *confirming = *confirming && confirm(client, inputs.iter().map(|(_, it)| &it.handle)).is_ok();
    let outcome = launch(context).and_then(|()| match *confirming {
        true => confirm(
            client,
            held(context, operations.iter().flat_map(OperationIr::outputs)).iter().map(|it| &it.1.handle),
        ),
        false => Ok(()),
    });
    outcome.inspect_err(|_| inputs.into_iter().for_each(|(id, handle)| context.handles.register_handle(id, handle)))
}

/// Those of `tensors` that have memory now, by their global ids.
fn held<'a>(
    context: &Context<CubeFusionHandle>,
    tensors: impl Iterator<Item = &'a TensorIr>,
) -> Vec<(TensorId, CubeFusionHandle)> {
    let ids = tensors.map(|tensor| context.tensors[&tensor.id].id);
    ids.filter_map(|id| Some((id, context.handles.get_handle_ref(&id)?.clone()))).collect()
}
