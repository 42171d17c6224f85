//! Layers that take the same tokens, in one launch.

use std::sync::Arc;

use burn_cubecl::tensor::CubeTensor;
use burn_std::Metadata;
use cubecl::client::Client;
use cubecl::server::Handle;

use super::matmul::{layer_product, vacant};
use super::quantized::{Weight, is_quantized};
use super::{bias_row, common_type, compute, element};
use crate::kernels::activation::Bias;
use crate::kernels::formula::Formula;
use crate::kernels::matmul::{GateLaunch, Group, GroupLaunch, Joined, JoinedLaunch, Product, ProductLaunch};
use crate::signature::Signature;
use crate::tile::{Destination, Element, Executor, Plan, Producer, Refusal, Rows, Space, StoreLaunch};
use crate::tune::{Family, Tunable, Tuner};
use crate::{Config, Determinism, Reason};

pub struct Layers<'a> {
    tuner: &'a Tuner,
    tokens: &'a CubeTensor,
    /// The bias of each weight that has one.
    biases: Vec<Option<Rows>>,
    /// What joins two layers, with its last node.
    gate: Option<(Formula, usize)>,
    group: Group,
}

/// [`Layers`] without their memory.
pub struct UnboundLayers {
    gate: Option<(Formula, usize)>,
    group: Group,
}

impl UnboundLayers {
    /// The tensors have the layouts, the sizes and the alignments of those that it was made from.
    pub fn bound<'a>(
        self,
        tuner: &'a Tuner,
        tokens: &'a CubeTensor,
        weights: &[&Handle],
        biases: &[Option<CubeTensor>],
    ) -> Layers<'a> {
        let Self { gate, mut group } = self;
        group.lead.bind([&tokens.handle, weights[0]]);
        group.members.iter_mut().zip(weights).for_each(|(it, weight)| it.bind([&tokens.handle, *weight]));
        Layers { tuner, tokens, biases: biases.iter().map(|it| it.as_ref().map(bias_row)).collect(), gate, group }
    }
}

impl<'a> Layers<'a> {
    /// If one launch serves them. A weight is a matrix, and a bias a row, each with any leading dimensions of 1.
    pub fn new(
        tuner: &'a Tuner,
        tokens: &'a CubeTensor,
        weights: &[CubeTensor],
        biases: &[Option<CubeTensor>],
        gate: Option<(Formula, usize)>,
    ) -> Option<Self> {
        let bytes = element(tokens.dtype, tokens.dtype).ok()?.bytes();
        let features = *tokens.meta.shape().last()?;
        let is_parameter = |it: &CubeTensor| common_type(tokens.dtype, it.dtype) == Some(tokens.dtype);
        (!tokens.meta.is_tiled() && Config::active().ok()?.determinism != Determinism::BatchInvariant).then_some(())?;
        let member = |weight: &CubeTensor| {
            let [leading @ .., inputs, _] = &weight.meta.shape()[..] else { return None };
            let is_readable = match is_quantized(weight) {
                true => Weight::of(weight, &tuner.hardware).is_ok(),
                false => is_parameter(weight) && !weight.meta.is_tiled(),
            };
            (is_readable && *inputs == features && leading.iter().all(|it| *it == 1))
                .then(|| layer_product(tuner, tokens, weight, false))
        };
        let members: Vec<_> = weights.iter().map(member).collect::<Option<_>>()?;
        let suits = |bias: &CubeTensor, member: &Product| {
            is_parameter(bias)
                && [bias.meta.num_elements(), *bias.meta.shape().last().unwrap_or(&0)] == [member.space.n; 2]
        };
        biases.iter().zip(&members).all(|(bias, member)| bias.iter().all(|it| suits(it, member))).then_some(())?;
        let biases: Vec<_> = biases.iter().map(|it| it.as_ref().map(bias_row)).collect();
        let bindings: usize = members.iter().map(|it| it.bindings(&tuner.hardware)).sum();
        (bindings + sink_bindings(&biases, &gate) <= tuner.hardware.max_bindings).then_some(())?;

        let widest = members.iter().map(|it| it.space.n).max()?;
        let group = match gate {
            Some(_) => members
                .iter()
                .all(|it| it.space.n == widest)
                .then(|| Group::new("gated-matmul", members, widest, true))??,
            // Each result is a view, which must start where a buffer can be bound.
            None => {
                let (alignment, rows) = (binding_alignment(&tokens.client) / bytes, members[0].space.m);
                let is_aligned = rows > Group::MAX_ROWS && (rows * widest).is_multiple_of(alignment);
                let columns = if is_aligned { widest } else { widest.next_multiple_of(alignment) };
                Group::new("matmul-group", members, columns, false)?
            }
        };
        tuner.hardware.check_space(&group.lead.space, Element::F32).ok()?;
        Some(Self { tuner, tokens, biases, gate, group })
    }

