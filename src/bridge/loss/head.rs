//! Cross-entropy over logits that a linear layer makes one chunk at a time.

use std::ops::Range;

use burn::backend::DType;
use burn::backend::ops::{BoolTensorOps, FloatTensorOps};
use burn_cubecl::CubeBackend;
use burn_cubecl::ops::numeric::ones_client;
use burn_cubecl::tensor::CubeTensor;
use burn_std::Metadata;

use super::{Loss, in_f32};
use crate::Reason;
use crate::bridge::formula::{Columns, RowFormula};
use crate::bridge::grouped::Gathered;
use crate::bridge::layout::dense;
use crate::bridge::{Choice, Matmul, checked_element, dense_tensor, dtype, element, whole_buffer};
use crate::kernels::formula::Binary;
use crate::kernels::loss::{Chunk, ChunkLaunch, HEADROOM, Scaled, ScaledLaunch};
use crate::tile::{Destination, Element, Producer, Rows};
use crate::tune::confirm;

/// A chunk starts at a multiple of this many classes, where every device can bind a buffer.
pub const CHUNK_GRAIN: usize = 128;
/// One chunk is held at a time, and it is about this share of the logits, or this many bytes if that is less.
const CHUNKS: usize = 16;
const CHUNK_BYTES: usize = 96 << 20;

/// What makes the logits of the classes from `first` on.
pub struct Head<'a> {
    hidden: &'a CubeTensor,
    weight: &'a CubeTensor,
    /// In f32, with its own type.
    bias: Option<(CubeTensor, DType)>,
    first: usize,
}

impl<'a> Head<'a> {
    pub fn new(hidden: &'a CubeTensor, weight: &'a CubeTensor, bias: Option<&CubeTensor>, first: usize) -> Self {
        Self { hidden, weight, bias: bias.map(|bias| (dense(in_f32(bias)), bias.dtype)), first }
    }

    fn classes(&self) -> usize {
        self.weight.meta.shape()[1]
    }
}

