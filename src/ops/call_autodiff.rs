//! The backward passes of the fused ops, each of which is further calls.

use burn::backend::ops::FloatTensorOps;
use burn::backend::tensor::{FloatTensor, IntTensor};
use burn::backend::{Slice, TensorMetadata};
use burn_autodiff::checkpoint::base::Checkpointer;
use burn_autodiff::checkpoint::strategy::CheckpointStrategy;
use burn_autodiff::grads::Gradients;
use burn_autodiff::ops::{Backward, Ops, OpsKind, binary};
use burn_autodiff::{Autodiff, NodeId};

use super::call::Call;
use super::call_backend::FusedOps;
use super::operands::Operands;
use crate::kernels::activation::Activation;
use crate::kernels::convolution::Part;

impl<B: FusedOps, C: CheckpointStrategy> FusedOps for Autodiff<B, C> {
    /// Returns the outputs that have gradients: the first, and a norm's sum.
    fn tile_call(call: Call, Operands { floats: mut inputs, labels }: Operands<Self>) -> Vec<FloatTensor<Self>> {
        let is_tracked = inputs.iter().any(|input| input.is_tracked());
        let call = match call {
            // ReLU's result tells where it let its input through.
            Call::Linear { activation, packed, .. } => Call::Linear {
                activation,
                packed,
                keep: is_tracked && !matches!(activation, Activation::Identity | Activation::Relu),
            },
            other => other,
        };
        let mut extras = run::<B>(call, inputs.iter().map(|it| it.primitive().clone()).collect(), labels.clone());
        let output = extras.remove(0);
        let mut sum = None;
        match call {
            Call::Softmax { .. } | Call::Linear { activation: Activation::Relu, .. } => extras.push(output.clone()),
            Call::Norm { residual: true, .. } => {
                let prep = Backward::<B, 2>::prepare::<C>(SumBackward, [inputs[0].node(), inputs[1].node()]);
                let summed = prep.compute_bound().stateless(extras.remove(1));
                inputs.splice(..2, [summed.clone()]);
                sum = Some(summed);
            }
            _ => {}
        }
        let state = Kept { call, inputs: Vec::new(), extras, labels };
        if let Call::ShardedHead { smoothing } = call {
            return vec![record_shards::<B, C>(smoothing, &inputs, state, output)];
        }
        let output = match inputs.len() {
            1 => record::<B, C, 1>(&inputs, state, output),
            2 => record::<B, C, 2>(&inputs, state, output),
            _ => record::<B, C, 3>(&inputs, state, output),
        };
        [output].into_iter().chain(sum).collect()
    }
}

fn run<B: FusedOps>(call: Call, floats: Vec<FloatTensor<B>>, labels: Option<IntTensor<B>>) -> Vec<FloatTensor<B>> {
    B::tile_call(call, Operands { floats, labels })
}

/// What a backward pass needs: some inputs, through the checkpointer, and the forward pass's further outputs.
#[derive(Clone, Debug)]
struct Kept<B: FusedOps> {
    call: Call,
    inputs: Vec<Option<NodeId>>,
    extras: Vec<FloatTensor<B>>,
    labels: Option<IntTensor<B>>,
}

fn record<B: FusedOps, C: CheckpointStrategy, const PARENTS: usize>(
    inputs: &[FloatTensor<Autodiff<B, C>>],
    state: Kept<B>,
    output: FloatTensor<B>,
) -> FloatTensor<Autodiff<B, C>> {
    let prep = Backward::<B, PARENTS>::prepare::<C>(CallBackward, std::array::from_fn(|nth| inputs[nth].node()));
    match prep.compute_bound().stateful() {
        OpsKind::UnTracked(prep) => prep.finish(output),
        OpsKind::Tracked(mut prep) => {
            let is_needed = |nth: usize| match state.call {
                Call::Softmax { .. } => false,
                Call::Linear { .. } => nth < 2 && inputs[1 - nth].is_tracked(),
                Call::Norm { .. } | Call::Convolve(..) => nth < 2,
                _ => true,
            };
            let inputs = (0..PARENTS).map(|nth| is_needed(nth).then(|| prep.checkpoint(&inputs[nth]))).collect();
            prep.finish(Kept { inputs, ..state }, output)
        }
    }
}

/// A node has a fixed number of parents, and a shard's gradients need only the statistics. So each shard is a
/// node that keeps its own backward call, and the loss is their sum, of which the first has the whole value.
fn record_shards<B: FusedOps, C: CheckpointStrategy>(
    smoothing: f32,
    inputs: &[FloatTensor<Autodiff<B, C>>],
    state: Kept<B>,
    loss: FloatTensor<B>,
) -> FloatTensor<Autodiff<B, C>> {
    let (hidden, shards) = (&inputs[0], &inputs[1..]);
    let (mut first, classes) = (0, shards.iter().map(|shard| shard.shape()[1]).sum());
    let nodes = shards.iter().map(|shard| {
        let call = Call::HeadBackward { smoothing, first, classes, wanted: [false; 3] };
        let value = match first {
            0 => loss.clone(),
            _ => B::float_zeros(loss.shape(), &loss.device(), loss.dtype().into()),
        };
        first += shard.shape()[1];
        record::<B, C, 2>(&[hidden.clone(), shard.clone()], Kept { call, ..state.clone() }, value)
    });
    nodes.reduce(Autodiff::<B, C>::float_add).expect("callers check that there is a shard")
}

#[derive(Debug)]
struct CallBackward;

impl<B: FusedOps, const PARENTS: usize> Backward<B, PARENTS> for CallBackward {
    type State = Kept<B>;

