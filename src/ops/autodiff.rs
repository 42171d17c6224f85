//! The backward passes, which are products on tile kernels themselves.

use burn::backend::tensor::FloatTensor;
use burn::backend::{Shape, TensorMetadata};
use burn_autodiff::checkpoint::base::Checkpointer;
use burn_autodiff::checkpoint::strategy::CheckpointStrategy;
use burn_autodiff::grads::Gradients;
use burn_autodiff::ops::{Backward, Ops, OpsKind, OpsPrep, Tracked, broadcast_shape};
use burn_autodiff::{Autodiff, NodeId};

use super::backend::TileOps;
use crate::Plan;

/// The backward of `lhs @ rhs`, whose parents are the operands and, third, any tensor that the
/// product was added to.
#[derive(Debug)]
struct ProductBackward;

/// Each operand is kept only if the other needs a gradient.
#[derive(Clone, Debug)]
struct Operands {
    kept: [Option<NodeId>; 2],
    shapes: [Shape; 2],
}

impl<B: TileOps, const PARENTS: usize> Backward<B, PARENTS> for ProductBackward {
    type State = Operands;

    fn backward(self, ops: Ops<Operands, PARENTS>, grads: &mut Gradients, checkpointer: &mut Checkpointer) {
        let grad = grads.consume::<B>(&ops.node);
        let [lhs, rhs] =
            ops.state.kept.map(|id| id.map(|id| B::float_transpose(checkpointer.retrieve_node_output(id))));
        let [lhs_shape, rhs_shape] = &ops.state.shapes;
        let gradients = [
            rhs.map(|rhs| broadcast_shape::<B>(B::tile_matmul(grad.clone(), rhs, None), lhs_shape)),
            lhs.map(|lhs| broadcast_shape::<B>(B::tile_matmul(lhs, grad.clone(), None), rhs_shape)),
            Some(grad),
        ];
        for (parent, gradient) in ops.parents.into_iter().zip(gradients) {
            if let (Some(parent), Some(gradient)) = (parent, gradient) {
                grads.register::<B>(parent.id, gradient);
            }
        }
    }
}

fn keep<B: TileOps, C: CheckpointStrategy, const PARENTS: usize>(
    prep: &mut OpsPrep<ProductBackward, B, Operands, C, PARENTS, Tracked>,
    lhs: &FloatTensor<Autodiff<B, C>>,
    rhs: &FloatTensor<Autodiff<B, C>>,
) -> Operands {
    Operands {
        kept: [rhs.is_tracked().then(|| prep.checkpoint(lhs)), lhs.is_tracked().then(|| prep.checkpoint(rhs))],
        shapes: [lhs.shape(), rhs.shape()],
    }
}

impl<B: TileOps, C: CheckpointStrategy> TileOps for Autodiff<B, C> {
    fn tile_matmul(lhs: FloatTensor<Self>, rhs: FloatTensor<Self>, plan: Option<Plan>) -> FloatTensor<Self> {
        let prep = Backward::<B, 2>::prepare::<C>(ProductBackward, [lhs.node(), rhs.node()]);
        let forward = |lhs: FloatTensor<Self>, rhs: FloatTensor<Self>| {
            B::tile_matmul(lhs.into_primitive(), rhs.into_primitive(), plan)
        };
        match prep.compute_bound().stateful() {
            OpsKind::Tracked(mut prep) => {
                let operands = keep(&mut prep, &lhs, &rhs);
                prep.finish(operands, forward(lhs, rhs))
            }
            OpsKind::UnTracked(prep) => prep.finish(forward(lhs, rhs)),
        }
    }

    fn tile_matmul_accumulate(
        target: FloatTensor<Self>,
        lhs: FloatTensor<Self>,
        rhs: FloatTensor<Self>,
    ) -> FloatTensor<Self> {
        let prep = Backward::<B, 3>::prepare::<C>(ProductBackward, [lhs.node(), rhs.node(), target.node()]);
        let forward = |lhs: FloatTensor<Self>, rhs: FloatTensor<Self>| {
            B::tile_matmul_accumulate(target.into_primitive(), lhs.into_primitive(), rhs.into_primitive())
        };
        match prep.compute_bound().stateful() {
            OpsKind::Tracked(mut prep) => {
                let operands = keep(&mut prep, &lhs, &rhs);
                prep.finish(operands, forward(lhs, rhs))
            }
            OpsKind::UnTracked(prep) => prep.finish(forward(lhs, rhs)),
        }
    }
}
