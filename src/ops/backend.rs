//! The custom ops on CubeCL, and their way through Burn's fusion queue.

use burn::backend::ops::FloatTensorOps;
use burn::backend::tensor::FloatTensor;
use burn::backend::{Backend, backend_extension};
use burn_cubecl::CubeBackend;
use burn_cubecl::kernel::into_contiguous;
use burn_fusion::custom::OperationFn;
use burn_fusion::stream::StreamId;
use burn_fusion::{Fusion, FusionBackend, FusionHandle};
use burn_ir::{CustomOpIr, HandleContainer, MatmulOpIr, OperationIr, OperationOutput, TensorIr};

use crate::Plan;
use crate::bridge::{Choice, Matmul};
use crate::tune::Tuner;

/// Callers have checked shapes, types, devices and the plan.
#[backend_extension(Cube: cfg(any(feature = "wgpu", feature = "cuda", feature = "rocm")), Autodiff)]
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

impl<B: FusionBackend + TileOps> TileOps for Fusion<B> {
    fn tile_matmul(lhs: FloatTensor<Self>, rhs: FloatTensor<Self>, plan: Option<Plan>) -> FloatTensor<Self> {
        let client = lhs.client.clone();
        let MatmulOpIr { lhs, rhs, out } =
            MatmulOpIr::create(lhs.into_ir(), rhs.into_ir(), || client.create_empty_handle());
        enqueue::<B, 2>(&client, Choice::operation_id(plan), [lhs, rhs], out, move |[lhs, rhs]| {
            B::tile_matmul(lhs, rhs, plan)
        })
    }

    fn tile_matmul_accumulate(
        target: FloatTensor<Self>,
        lhs: FloatTensor<Self>,
        rhs: FloatTensor<Self>,
    ) -> FloatTensor<Self> {
        let client = target.client.clone();
        let out = TensorIr::uninit(client.create_empty_handle(), target.shape.clone(), target.dtype);
        let inputs = [target.into_ir(), lhs.into_ir(), rhs.into_ir()];
        enqueue::<B, 3>(&client, "burn_tile::accumulate".into(), inputs, out, |[target, lhs, rhs]| {
            B::tile_matmul_accumulate(target, lhs, rhs)
        })
    }
}

/// Queues an operation under a name of our choosing, which `#[fusion]` does not allow.
fn enqueue<B: FusionBackend, const INPUTS: usize>(
    client: &burn_fusion::Client<B::FusionRuntime>,
    id: String,
    inputs: [TensorIr; INPUTS],
    out: TensorIr,
    run: impl Fn([FloatTensor<B>; INPUTS]) -> FloatTensor<B> + Send + Sync + 'static,
) -> FloatTensor<Fusion<B>> {
    let description = CustomOpIr { id, inputs: inputs.to_vec(), outputs: vec![out.clone()], scalars: Vec::new() };
    let operation = OperationFn(move |handles: &mut HandleContainer<FusionHandle<B::FusionRuntime>>| {
        let result = run(inputs.each_ref().map(|input| handles.get_float_tensor::<B>(input)));
        handles.register_float_tensor::<B>(&out.id, result);
        Ok(())
    });
    client.register(StreamId::current(), OperationIr::Custom(description), operation).output()
}
