//! Cross-entropy, over logits that are given or that a linear layer makes one chunk at a time.

use std::ops::Range;

use burn::backend::ops::FloatTensorOps;
use burn::backend::{DType, FloatDType};
use burn_cubecl::CubeBackend;
use burn_cubecl::kernel::into_contiguous;
use burn_cubecl::tensor::CubeTensor;
use burn_std::Metadata;
use cubecl::prelude::BufferArg;

use super::fold::{Axes, Task};
use super::{Choice, Matmul, Reduce, confirm, dense_tensor, whole_buffer};
use crate::kernels::loss::*;
use crate::kernels::reduce::{Reducer, Values};
use crate::tile::{Destination, Drain, Element, Fold, Folding, Refusal, Rows, Totals, View, merge_into_rows};
use crate::tune::{Declined, Tuner};

/// A chunk starts at a multiple of this many classes, where every device can bind a buffer.
pub const CHUNK_GRAIN: usize = 128;
/// One chunk is held at a time, and it is about this share of the logits, or this many bytes if that is less.
const CHUNKS: usize = 16;
const CHUNK_BYTES: usize = 96 << 20;

pub struct Loss<'a> {
    tuner: &'a Tuner,
    labels: CubeTensor,
    smoothing: f32,
    tokens: usize,
    classes: usize,
}

/// What makes the logits of the classes from `first` on.
pub struct Head<'a> {
    hidden: &'a CubeTensor,
    weight: &'a CubeTensor,
    bias: Option<CubeTensor>,
    first: usize,
}

impl<'a> Head<'a> {
    pub fn new(hidden: &'a CubeTensor, weight: &'a CubeTensor, bias: Option<&CubeTensor>, first: usize) -> Self {
        Self { hidden, weight, bias: bias.map(|bias| into_contiguous(in_f32(bias))), first }
    }

    fn classes(&self) -> usize {
        self.weight.meta.shape()[1]
    }
}

impl<'a> Loss<'a> {
    /// There is at least one class.
    pub fn new(tuner: &'a Tuner, labels: &CubeTensor, classes: usize, smoothing: f32) -> Self {
        Self { tuner, labels: into_contiguous(labels.clone()), smoothing, tokens: labels.meta.shape()[0], classes }
    }

    /// The loss, the statistics, and the inverse count of tokens.
    pub fn of_logits(&self, logits: &CubeTensor) -> Result<Vec<CubeTensor>, Declined> {
        self.conclude(&[self.tally(logits, 0)?], logits.dtype)
    }

