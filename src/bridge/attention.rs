//! Attention over Burn's tensors.

pub mod call;

use std::sync::Arc;

use burn::backend::DType;
use burn::backend::cubecl::dtype_to_storage_type;
use burn_cubecl::kernel::cast;
use burn_cubecl::tensor::CubeTensor;
use burn_std::Metadata;
use burn_std::tensor::contiguous_strides;
use cubecl::ir::ElemType;
use cubecl::prelude::CubeElement;
use cubecl::server::Handle;

use super::{Reduce, dense_tensor, element, flag_type};
use crate::kernels::attention::*;
use crate::kernels::formula::rounded;
use crate::kernels::reduce::Reducer;
use crate::signature::Signature;
use crate::tile::{Axis, Element, Executor, Plan, Projection, Refusal, Rows, Space};
use crate::tune::{Family, Rival, Tunable, Tuner};
use crate::{Config, Determinism, Reason};

/// Two operands that do not go together, by their places among the query, the key and the value.
pub struct Mismatch(pub &'static str, pub [usize; 2]);

/// Keys and values may have one sequence for the whole batch.
pub fn extents([query, key, value]: [[usize; 4]; 3]) -> Result<Extents, Mismatch> {
    let require = |holds: bool, cause, operands| holds.then_some(()).ok_or(Mismatch(cause, operands));
    let ([batch, heads, queries, key_size], [_, key_heads, keys, _]) = (query, key);
    require([batch, 1].contains(&key[0]), "the batches differ", [0, 1])?;
    require([batch, 1].contains(&value[0]), "the batches differ", [0, 2])?;
    require(key[3] == key_size, "the head sizes differ", [0, 1])?;
    require(value[1..3] == key[1..3], "the heads or the lengths differ", [1, 2])?;
    require(heads.is_multiple_of(key_heads), "the key heads do not divide the query heads", [0, 1])?;
    Ok(Extents { batch, key_heads, group: heads / key_heads.max(1), queries, keys, key_size, value_size: value[3] })
}

impl Extents {
    /// `[batch, heads, queries, last]`.
    pub fn query_shape(&self, last: usize) -> [usize; 4] {
        [self.batch, self.key_heads * self.group, self.queries, last]
    }

    /// Whether a mask or a bias of this shape has a value for each score.
    pub fn admits(&self, shape: &[usize]) -> bool {
        shape.len() == 4 && shape.iter().zip(self.query_shape(self.keys)).all(|(own, all)| [1, all].contains(own))
    }

    pub fn is_served(&self) -> Result<(), Reason> {
        let is_served = (1..=MAX_HEAD_SIZE).contains(&self.key_size) && self.value_size <= MAX_HEAD_SIZE;
        is_served.then_some(()).ok_or(Reason::HeadSize)
    }
}

/// A tensor of rank 4. A mask is read as the unsigned integers that it is stored as.
pub fn heads(tensor: &CubeTensor) -> Heads {
    let (shape, strides) = (tensor.meta.shape(), tensor.meta.strides());
    Heads {
        buffer: tensor.handle.clone(),
        stored: stored(tensor),
        strides: std::array::from_fn(|dim| strides[dim] * usize::from(shape[dim] != 1)),
    }
}

/// A tensor that the scores' formula reads from its element `start` on. Its axes are the batch, the key heads, the
/// queries, the heads of a group, and the keys, which have to lie at equal distances.
pub fn score_input(
    tensor: &CubeTensor,
    [batch, key_heads, queries, group, keys]: [&Axis; 5],
    start: usize,
) -> Option<ScoreInput> {
    let joined = |outer: &Axis, inner: &Axis| Axis::new(outer.carriers().chain(inner.carriers()));
    let cells = Projection {
        start: start as isize,
        ..Projection::new(joined(batch, key_heads), keys.clone(), joined(queries, group))
    };
    keys.stride().map(|_| (Heads { buffer: tensor.handle.clone(), stored: stored(tensor), strides: [0; 4] }, cells))
}

fn stored(tensor: &CubeTensor) -> ElemType {
    flag_type(tensor.dtype).unwrap_or_else(|| dtype_to_storage_type(tensor.dtype))
}

/// The score that Burn's `mask_fill` leaves in a tensor of this type.
pub fn rounded_fill(fill: f64, dtype: DType) -> f32 {
    rounded(fill, element(dtype, dtype).unwrap_or(Element::F32))
}

/// An attention that tile kernels can serve.
pub struct Attending<'a> {
    tuner: &'a Tuner,
    like: &'a CubeTensor,
    problem: Attention,
    /// Those of the tensors. Sequences that lie end to end give the problem others.
    stored: Extents,
}