impl Loss<'_> {
    /// Like [`Self::of_logits`], for heads that share the classes between them.
    pub fn of_heads(&self, heads: &[Head<'_>]) -> Result<Vec<CubeTensor>, Reason> {
        let states = heads.iter().flat_map(|head| {
            self.chunks(head).map(|classes| self.state(&self.chunk(head, &classes, None)?, head.first + classes.start))
        });
        self.conclude(&states.collect::<Result<Vec<_>, _>>()?, heads[0].weight.dtype)
    }

    /// Those that are `wanted` of the gradients of the hidden states, the weight and the bias. Each chunk
    /// of logits is made again, and goes straight into its gradient.
    pub fn head_gradients(
        &self,
        head: &Head<'_>,
        [statistics, share, gradient]: [&CubeTensor; 3],
        wanted: [bool; 3],
    ) -> Result<[Option<CubeTensor>; 3], Reason> {
        let (hidden, client, statistics) = (head.hidden, &self.tuner.client, &dense(statistics.clone()));
        let factor = CubeBackend::float_mul(in_f32(gradient), share.clone());
        let factor = CubeBackend::float_div_scalar(factor, HEADROOM.into());
        let features = hidden.meta.shape()[1];
        let of_bias = head.bias.as_ref().map_or(hidden.dtype, |it| it.1);
        let of_bias = element(of_bias, of_bias)?;
        let for_hidden = wanted[0].then(|| self.tuner.rows(self.tokens, features, Element::F32));
        let for_weight = wanted[1].then(|| self.tuner.rows(features, head.classes(), checked_element(head.weight)));
        let for_bias = wanted[2].then(|| self.tuner.rows(1, head.classes(), of_bias));
        let ones = wanted[2]
            .then(|| ones_client(client.clone(), hidden.device.clone(), [self.tokens, 1].into(), hidden.dtype));

        for classes in self.chunks(head) {
            let gradients = self.chunk(head, &classes, Some(statistics))?;
            // A chunk that succeeds would clear the error that an earlier one left on the rows below its first.
            let written = [&for_hidden, &for_weight, &for_bias].into_iter().flatten().map(|it| &it.buffer);
            confirm(client, written.chain([&factor.handle]))?;
            let scaled = |rows: &Rows, most| {
                let rows = rows.columns(&classes);
                rows.sink::<Scaled>(most, 2, &self.tuner.hardware, |_| {
                    ScaledLaunch::new(rows.argument(), whole_buffer(&factor))
                })
            };
            if let Some(sums) = &for_hidden {
                let weight = CubeBackend::float_transpose(columns(head.weight, &classes));
                let destination = if classes.start == 0 { Destination::Replace } else { Destination::AddTo };
                self.times((&gradients).into(), &weight)?.run(Choice::Tile, |launch, attempt| {
                    // A plan that failed before this one has spoiled the sums so far.
                    attempt.reads((classes.start > 0).then_some(&sums.buffer));
                    launch.store_rows(sums, destination)?;
                    attempt.wrote([&sums.buffer])
                })?;
            }
            let sum_over_tokens = |lhs: Gathered<'_>, rows: &Rows| {
                let matmul = match &self.live {
                    Some((live, _)) => live.over_rows(lhs, (&gradients).into())?,
                    None => Matmul::over_tokens(self.tuner, lhs.0, &gradients),
                };
                matmul.run(Choice::Tile, |launch, attempt| {
                    launch.store(scaled(rows, launch.width())?)?;
                    attempt.wrote([&rows.buffer])
                })
            };
            for_weight
                .iter()
                .filter(|_| features > 0)
                .try_for_each(|rows| sum_over_tokens(self.gathered(hidden), rows))?;
            for_bias.iter().zip(&ones).try_for_each(|(rows, ones)| sum_over_tokens(ones.into(), rows))?;
        }
        let for_hidden = for_hidden.map(|sums| self.hidden_gradient(hidden, sums, &factor)).transpose()?;
        let for_weight =
            for_weight.map(|it| dense_tensor(hidden, [features, head.classes()], it.buffer, head.weight.dtype));
        let for_bias = for_bias.map(|it| dense_tensor(hidden, [head.classes()], it.buffer, dtype(of_bias)));
        Ok([for_hidden, for_weight, for_bias])
    }

    /// The `sums` times the `factor`, in the order and the type of the hidden states.
    fn hidden_gradient(&self, hidden: &CubeTensor, sums: Rows, factor: &CubeTensor) -> Result<CubeTensor, Reason> {
        let shape @ [_, features] = hidden.meta.shape().dims();
        if shape.contains(&0) {
            return Ok(dense_tensor(hidden, shape, sums.buffer, hidden.dtype));
        }
        let mut sums = dense_tensor(hidden, shape, sums.buffer, DType::F32);
        if let Some((_, permutation)) = &self.live {
            let is_ignored = CubeBackend::bool_reshape(self.is_ignored(), [self.tokens, 1].into());
            sums = CubeBackend::float_mask_fill(sums, CubeBackend::bool_expand(is_ignored, shape.into()), 0.0.into());
            sums = CubeBackend::float_select(sums, 0, permutation.places.clone());
        }
        let mut rows = RowFormula::new(&[self.tokens], features);
        let (sum, factor) = (rows.read(&sums, Columns::ALL), rows.read_strided(factor, &[0, 0], 0));
        let scaled = rows.program.formula.binary(Binary::Mul, sum, factor);
        rows.write(features, hidden.dtype, &[(scaled, Columns::ALL)])?;
        Ok(rows.run(self.tuner, "cross-entropy-hidden-gradient", hidden)?.remove(0))
    }

    fn gathered<'t>(&'t self, by_token: &'t CubeTensor) -> Gathered<'t> {
        Gathered(by_token, self.live.as_ref().map(|it| &it.1.order))
    }

    fn times<'t>(&'t self, rows: Gathered<'t>, weight: &'t CubeTensor) -> Result<Matmul<'t>, Reason> {
        match &self.live {
            Some((live, _)) => live.times(rows, weight, false),
            None => Matmul::new(self.tuner, rows.0, weight),
        }
    }

    /// Ranges of the head's own columns.
    fn chunks(&self, head: &Head<'_>) -> impl Iterator<Item = Range<usize>> + use<> {
        let bytes = CHUNK_BYTES.min(self.tuner.hardware.max_buffer_bytes);
        let most = (bytes / size_of::<f32>() / self.tokens.max(1) / CHUNK_GRAIN).max(1);
        let step = self.classes.div_ceil(CHUNKS * CHUNK_GRAIN).min(most) * CHUNK_GRAIN;
        let classes = head.classes();
        (0..classes).step_by(step).map(move |first| first..classes.min(first + step))
    }

    /// Some classes' logits in f32, or with `statistics` their gradient in the head's type.
    fn chunk(
        &self,
        head: &Head<'_>,
        classes: &Range<usize>,
        statistics: Option<&CubeTensor>,
    ) -> Result<CubeTensor, Reason> {
        let weight = columns(head.weight, classes);
        let matmul = self.times(self.gathered(head.hidden), &weight)?;
        let (element, dtype) = if statistics.is_some() {
            (matmul.product.element(), head.hidden.dtype)
        } else {
            (Element::F32, DType::F32)
        };
        matmul.run(Choice::Tile, |launch, attempt| {
            let rows = self.tuner.rows(self.tokens, classes.len(), element);
            let others = || head.bias.iter().map(|it| &it.0).chain(statistics).chain([&self.labels]);
            let sink = rows.sink::<Chunk>(launch.width(), 1 + others().count(), &self.tuner.hardware, |width| {
                let [bias, statistics] =
                    [head.bias.as_ref().map(|it| &it.0), statistics].map(|it| it.map(whole_buffer));
                let targets = self.targets(head.first + classes.start);
                ChunkLaunch::new(rows.argument(), bias.into(), statistics.into(), targets, classes.len() / width)
            })?;
            attempt.reads(others().map(|it| &it.handle));
            launch.store(sink)?;
            attempt.wrote([&rows.buffer])?;
            Ok(dense_tensor(&weight, [self.tokens, classes.len()], rows.buffer, dtype))
        })
    }
}

/// A view of a matrix's columns, whatever its strides. Burn's own slice would copy them.
fn columns(matrix: &CubeTensor, range: &Range<usize>) -> CubeTensor {
    let strides = matrix.meta.strides().clone();
    let start = if matrix.meta.shape()[0] == 0 { 0 } else { range.start * strides[1] };
    let buffer = matrix.handle.clone().offset_start((start * matrix.dtype.size()) as u64);
    let metadata = Metadata::new([matrix.meta.shape()[0], range.len()], strides);
    CubeTensor::new(matrix.client.clone(), buffer, metadata, matrix.device.clone(), matrix.dtype)
}
