//! The custom ops on CubeCL, and their way through Burn's fusion queue.

use burn::backend::ops::FloatTensorOps;
use burn::backend::tensor::FloatTensor;
use burn::backend::{Backend, Dispatch, DispatchTensor, ExecutionError, backend_extension};
use burn::tensor::{Int, Tensor};
use burn_cubecl::CubeBackend;
use burn_cubecl::kernel::{into_contiguous, untile};
use burn_cubecl::tensor::CubeTensor;
use burn_fusion::custom::OperationFn;
use burn_fusion::stream::StreamId;
use burn_fusion::{Fusion, FusionBackend};
use burn_ir::{CustomOpIr, HandleContainer, MatmulOpIr, OperationIr, OperationOutput, TensorIr};

use super::call::Call;
use super::operands::Operands;
use crate::Plan;
use crate::bridge::{Choice, Matmul};
use crate::tune::Tuner;

/// Callers have checked shapes, types, devices and the plan.
#[backend_extension(
    Cube: cfg(any(feature = "wgpu", feature = "cuda", feature = "rocm")),
    Remote: cfg(feature = "remote"),
    Autodiff,
)]
pub trait TileOps: Backend {
    fn tile_matmul(lhs: FloatTensor<Self>, rhs: FloatTensor<Self>, plan: Option<Plan>) -> FloatTensor<Self>;

    fn tile_matmul_accumulate(
        target: FloatTensor<Self>,
        lhs: FloatTensor<Self>,
        rhs: FloatTensor<Self>,
    ) -> FloatTensor<Self>;
}

impl TileOps for CubeBackend {
    fn tile_matmul(lhs: FloatTensor<Self>, rhs: FloatTensor<Self>, plan: Option<Plan>) -> FloatTensor<Self> {
        let tuner = Tuner::of(&lhs.client);
        let result =
            Matmul::new(&tuner, &lhs, &rhs).and_then(|it| it.compute(plan.map_or(Choice::Tile, Choice::Pinned)));
        result.unwrap_or_else(|_| Self::float_matmul(lhs, rhs))
    }

    fn tile_matmul_accumulate(
        target: FloatTensor<Self>,
        lhs: FloatTensor<Self>,
        rhs: FloatTensor<Self>,
    ) -> FloatTensor<Self> {
        let tuner = Tuner::of(&lhs.client);
        let target = into_contiguous(target);
        let target = if target.handle.can_mut() { target } else { into_contiguous(target.copy()) };
        match Matmul::new(&tuner, &lhs, &rhs).and_then(|it| it.add_to(&target)) {
            Ok(()) => target,
            Err(_) => Self::float_add(target, Self::float_matmul(lhs, rhs)),
        }
    }
}

impl TileOps for Fusion<CubeBackend> {
    fn tile_matmul(lhs: FloatTensor<Self>, rhs: FloatTensor<Self>, plan: Option<Plan>) -> FloatTensor<Self> {
        let client = lhs.client.clone();
        let MatmulOpIr { lhs, rhs, out } =
            MatmulOpIr::create(lhs.into_ir(), rhs.into_ir(), || client.create_empty_handle());
        enqueue(&client, Choice::operation_id(plan), vec![lhs, rhs], out, move |mut inputs| {
            Ok(CubeBackend::tile_matmul(inputs.remove(0), inputs.remove(0), plan))
        })
    }

    fn tile_matmul_accumulate(
        target: FloatTensor<Self>,
        lhs: FloatTensor<Self>,
        rhs: FloatTensor<Self>,
    ) -> FloatTensor<Self> {
        let client = target.client.clone();
        let out = TensorIr::uninit(client.create_empty_handle(), target.shape.clone(), target.dtype);
        let inputs = vec![target.into_ir(), lhs.into_ir(), rhs.into_ir()];
        enqueue(&client, "burn_tile::accumulate".into(), inputs, out, |mut inputs| {
            Ok(CubeBackend::tile_matmul_accumulate(inputs.remove(0), inputs.remove(0), inputs.remove(0)))
        })
    }
}

/// Queues an operation under a name of our choosing, which `#[fusion]` does not allow. An error from
/// `run` reaches whoever reads the result.
pub fn enqueue(
    client: &burn_fusion::Client<<CubeBackend as FusionBackend>::FusionRuntime>,
    id: String,
    inputs: Vec<TensorIr>,
    out: TensorIr,
    run: impl Fn(Vec<CubeTensor>) -> Result<CubeTensor, String> + Send + Sync + 'static,
) -> FloatTensor<Fusion<CubeBackend>> {
    let description = CustomOpIr { id, inputs: inputs.clone(), outputs: vec![out.clone()], scalars: Vec::new() };
    let operation = OperationFn(move |handles: &mut HandleContainer<_>| {
        let result = run(inputs.iter().map(|input| handles.get_float_tensor::<CubeBackend>(input)).collect());
        handles.register_float_tensor::<CubeBackend>(&out.id, result.map_err(ExecutionError::with_context)?);
        Ok(())
    });
    client.register(StreamId::current(), OperationIr::Custom(description), operation).output()
}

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
