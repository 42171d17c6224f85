//! Records any job for the backward pass.
//!
//! A node of Burn's graph has one result and a constant number of parents, and data-parallel training waits for one
//! gradient from each child of a parameter. So an op is several nodes, which pass gradients through a mailbox:
//!
//! ```text
//! input 0 ── link ── link ── hub ─┬─ result 0
//! input 1 ────────────┘           └─ result 1
//! ```
//!
//! Backward, each result posts its gradient, the hub runs the op's backward pass, and each link delivers one gradient.

use std::sync::{Arc, Mutex, MutexGuard};

use burn::backend::tensor::FloatTensor;
use burn::backend::{AutodiffBackend, DispatchKindConversion, DispatchTensor, TensorMetadata};
use burn_autodiff::checkpoint::base::Checkpointer;
use burn_autodiff::checkpoint::strategy::CheckpointStrategy;
use burn_autodiff::grads::Gradients;
use burn_autodiff::ops::{Backward, NodeGuard, Ops, OpsKind};
use burn_autodiff::{Autodiff, NodeId};

use super::check::Spec;
use super::extension::{self, Extension, Input, Inputs};
use super::job::{Job, Pass};
use super::op::{Saved, Slot};
use crate::lock::locked;

impl<B: Extension, C: CheckpointStrategy> Extension for Autodiff<B, C>
where
    DispatchTensor: DispatchKindConversion<B>,
{
    fn run_job(job: Job, Inputs(inputs): Inputs<Self>) -> Vec<FloatTensor<Self>> {
        let wanted: Vec<bool> = inputs.iter().map(|it| matches!(it, Input::Float(it) if it.is_tracked())).collect();
        let forward = |inputs: Vec<Input<Self>>, training| {
            let inner = inputs.into_iter().map(untracked);
            B::run_job(Job { pass: Pass::Forward { training }, ..job.clone() }, Inputs(inner.collect()))
        };
        if !wanted.contains(&true) {
            return forward(inputs, false).into_iter().map(Self::from_inner).collect();
        }

        let mailbox = Mailbox::<B>::new(job.outline.results.len());
        let links = link_inputs::<B, C>(&inputs, &mailbox);
        let OpsKind::Tracked(mut hub) = Hub(mailbox.clone()).prepare::<C>([links]).compute_bound().stateful() else {
            unreachable!("an input is tracked")
        };
        let saves = |slot| job.op.saves(slot, &wanted);
        let keep = |(nth, input): (usize, &Input<Self>)| match input {
            _ if !saves(Slot::Input(nth)) => None,
            Input::Float(tensor) => Some(Kept::Checkpoint(hub.checkpoint(tensor))),
            other => Some(Kept::Held(untracked(other.clone()))),
        };
        let kept = inputs.iter().enumerate().map(keep).collect();
        let specs = inputs.iter().map(|it| match it {
            Input::Float(tensor) => Spec::of(tensor),
            Input::Int(tensor) => Spec::of(tensor),
            Input::Bool(tensor) => Spec::of(tensor),
            Input::Quantized(tensor) => Spec::of(tensor),
        });
        let specs = specs.collect();

        let mut results = forward(inputs, true);
        let intermediates = results.split_off(job.outline.results.len());
        let hold = |tensors: &[FloatTensor<B>], slot: fn(usize) -> Slot| {
            tensors
                .iter()
                .enumerate()
                .map(|(nth, it)| saves(slot(nth)).then(|| Kept::Held(Input::Float(it.clone()))))
                .collect()
        };
        let (held, intermediates) = (hold(&results, Slot::Result), hold(&intermediates, Slot::Intermediate));
        let saved = Saved { specs, wanted, inputs: kept, results: held, intermediates, upstream: Vec::new() };
        let hub = hub.finish((job, saved), results[0].clone());
        let record =
            |(nth, result)| Post(mailbox.clone(), nth).prepare::<C>([hub.node()]).compute_bound().stateless(result);
        results.into_iter().enumerate().map(record).collect()
    }
}

fn untracked<B: Extension, C: CheckpointStrategy>(input: Input<Autodiff<B, C>>) -> Input<B> {
    match input {
        Input::Float(tensor) => Input::Float(tensor.into_primitive()),
        Input::Int(tensor) => Input::Int(tensor),
        Input::Bool(tensor) => Input::Bool(tensor),
        Input::Quantized(tensor) => Input::Quantized(tensor),
    }
}

