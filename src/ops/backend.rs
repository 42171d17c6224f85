//! The custom products on CubeCL, and their way through Burn's fusion queue.

use burn::backend::ops::FloatTensorOps;
use burn::backend::tensor::FloatTensor;
use burn::backend::{Backend, ExecutionError, backend_extension};
use burn_cubecl::CubeBackend;
use burn_cubecl::kernel::into_contiguous;
use burn_cubecl::tensor::CubeTensor;
use burn_fusion::custom::OperationFn;
use burn_fusion::stream::StreamId;
use burn_fusion::{Fusion, FusionBackend};
use burn_ir::{CustomOpIr, HandleContainer, MatmulOpIr, OperationIr, OperationOutput, TensorIr};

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