impl<'a> Attending<'a> {
    /// The caller has checked the shapes against `extents`, and that the floats are of one type.
    pub fn new(
        tuner: &'a Tuner,
        extents: Extents,
        inputs: [&'a CubeTensor; 3],
        scores: Scores,
    ) -> Result<Self, Reason> {
        let (like, [query, key, value]) = (inputs[0], inputs.map(heads));
        let element = element(like.dtype, like.dtype)?;
        extents.is_served()?;
        scores.formula.iter().all(|it| it.suits(query.stored)).then_some(()).ok_or(Reason::MixedTypes)?;
        tuner.hardware.check_space(&extents.space(Pass::Forward), element)?;
        Ok(Self { tuner, like, problem: Attention { extents, element, query, key, value, scores }, stored: extents })
    }

    /// Each sequence attends to itself alone. The `offsets` rise from 0 to the positions of the one batch entry.
    pub fn of_sequences(mut self, offsets: &[usize]) -> Result<Self, Reason> {
        let words: Vec<u32> = offsets.iter().map(|it| *it as u32).collect();
        self.problem.scores.offsets = Some(self.tuner.client.create_from_slice(u32::as_bytes(&words)));
        self.problem.extents = self.stored.of_sequences(offsets);
        let rows = Space { n: 4, ..self.problem.extents.space(Pass::Forward) };
        self.tuner.hardware.check_space(&rows, Element::F32)?;
        self.tuner
            .hardware
            .address_type(self.problem.extents.space(Pass::KeyGradients).cells().saturating_mul(self.stored.group))?;
        Ok(self)
    }

    /// The output, and its rows' statistics.
    pub fn forward(&self, rival: Option<Rival<'_>>) -> Result<[CubeTensor; 2], Reason> {
        let extents = &self.problem.extents;
        let (output, statistics) = self.run((Pass::Forward, None), rival, &|launch, output| {
            let statistics = self.tuner.rows(extents.query_shape(1).iter().product(), 2, Element::F32);
            launch.forward(output, &statistics).map(|()| statistics.buffer)
        })?;
        let statistics = dense_tensor(self.like, extents.query_shape(2), statistics, DType::F32);
        Ok([self.tensor(self.stored.query_shape(extents.value_size), output), statistics])
    }

    /// From what [`Self::forward`] gave, and the output's gradient. There is a key, and the output is not empty.
    pub fn upstream(&self, [output, statistics]: [&CubeTensor; 2], gradient: &CubeTensor) -> Result<Upstream, Reason> {
        let statistics = super::layout::dense(statistics.clone());
        Ok(Upstream::new(self.tuner, &self.problem, [&heads(output), &heads(&statistics)], heads(gradient))?)
    }

    /// The queries' gradient, and that of a bias of this shape.
    pub fn query_gradient(
        &self,
        upstream: &Upstream,
        bias: Option<[usize; 4]>,
    ) -> Result<(CubeTensor, Option<CubeTensor>), Reason> {
        let (extents, hardware) = (&self.problem.extents, &self.tuner.hardware);
        // Without atomics each score has a cell of its own, and a reduction adds those up in order.
        let (of_scores, may_share) = (
            extents.query_shape(extents.keys),
            hardware.atomic_lanes > 0 && Config::active()?.determinism == Determinism::Off,
        );
        let written = bias.map(|shape| if may_share { shape } else { of_scores });
        let (gradient, cells) = self.run((Pass::QueryGradient, Some(upstream)), None, &|launch, gradient| {
            let allocate = |shape: [usize; 4]| {
                let count = shape.iter().fold(1usize, |all, it| all.saturating_mul(*it));
                Refusal::unless_within("cells in the bias's gradient", count, hardware.max_buffer_bytes / 4)?;
                let strides = contiguous_strides(&shape);
                let strides = std::array::from_fn(|dim| strides[dim] * usize::from(shape[dim] != 1));
                let cells = Heads {
                    buffer: self.tuner.rows(1, count, Element::F32).buffer,
                    stored: Element::F32.stored(),
                    strides,
                };
                Ok::<_, Refusal>(BiasGradient { cells, is_shared: shape != of_scores })
            };
            let bias = written.map(allocate).transpose()?;
            launch.backward(&[gradient], bias.as_ref()).map(|()| bias.map(|it| it.cells.buffer))
        })?;
        let summed = |((shape, written), mut cells): (([usize; 4], [usize; 4]), Handle)| {
            let shared: Vec<usize> = (0..4).filter(|dim| shape[*dim] != written[*dim]).collect();
            if !shared.is_empty() {
                cells = Reduce::of_tensor(
                    self.tuner,
                    Reducer::Sum,
                    &dense_tensor(self.like, written, cells, DType::F32),
                    &shared,
                )
                .compute()?;
            }
            Ok::<_, Reason>(cast(dense_tensor(self.like, shape, cells, DType::F32), self.like.dtype))
        };
        Ok((
            self.tensor(self.stored.query_shape(extents.key_size), gradient),
            bias.zip(written).zip(cells).map(summed).transpose()?,
        ))
    }

    /// The keys' gradient and the values'.
    pub fn key_gradients(&self, upstream: &Upstream) -> Result<[CubeTensor; 2], Reason> {
        let Extents { batch, key_heads, keys, key_size, value_size, .. } = self.stored;
        let (for_keys, for_values) = self.run((Pass::KeyGradients, Some(upstream)), None, &|launch, for_keys| {
            let for_values = self.tuner.rows(batch * key_heads * keys, value_size, self.problem.element);
            launch.backward(&[for_keys, &for_values], None).map(|()| for_values.buffer)
        })?;
        Ok([(key_size, for_keys), (value_size, for_values)]
            .map(|(size, it)| self.tensor([batch, key_heads, keys, size], it)))
    }

    /// Runs `body`, which fills the pass's first result. The tuner may call it many times, so it allocates the rest.
    fn run<R>(
        &self,
        pass: (Pass, Option<&Upstream>),
        rival: Option<Rival<'_>>,
        body: Body<'_, R>,
    ) -> Result<(Handle, R), Reason> {
        let timed = Timed { problem: &self.problem, stored: self.stored, pass, body };
        self.tuner.run(&timed, Config::active()?, rival, |attempt| {
            attempt.reads(self.problem.inputs().chain(pass.1.map(Upstream::buffer)));
            let ([rows, columns], element) = timed.result();
            let result = self.tuner.rows(rows, columns, element);
            let rest = body(&AttentionLaunch::new(self.tuner, &self.problem, pass, attempt.plan)?, &result)?;
            attempt.wrote([&result.buffer])?;
            Ok((result.buffer, rest))
        })
    }

    fn tensor(&self, shape: [usize; 4], buffer: Handle) -> CubeTensor {
        let metadata = Metadata::new(shape, result_strides(shape));
        CubeTensor::new(self.like.client.clone(), buffer, metadata, self.like.device.clone(), self.like.dtype)
    }
}

type Body<'a, R> = &'a (dyn Fn(&AttentionLaunch<'_>, &Rows) -> Result<R, Refusal> + Sync);

struct Timed<'a, R> {
    problem: &'a Attention,
    stored: Extents,
    pass: (Pass, Option<&'a Upstream>),
    body: Body<'a, R>,
}

impl<R> Tunable for Timed<'_, R> {
    fn signature(&self) -> Signature {
        self.problem.signature(self.pass.0)
    }

    fn family(&self) -> Arc<dyn Family> {
        Arc::new(AttentionFamily::of(&self.signature(), self.pass.0))
    }

    fn result(&self) -> ([usize; 2], Element) {
        let (extents, space) = (&self.stored, self.stored.space(self.pass.0));
        let columns = if self.pass.0 == Pass::Forward { extents.value_size } else { extents.key_size };
        ([space.batch * space.m, columns], self.problem.element)
    }

    fn exercises(&self, plan: &Plan) -> bool {
        self.problem.suits_loader(self.pass.0, self.pass.1, plan)
    }

    /// A score's rounding error passes through an exponential, which magnifies it by the score.
    fn additions(&self) -> usize {
        let space = self.signature().space;
        space.k.max(1 << 10).saturating_mul(space.n)
    }

    /// Each layer has a cache of its own, which the others have since pushed out.
    fn has_cold_operand(&self) -> bool {
        self.signature().space.m <= 64 && self.problem.key.len() >= 1 << 18
    }

    fn run(&self, executor: &Executor, plan: Plan, result: &Rows) -> Result<(), Refusal> {
        (self.body)(&AttentionLaunch::new(executor, self.problem, self.pass, plan)?, result).map(drop)
    }
}
