//! The fused ops on their way through dispatch and Burn's fusion queue.

use burn::backend::tensor::FloatTensor;
use burn::backend::{Dispatch, DispatchTensor, ExecutionError, backend_extension};
use burn::tensor::{Int, Tensor};
use burn_cubecl::CubeBackend;
use burn_cubecl::kernel::untile;
use burn_fusion::Fusion;
use burn_fusion::custom::OperationFn;
use burn_fusion::stream::StreamId;
use burn_ir::{CustomOpIr, HandleContainer, OperationIr, TensorIr};

use super::backend::TileOps;
use super::call::Call;
use super::operands::Operands;
use crate::tune::Tuner;

/// Callers have checked shapes, types and devices.
#[backend_extension(
    Cube: cfg(any(feature = "wgpu", feature = "cuda", feature = "rocm")),
    Remote: cfg(feature = "remote"),
    Autodiff,
)]
pub trait FusedOps: TileOps {
    fn tile_call(call: Call, #[extension_type] operands: Operands<Self>) -> Vec<FloatTensor<Self>>;
}

/// The outputs of `call`. Only those of rank `D` may be used.
pub fn call<const D: usize>(call: Call, inputs: Vec<DispatchTensor>, labels: Option<Tensor<1, Int>>) -> Vec<Tensor<D>> {
    let operands = Operands { floats: inputs, labels: labels.map(Tensor::into_dispatch) };
    Dispatch::tile_call(call, operands).into_iter().map(Tensor::from_dispatch).collect()
}

impl FusedOps for Fusion<CubeBackend> {
    fn tile_call(call: Call, Operands { floats: inputs, labels }: Operands<Self>) -> Vec<FloatTensor<Self>> {
        let client = inputs[0].client.clone();
        let outputs = call.outputs(&inputs.iter().map(|it| (it.shape.clone(), it.dtype)).collect::<Vec<_>>());
        let outputs: Vec<TensorIr> = outputs
            .into_iter()
            .map(|(shape, dtype)| TensorIr::uninit(client.create_empty_handle(), shape, dtype))
            .collect();
        let inputs: Vec<TensorIr> = inputs.into_iter().map(|it| it.into_ir()).collect();
        let labels = labels.map(|it| it.into_ir());
        let description = CustomOpIr {
            id: "burn_tile::call".into(),
            inputs: inputs.iter().chain(&labels).cloned().collect(),
            outputs: outputs.clone(),
            scalars: Vec::new(),
        };
        let operation = OperationFn(move |handles: &mut HandleContainer<_>| {
            let inputs = inputs.iter().map(|it| handles.get_float_tensor::<CubeBackend>(it)).enumerate();
            let inputs: Vec<_> =
                inputs.map(|(nth, it)| if call.packed_input() == Some(nth) { it } else { untile(it) }).collect();
            let labels = labels.as_ref().map(|it| handles.get_int_tensor::<CubeBackend>(it));
            let results = call.run(&Tuner::of(&inputs[0].client), &inputs, labels.as_ref());
            let results = results.map_err(|reason| ExecutionError::with_context(format!("{call:?}: {}", reason.0)))?;
            outputs.iter().zip(results).for_each(|(out, it)| handles.register_float_tensor::<CubeBackend>(&out.id, it));
            Ok(())
        });
        client.register(StreamId::current(), OperationIr::Custom(description), operation)
    }
}