/// The last link. Untracked inputs have one too, so that gradient checkpointing can recompute them.
fn link_inputs<B: Extension, C: CheckpointStrategy>(
    inputs: &[Input<Autodiff<B, C>>],
    mailbox: &Mailbox<B>,
) -> NodeGuard {
    let link = |last: Option<NodeGuard>, (nth, input): (usize, &Input<Autodiff<B, C>>)| {
        let Input::Float(input) = input else { return last };
        let (deliver, value) = (Deliver(mailbox.clone(), nth), input.primitive().clone());
        let link = match last {
            Some(last) => {
                Backward::<B, 2>::prepare::<C>(deliver, [last, input.node()]).compute_bound().stateless(value)
            }
            None => Backward::<B, 1>::prepare::<C>(deliver, [input.node()]).compute_bound().stateless(value),
        };
        Some(link.node())
    };
    inputs.iter().enumerate().fold(None, link).expect("an input is tracked")
}

#[derive(Clone, Debug)]
enum Kept<B: Extension> {
    Checkpoint(NodeId),
    Held(Input<B>),
}

/// The results' gradients until the hub has run, and then the inputs'.
#[derive(Clone, Debug)]
struct Mailbox<B: Extension>(Arc<Mutex<Vec<Option<FloatTensor<B>>>>>);

impl<B: Extension> Mailbox<B> {
    fn new(results: usize) -> Self {
        Self(Arc::new(Mutex::new(vec![None; results])))
    }

    fn open(&self) -> MutexGuard<'_, Vec<Option<FloatTensor<B>>>> {
        locked(&self.0)
    }
}

#[derive(Debug)]
struct Post<B: Extension>(Mailbox<B>, usize);

impl<B: Extension> Backward<B, 1> for Post<B> {
    type State = ();

    fn backward(self, ops: Ops<(), 1>, grads: &mut Gradients, _: &mut Checkpointer) {
        self.0.open()[self.1] = Some(grads.consume::<B>(&ops.node));
    }
}

#[derive(Debug)]
struct Deliver<B: Extension>(Mailbox<B>, usize);

impl<B: Extension, const PARENTS: usize> Backward<B, PARENTS> for Deliver<B> {
    type State = ();

    fn backward(self, ops: Ops<(), PARENTS>, grads: &mut Gradients, _: &mut Checkpointer) {
        if let Some(input) = &ops.parents[PARENTS - 1] {
            grads.register::<B>(input.id, self.0.open()[self.1].take().expect("each tracked input gets a gradient"));
        }
    }
}

#[derive(Debug)]
struct Hub<B: Extension>(Mailbox<B>);

impl<B: Extension> Backward<B, 1> for Hub<B>
where
    DispatchTensor: DispatchKindConversion<B>,
{
    type State = (Job, Saved<Kept<B>>);

    fn backward(self, ops: Ops<Self::State, 1>, _: &mut Gradients, checkpointer: &mut Checkpointer) {
        let ((job, mut saved), mut upstream) = (ops.state, std::mem::take(&mut *self.0.open()));
        if upstream[0].is_none() {
            let Spec { shape, dtype } = job.outline.results[0].clone();
            let device = upstream.iter().flatten().next().expect("some result led here").device();
            upstream[0] = Some(B::float_zeros(shape.into(), &device, dtype.into()));
        }
        saved.upstream = upstream.into_iter().map(|it| it.map(Input::Float).map(Kept::Held)).collect();
        let saved = saved.map(|kept| {
            let input: Input<B> = match kept {
                Kept::Checkpoint(id) => Input::Float(checkpointer.retrieve_node_output(id)),
                Kept::Held(tensor) => tensor,
            };
            DispatchTensor::from_backend(input.into())
        });
        let gradients = job.op.backward(saved, &|saved| on_kernels(&job, saved));
        let on_backend = |gradient| {
            let tensor = <DispatchTensor as DispatchKindConversion<B>>::try_into_backend(gradient);
            tensor
                .unwrap_or_else(|cause| panic!("{}: a gradient is on another backend: {cause}", job.op.name()))
                .float()
        };
        *self.0.open() = gradients.into_iter().map(|it| it.map(on_backend)).collect();
    }
}

fn on_kernels(forward: &Job, saved: Saved<DispatchTensor>) -> Vec<Option<DispatchTensor>> {
    let (wanted, mut tensors) = (saved.wanted.clone(), Vec::new());
    let specs = saved.map(|tensor| {
        let spec = Spec::of(&tensor);
        tensors.push(tensor);
        spec
    });
    let mut gradients = extension::run(Job { pass: Pass::Backward(specs), ..forward.clone() }, tensors).into_iter();
    wanted.into_iter().map(|wanted| wanted.then(|| gradients.next()).flatten()).collect()
}