    /// Like [`Self::of_logits`], for heads that share the classes between them.
    pub fn of_heads(&self, heads: &[Head<'_>]) -> Result<Vec<CubeTensor>, Declined> {
        let tallies = heads.iter().flat_map(|head| {
            self.chunks(head).map(|classes| self.tally(&self.chunk(head, &classes, None)?, head.first + classes.start))
        });
        self.conclude(&tallies.collect::<Result<Vec<_>, _>>()?, heads[0].hidden.dtype)
    }

    pub fn logit_gradient(
        &self,
        [logits, statistics, share, gradient]: [&CubeTensor; 4],
    ) -> Result<CubeTensor, Declined> {
        let factor = CubeBackend::float_mul(in_f32(gradient), share.clone());
        let axes = Axes::tokens(logits.meta.shape());
        let x = axes.operand(logits);
        let task = Task::sweeping(self.tuner, "cross-entropy-backward", Fold::Sums(0), &axes, &[&x]);
        let (result, ()) =
            task.with_inputs([&self.labels.handle, &statistics.handle, &factor.handle]).run(&|launch, result| {
                let (statistics, factor) = (whole_buffer(statistics), whole_buffer(&factor));
                let sweep =
                    LogitGradientLaunch::new(x.view(), self.targets(0), statistics, factor, result.dense_argument());
                launch.run::<(), (), LogitGradient>((), (), sweep)
            })?;
        Ok(dense_tensor(logits, axes.shape, result, logits.dtype))
    }

    /// Those that are `wanted` of the gradients of the hidden states, the weight and the bias. Each chunk
    /// of logits is made again, and goes straight into its gradient.
    pub fn head_gradients(
        &self,
        head: &Head<'_>,
        [statistics, share, gradient]: [&CubeTensor; 3],
        wanted: [bool; 3],
    ) -> Result<Vec<CubeTensor>, Declined> {
        let (hidden, client) = (head.hidden, &self.tuner.client);
        let factor = CubeBackend::float_mul(in_f32(gradient), share.clone());
        let factor = CubeBackend::float_div_scalar(factor, HEADROOM.into());
        let features = hidden.meta.shape()[1];
        let element = super::element(hidden.dtype, hidden.dtype).expect("callers check the type");
        let for_hidden = wanted[0].then(|| Rows::dense(client, self.tokens, features, Element::F32));
        let for_weight = wanted[1].then(|| Rows::dense(client, features, head.classes(), element));
        let for_bias = wanted[2].then(|| Rows::dense(client, 1, head.classes(), element));

        for classes in self.chunks(head) {
            let pulls = self.chunk(head, &classes, Some(statistics))?;
            // A chunk that succeeds would clear the error that an earlier one left on the rows below its first.
            let written = [&for_hidden, &for_weight, &for_bias].into_iter().flatten().map(|it| &it.buffer);
            confirm(client, written.chain([&factor.handle])).map_err(|cause| Declined(cause.to_string().into()))?;
            let scaled = |rows: &Rows, most| {
                let rows = rows.columns(&classes);
                rows.sink::<Scaled>(most, &self.tuner.hardware, |_| {
                    ScaledLaunch::new(rows.argument(), whole_buffer(&factor))
                })
            };
            if let Some(sums) = &for_hidden {
                let weight = CubeBackend::float_transpose(columns(head.weight, &classes));
                let destination = if classes.start == 0 { Destination::Replace } else { Destination::AddTo };
                Matmul::new(self.tuner, &pulls, &weight)?.run(Choice::Tile, |launch, confirming| {
                    // A plan that failed before this one has spoiled the sums so far.
                    *confirming = *confirming && (classes.start == 0 || confirm(client, [&sums.buffer]).is_ok());
                    merge_into_rows(launch, sums, destination)?;
                    self.confirm_if(*confirming, sums)
                })?;
            }
            if let Some(rows) = &for_weight {
                let hidden = CubeBackend::float_transpose(hidden.clone());
                Matmul::new(self.tuner, &hidden, &pulls)?.run(Choice::Tile, |launch, confirming| {
                    launch.drain(scaled(rows, launch.width())?)?;
                    self.confirm_if(*confirming, rows)
                })?;
            }
            if let Some(rows) = &for_bias {
                let sum = Reduce::of_tensor(self.tuner, Reducer::Sum, &pulls, &[0]);
                sum.run(false, |plan, confirming| {
                    let launch = sum.task.launch(&sum.task.folding, plan)?;
                    launch.reduce::<Values<View>, _>(
                        sum.terms()?,
                        scaled(rows, launch.sink_width())?,
                        Totals::default(),
                    )?;
                    self.confirm_if(*confirming, rows)
                })?;
            }
        }
        let for_hidden = for_hidden.map(|sums| {
            let sums = dense_tensor(hidden, [self.tokens, features], sums.buffer, DType::F32);
            let factor = CubeBackend::float_reshape(factor.clone(), [1, 1].into());
            CubeBackend::float_cast(CubeBackend::float_mul(sums, factor), hidden.dtype.into())
        });
        let for_weight = for_weight.map(|it| dense_tensor(hidden, [features, head.classes()], it.buffer, hidden.dtype));
        let for_bias = for_bias.map(|it| dense_tensor(hidden, [head.classes()], it.buffer, hidden.dtype));
        Ok([for_hidden, for_weight, for_bias].into_iter().flatten().collect())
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
    ) -> Result<CubeTensor, Declined> {
        let weight = columns(head.weight, classes);
        let matmul = Matmul::new(self.tuner, head.hidden, &weight)?;
        let (element, dtype) =
            if statistics.is_some() { (matmul.product.element(), weight.dtype) } else { (Element::F32, DType::F32) };
        matmul.run(Choice::Tile, |launch, confirming| {
            let rows = Rows::dense(&self.tuner.client, self.tokens, classes.len(), element);
            let sink = rows.sink::<Chunk>(launch.width(), &self.tuner.hardware, |width| {
                let [bias, statistics] = [head.bias.as_ref(), statistics].map(|it| it.map(whole_buffer));
                let targets = self.targets(head.first + classes.start);
                ChunkLaunch::new(rows.argument(), bias.into(), statistics.into(), targets, classes.len() / width)
            })?;
            let others = head.bias.iter().chain(statistics).chain([&self.labels]);
            *confirming = *confirming && confirm(&self.tuner.client, others.map(|it| &it.handle)).is_ok();
            launch.drain(sink)?;
            self.confirm_if(*confirming, &rows)?;
            Ok(dense_tensor(&weight, [self.tokens, classes.len()], rows.buffer, dtype))
        })
    }

    /// Each token's tally over the classes from `first` on.
    fn tally(&self, logits: &CubeTensor, first: usize) -> Result<CubeTensor, Declined> {
        let axes = Axes::tokens(logits.meta.shape());
        let x = axes.operand(logits);
        let folding = Folding::new(Fold::Exponentials { summed: true }, x.element, axes.dense(), true);
        let task = Task::reducing(self.tuner, "cross-entropy", folding, &[&x]).with_inputs([&self.labels.handle]);
        let (tallies, ()) = task.with_result([self.tokens, 3], Element::F32).run(&|launch, tallies| {
            let terms = LogitsLaunch::new(x.view(), self.targets(first));
            launch.run::<Logits, KeepChunk, ()>(terms, KeepChunkLaunch::new(tallies.argument()), ())
        })?;
        Ok(dense_tensor(logits, [3 * self.tokens], tallies, DType::F32))
    }

    fn conclude(&self, tallies: &[CubeTensor], dtype: DType) -> Result<Vec<CubeTensor>, Declined> {
        let chunks = match tallies {
            [only] => only.clone(),
            many => CubeBackend::float_cat(many.to_vec(), 0),
        };
        let element = super::element(dtype, dtype).expect("callers check the type");
        let folding = Folding::new(Fold::Sums(2), element, Axes::new(&[self.tokens], [0]).dense(), true);
        let folding = Folding { width: 1, reach: 3 * self.tokens * tallies.len(), ..folding };
        let task = Task::reducing(self.tuner, "cross-entropy-mean", folding, &[]).with_inputs([&chunks.handle]);
        let (loss, (statistics, share)) = task.merged_in_order().run(&|launch, loss| {
            let [statistics, share] =
                [2 * self.tokens, 1].map(|count| Rows::dense(launch.client, 1, count, Element::F32));
            let terms = TokenLossesLaunch::new(
                whole_buffer(&chunks),
                self.labels(),
                statistics.argument(),
                tallies.len(),
                self.tokens,
                self.classes as u32,
                f32::NAN,
            );
            launch.run::<TokenLosses, MeanLoss, ()>(
                terms,
                MeanLossLaunch::new(loss.argument(), share.argument()),
                (),
            )?;
            Ok((statistics.buffer, share.buffer))
        })?;
        Ok(vec![
            dense_tensor(&chunks, [1], loss, dtype),
            dense_tensor(&chunks, [self.tokens, 2], statistics, DType::F32),
            dense_tensor(&chunks, [1], share, DType::F32),
        ])
    }

    fn labels(&self) -> BufferArg {
        whole_buffer(&self.labels)
    }

    fn targets(&self, first: usize) -> TargetsLaunch {
        let floor = (self.smoothing > 0.0).then_some(self.smoothing / self.classes as f32);
        TargetsLaunch::new(self.labels(), first, floor.into(), 1.0 - self.smoothing)
    }

    fn confirm_if(&self, confirming: bool, rows: &Rows) -> Result<(), Refusal> {
        if confirming { confirm(&self.tuner.client, [&rows.buffer]) } else { Ok(()) }
    }
}

fn in_f32(tensor: &CubeTensor) -> CubeTensor {
    CubeBackend::float_cast(tensor.clone(), FloatDType::F32)
}

/// A view of a matrix's columns, whatever its strides. Burn's own slice would copy them.
fn columns(matrix: &CubeTensor, range: &Range<usize>) -> CubeTensor {
    let strides = matrix.meta.strides().clone();
    let buffer = matrix.handle.clone().offset_start((range.start * strides[1] * matrix.dtype.size()) as u64);
    let metadata = Metadata::new([matrix.meta.shape()[0], range.len()], strides);
    CubeTensor::new(matrix.client.clone(), buffer, metadata, matrix.device.clone(), matrix.dtype)
}
