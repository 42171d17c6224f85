//! Cross-entropy over logits.

mod head;

use burn::backend::ops::{BoolTensorOps, FloatTensorOps, IntTensorOps};
use burn::backend::{BoolDType, DType, FloatDType, IntDType};
use burn_cubecl::CubeBackend;
use burn_cubecl::tensor::CubeTensor;
pub use head::{CHUNK_GRAIN, Head};

use super::grouped::{Grouped, Permutation};
use super::layout::dense;
use super::rows::{Axes, Task};
use super::{dense_tensor, whole_buffer};
use crate::Reason;
use crate::kernels::loss::*;
use crate::tile::{Combiner, Element, RowReduction};
use crate::tune::Tuner;

pub struct Loss<'a> {
    tuner: &'a Tuner,
    labels: CubeTensor,
    smoothing: f32,
    tokens: usize,
    classes: usize,
    /// If the tokens that count have been put first, as one group. The labels and the statistics are then in that order.
    live: Option<(Grouped<'a>, Permutation)>,
}

impl<'a> Loss<'a> {
    /// There is at least one class.
    pub fn new(tuner: &'a Tuner, labels: &CubeTensor, classes: usize, smoothing: f32) -> Self {
        Self { tuner, labels: dense(labels.clone()), smoothing, tokens: labels.meta.shape()[0], classes, live: None }
    }

    /// For [heads](Head), which then do no work for ignored tokens.
    pub fn skipping_ignored(self) -> Result<Self, Reason> {
        if self.tokens == 0 {
            return Ok(self);
        }
        let is_ignored = CubeBackend::bool_into_int(self.is_ignored(), IntDType::I32);
        let (mut live, permutation) = Grouped::of_choices(self.tuner, &is_ignored, 1)?;
        live.fills_rest = false;
        let labels = dense(CubeBackend::int_select(self.labels.clone(), 0, permutation.order.clone()));
        Ok(Self { labels, live: Some((live, permutation)), ..self })
    }

    fn is_ignored(&self) -> CubeTensor {
        CubeBackend::int_equal_elem(self.labels.clone(), i64::from(IGNORED).into(), BoolDType::U32)
    }

    /// The loss, the statistics, and the inverse count of tokens.
    pub fn of_logits(&self, logits: &CubeTensor) -> Result<Vec<CubeTensor>, Reason> {
        self.conclude(&[self.state(logits, 0)?], logits.dtype)
    }

    pub fn logit_gradient(
        &self,
        [logits, statistics, share, gradient]: [&CubeTensor; 4],
    ) -> Result<CubeTensor, Reason> {
        let (factor, statistics) =
            (CubeBackend::float_mul(in_f32(gradient), share.clone()), &dense(statistics.clone()));
        let axes = Axes::tokens(logits.meta.shape());
        let x = axes.operand(logits);
        let task = Task::sweeping(self.tuner, "cross-entropy-backward", Combiner::Sums(0), &axes, &[&x]);
        let (result, ()) =
            task.with_inputs([&self.labels.handle, &statistics.handle, &factor.handle]).run(&|launch, result| {
                let (statistics, factor) = (whole_buffer(statistics), whole_buffer(&factor));
                let sweep =
                    LogitGradientLaunch::new(x.view(), self.targets(0), statistics, factor, result.dense_argument());
                launch.run::<(), (), LogitGradient>((), (), sweep)
            })?;
        Ok(dense_tensor(logits, axes.shape, result, logits.dtype))
    }

    /// Each token's partial state over the classes from `first` on.
    fn state(&self, logits: &CubeTensor, first: usize) -> Result<CubeTensor, Reason> {
        let axes = Axes::tokens(logits.meta.shape());
        let x = axes.operand(logits);
        let live_rows = self.live.as_ref().map(|it| it.0.starts.clone());
        let reduction = RowReduction { live_rows, ..RowReduction::new(CHUNK_COMBINER, x.element, axes.dense(), true) };
        let task = Task::reducing(self.tuner, "cross-entropy", reduction, &[&x]).with_inputs([&self.labels.handle]);
        let (states, ()) = task.with_result([self.tokens, CHUNK_WORDS], Element::F32).run(&|launch, states| {
            let terms = LogitsLaunch::new(x.view(), self.targets(first));
            launch.run::<Logits, KeepChunk, ()>(terms, KeepChunkLaunch::new(states.argument()), ())
        })?;
        Ok(dense_tensor(logits, [CHUNK_WORDS * self.tokens], states, DType::F32))
    }

    fn conclude(&self, states: &[CubeTensor], dtype: DType) -> Result<Vec<CubeTensor>, Reason> {
        let chunks = match states {
            [only] => only.clone(),
            many => CubeBackend::float_cat(many.to_vec(), 0),
        };
        let (element, count) = (super::element(dtype, dtype)?, states.len());
        let reduction = RowReduction::new(Combiner::Sums(2), element, Axes::new(&[self.tokens], [0]).dense(), true);
        let reduction = RowReduction { width: 1, index_range: CHUNK_WORDS * self.tokens * count, ..reduction };
        let task = Task::reducing(self.tuner, "cross-entropy-mean", reduction, &[]).with_inputs([&chunks.handle]);
        let (loss, (statistics, share)) = task.merged_in_order().run(&|launch, loss| {
            let [statistics, share] = [2 * self.tokens, 1].map(|count| self.tuner.rows(1, count, Element::F32));
            let (parts, labels, kept) = (whole_buffer(&chunks), whole_buffer(&self.labels), statistics.argument());
            let terms = TokenLossesLaunch::new(parts, labels, kept, count, self.tokens, self.classes as u32, f32::NAN);
            let mean = MeanLossLaunch::new(loss.argument(), share.argument());
            launch.run::<TokenLosses, MeanLoss, ()>(terms, mean, ())?;
            Ok((statistics.buffer, share.buffer))
        })?;
        Ok(vec![
            dense_tensor(&chunks, [1], loss, dtype),
            dense_tensor(&chunks, [self.tokens, 2], statistics, DType::F32),
            dense_tensor(&chunks, [1], share, DType::F32),
        ])
    }

    fn targets(&self, first: usize) -> TargetsLaunch {
        let floor = (self.smoothing > 0.0).then_some(self.smoothing / self.classes as f32);
        TargetsLaunch::new(whole_buffer(&self.labels), first, floor.into(), 1.0 - self.smoothing)
    }
}

fn in_f32(tensor: &CubeTensor) -> CubeTensor {
    CubeBackend::float_cast(tensor.clone(), FloatDType::F32)
}