    fn backward(self, ops: Ops<Kept<B>, PARENTS>, grads: &mut Gradients, checkpointer: &mut Checkpointer) {
        let Kept { call, inputs, extras, labels } = ops.state;
        let inputs: Vec<Option<FloatTensor<B>>> =
            inputs.into_iter().map(|id| id.map(|id| checkpointer.retrieve_node_output(id))).collect();
        let wanted = std::array::from_fn(|nth| ops.parents.get(nth).is_some_and(Option::is_some));
        let gradient = grads.consume::<B>(&ops.node);
        let gradients = Backwards::<B> { inputs, extras, gradient, wanted }.of(call, labels);
        for (parent, gradient) in ops.parents.into_iter().zip(gradients) {
            if let Some(parent) = parent {
                grads.register::<B>(parent.id, gradient.expect("each tracked input gets a gradient"));
            }
        }
    }
}

struct Backwards<B: FusedOps> {
    inputs: Vec<Option<FloatTensor<B>>>,
    extras: Vec<FloatTensor<B>>,
    gradient: FloatTensor<B>,
    wanted: [bool; 3],
}

impl<B: FusedOps> Backwards<B> {
    fn of(self, call: Call, labels: Option<IntTensor<B>>) -> [Option<FloatTensor<B>>; 3] {
        let inputs = || self.inputs.iter().flatten().cloned();
        let known = || self.extras.iter().chain([&self.gradient]).cloned();
        match call {
            Call::Softmax { dim, log } => {
                [run::<B>(Call::SoftmaxBackward { dim, log }, known().collect(), None).pop(), None, None]
            }
            Call::Norm { norm, .. } => self.of_norm(norm.centred),
            Call::Linear { activation, packed, .. } => self.of_linear(activation, packed),
            Call::Convolve(_, geometry) => {
                let part = |part| (Call::Convolve(part, geometry), inputs().chain(known()).collect());
                let calls =
                    [part(Part::InputGradient), part(Part::WeightGradient), (Call::BiasGradient, known().collect())];
                let mut wanted = self.wanted.into_iter();
                calls
                    .map(|(call, inputs)| (wanted.next() == Some(true)).then(|| run::<B>(call, inputs, None).remove(0)))
            }
            Call::CrossEntropy { smoothing } => {
                let call = Call::CrossEntropyBackward { smoothing };
                [run::<B>(call, inputs().chain(known()).collect(), labels).pop(), None, None]
            }
            Call::Head { smoothing } => {
                let classes = self.inputs[1].as_ref().expect("a head keeps its weight").shape()[1];
                self.of(Call::HeadBackward { smoothing, first: 0, classes, wanted: [false; 3] }, labels)
            }
            Call::HeadBackward { smoothing, first, classes, .. } => {
                let call = Call::HeadBackward { smoothing, first, classes, wanted: self.wanted };
                let mut gradients = run::<B>(call, known().chain(inputs()).collect(), labels).into_iter();
                self.wanted.map(|wanted| wanted.then(|| gradients.next()).flatten())
            }
            backward => unreachable!("{backward:?} is never recorded"),
        }
    }

    fn of_norm(self, centred: bool) -> [Option<FloatTensor<B>>; 3] {
        let [input, gamma] = [0, 1].map(|nth| self.inputs[nth].clone().expect("a norm keeps both"));
        let (saved, features) = (vec![input, self.gradient, self.extras[0].clone()], gamma.shape());
        let stacked =
            (self.wanted[1] || self.wanted[2]).then(|| run::<B>(Call::NormParameters, saved.clone(), None).remove(0));
        let row = |nth: usize| {
            let stacked = stacked.clone().filter(|_| self.wanted[1 + nth])?;
            Some(B::float_reshape(
                B::float_slice(stacked, &[Slice::from(nth..nth + 1), Slice::full()]),
                features.clone(),
            ))
        };
        let for_input = || run::<B>(Call::NormBackward { centred }, [saved, vec![gamma]].concat(), None).remove(0);
        [self.wanted[0].then(for_input), row(0), row(1)]
    }

    fn of_linear(mut self, activation: Activation, packed: Option<[usize; 2]>) -> [Option<FloatTensor<B>>; 3] {
        let (for_bias, gradient) = match self.extras.pop() {
            Some(before) => {
                let mut results = run::<B>(Call::Deactivate(activation), vec![before, self.gradient], None);
                (Some(results.remove(0)), results.remove(0))
            }
            None => {
                let sum = || run::<B>(Call::BiasGradient, vec![self.gradient.clone()], None).remove(0);
                (self.wanted[2].then(sum), self.gradient)
            }
        };
        let [input, weight] = [0, 1].map(|nth| self.inputs[nth].take());
        let for_weight = input.map(|input| B::tile_matmul(B::float_transpose(input), gradient.clone(), None));
        // Last, so that whatever takes this gradient can join its kernel.
        let for_input = weight.map(|weight| match packed {
            Some([features, _]) => run::<B>(Call::PackedBackward(features), vec![gradient, weight], None).remove(0),
            None => B::tile_matmul(gradient, B::float_transpose(weight), None),
        });
        [for_input, for_weight, for_bias]
    }
}

/// The backward of a norm's input plus its residual, which have one shape.
#[derive(Debug)]
struct SumBackward;

impl<B: FusedOps> Backward<B, 2> for SumBackward {
    type State = ();

    fn backward(self, ops: Ops<(), 2>, grads: &mut Gradients, _: &mut Checkpointer) {
        binary::<B, _, _>(ops.parents, ops.node, grads, |gradient| gradient, |gradient| gradient);
    }
}
