//! A user's kernel on its way through dispatch, autodiff and the queue.

use burn::backend::tensor::FloatTensor;
use burn::backend::{Backend, DispatchKindConversion, DispatchTensor, TensorMetadata, backend_extension};
use burn::tensor::{BackendPrimitive, Float, Tensor};
use burn_autodiff::checkpoint::base::Checkpointer;
use burn_autodiff::checkpoint::strategy::CheckpointStrategy;
use burn_autodiff::grads::Gradients;
use burn_autodiff::ops::{Backward, Ops, OpsKind};
use burn_autodiff::{Autodiff, NodeId};
use burn_cubecl::CubeBackend;
use burn_cubecl::tensor::CubeTensor;
use burn_fusion::Fusion;
use burn_ir::TensorIr;

use super::backend::enqueue;
use super::operands::Operands;
use crate::tile::Space;
use crate::tune::Declined;

/// With the result, stream-K's two buffers and the scalars, that is the eight bindings that WebGPU grants.
pub const MAX_OPERANDS: usize = 4;

/// A [`Custom`](super::Custom) with its type erased, and the extents of one call.
#[derive(Clone, Copy, Debug)]
pub struct Registered {
    pub name: &'static str,
    pub space: Space,
    pub forward: fn(Space, &[CubeTensor]) -> Result<CubeTensor, Declined>,
    pub gradient: fn(usize, &[Tensor<2>], Tensor<2>) -> Tensor<2>,
}

/// Callers have checked shapes, types and devices.
#[backend_extension(Cube: cfg(any(feature = "wgpu", feature = "cuda", feature = "rocm")), Autodiff)]
pub trait CustomOps: Backend {
    fn tile_custom(custom: Registered, #[extension_type] operands: Operands<Self>) -> FloatTensor<Self>;
}

impl CustomOps for Fusion<CubeBackend> {
    fn tile_custom(Registered { name, space, forward, .. }: Registered, operands: Operands<Self>) -> FloatTensor<Self> {
        let (client, dtype) = (operands.floats[0].client.clone(), operands.floats[0].dtype);
        let out = TensorIr::uninit(client.create_empty_handle(), [space.m, space.n].into(), dtype);
        let inputs = operands.floats.into_iter().map(|it| it.into_ir()).collect();
        enqueue(&client, "burn_tile::custom".into(), inputs, out, move |inputs| {
            forward(space, &inputs).map_err(|declined| format!("{name}: {}", declined.0))
        })
    }
}

impl<B: CustomOps, C: CheckpointStrategy> CustomOps for Autodiff<B, C>
where
    DispatchTensor: DispatchKindConversion<B>,
    Float: BackendPrimitive<B, Primitive = FloatTensor<B>>,
{
    fn tile_custom(custom: Registered, Operands { floats: inputs, .. }: Operands<Self>) -> FloatTensor<Self> {
        let floats = inputs.iter().map(|it| it.primitive().clone()).collect();
        let output = B::tile_custom(custom, Operands { floats, labels: None });
        // Spare places name the last operand again, and the backward pass leaves them out.
        let parents = std::array::from_fn(|nth| inputs[nth.min(inputs.len() - 1)].node());
        match Backward::<B, MAX_OPERANDS>::prepare::<C>(CustomBackward(custom), parents).compute_bound().stateful() {
            OpsKind::UnTracked(prep) => prep.finish(output),
            OpsKind::Tracked(mut prep) => {
                let kept = inputs.iter().map(|input| prep.checkpoint(input)).collect();
                prep.finish(kept, output)
            }
        }
    }
}

#[derive(Debug)]
struct CustomBackward(Registered);

impl<B: CustomOps> Backward<B, MAX_OPERANDS> for CustomBackward
where
    DispatchTensor: DispatchKindConversion<B>,
    Float: BackendPrimitive<B, Primitive = FloatTensor<B>>,
{
    type State = Vec<NodeId>;

    fn backward(self, ops: Ops<Vec<NodeId>, MAX_OPERANDS>, grads: &mut Gradients, checkpointer: &mut Checkpointer) {
        let Registered { name, gradient, .. } = self.0;
        let output = Tensor::<2>::from_primitive::<B>(grads.consume::<B>(&ops.node));
        let operands: Vec<Tensor<2>> = ops
            .state
            .into_iter()
            .map(|id| Tensor::from_primitive::<B>(checkpointer.retrieve_node_output(id)))
            .collect();
        for (nth, (parent, operand)) in ops.parents.into_iter().zip(&operands).enumerate() {
            let Some(parent) = parent else { continue };
            let gradient = gradient(nth, &operands, output.clone())
                .without_autodiff()
                .cast(operand.dtype())
                .try_into_primitive::<B>();
            let gradient = gradient.unwrap_or_else(|error| panic!("{name}: the gradient of operand {nth}: {error:?}"));
            assert_eq!(
                gradient.shape(),
                operand.shape(),
                "{name}: the gradient of operand {nth} is not shaped like it"
            );
            grads.register::<B>(parent.id, gradient);
        }
    }
}