    /// The tokens begin at this element of their buffer.
    pub fn starting_at(mut self, start: usize) -> Self {
        let Group { members, lead, .. } = &mut self.group;
        members.iter_mut().chain([lead]).for_each(|it| it.lhs.projection.start = start as isize);
        self
    }

    /// No weight is quantized.
    pub fn unbound(self) -> UnboundLayers {
        let (vacant, Self { gate, mut group, .. }) = (vacant(self.tokens), self);
        group.members.iter_mut().chain([&mut group.lead]).for_each(|it| it.bind([&vacant; 2]));
        UnboundLayers { gate, group }
    }

    /// Each layer's result, or their joined one.
    pub fn compute(&self) -> Result<Vec<CubeTensor>, Reason> {
        let (weights, biases) = (self.group.members.iter().map(|it| &it.rhs.buffer), self.biases.iter().flatten());
        let inputs: Vec<_> = weights.chain([&self.tokens.handle]).chain(biases.map(|it| &it.buffer)).collect();
        let buffer = compute(self.tuner, self, &inputs, None, |plan, result| self.run(self.tuner, plan, result))?;
        let (Space { batch, m, n: columns, .. }, bytes) = (self.group.lead.space, self.tokens.dtype.size());
        let result = |nth: usize| {
            let (mut shape, n) = (self.tokens.meta.shape().clone(), self.group.members[nth].space.n);
            let (last, mut strides) = (shape.rank() - 1, vec![1; shape.rank()]);
            shape[last] = n;
            for dim in (0..last).rev() {
                strides[dim] = if dim + 1 == last && m > 1 { columns } else { strides[dim + 1] * shape[dim + 1] };
            }
            let start = nth * m * columns * bytes;
            let spare = (buffer.size_in_used() as usize - start)
                .saturating_sub((((m - 1) * columns + n) * bytes).next_multiple_of(4));
            let view = buffer.clone().offset_start(start as u64).offset_end(spare as u64);
            let CubeTensor { client, device, dtype, .. } = self.tokens;
            CubeTensor::new(client.clone(), view, Metadata::new(shape, strides), device.clone(), *dtype)
        };
        Ok((0..batch).map(result).collect())
    }
}

/// CUDA aligns its allocations to 512 bytes, but binds a plain pointer, which has only to suit the widest load.
fn binding_alignment(client: &Client) -> usize {
    if client.name() == "cuda" { 32 } else { (client.properties().memory.alignment as usize).max(16) }
}

/// The result, the biases, and where a gate keeps its first layer's sums.
fn sink_bindings<G>(biases: &[Option<Rows>], gate: &Option<G>) -> usize {
    1 + biases.iter().flatten().count() + gate.iter().len()
}

impl Tunable for Layers<'_> {
    fn signature(&self) -> Signature {
        self.group.signature()
    }

    fn family(&self) -> Arc<dyn Family> {
        self.group.family()
    }

    fn result(&self) -> ([usize; 2], Element) {
        self.group.lead.result()
    }

    fn has_cold_operand(&self) -> bool {
        self.group.lead.has_cold_operand()
    }

    fn run(&self, executor: &Executor, plan: Plan, result: &Rows) -> Result<(), Refusal> {
        let launch = GroupLaunch { lead: ProductLaunch::new(executor, &self.group.lead, plan)?, group: &self.group };
        if self.biases.iter().all(Option::is_none) && self.gate.is_none() {
            return launch.store_rows(result, Destination::Replace);
        }
        let (Space { m, n, .. }, most) =
            (self.group.lead.space, self.biases.iter().flatten().fold(launch.width(), |most, it| it.width(most)));
        let gate = self.gate.as_ref().map(|(formula, last)| {
            GateLaunch::new(executor.rows(m, n, Element::F32).argument(), formula.argument(*last))
        });
        launch.store(result.sink::<Joined>(
            most,
            sink_bindings(&self.biases, &self.gate),
            &executor.hardware,
            |width| {
                JoinedLaunch::new(
                    StoreLaunch::new(result.argument(), false),
                    self.biases.iter().map(|it| Bias::argument(it.as_ref())).collect(),
                    self.biases.iter().map(|it| it.as_ref().map_or(1, |it| it.columns / width)).collect(),
                    n / width,
                    m * n / width,
                    gate.into(),
                )
            },
        )?)
    }
}
