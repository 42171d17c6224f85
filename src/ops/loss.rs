use burn::backend::DispatchTensor;
use burn::backend::ops::FloatTensorOps;
use burn::tensor::activation::log_softmax;
use burn::tensor::{DType, Int, Shape, Tensor, module};
use burn_cubecl::CubeBackend;
use burn_cubecl::tensor::CubeTensor;
use serde::{Deserialize, Serialize};

use super::dispatch::{Call, Check, Gradients, Named, Op, Outline, Saved, Slot, Spec, or_panic, swept};
use super::linear::check_layer;
use crate::bridge::loss::{CHUNK_GRAIN, Head, Loss};
use crate::kernels::loss::IGNORED;
use crate::tile::Space;
use crate::tune::Tuner;
use crate::{Error, Reason};

/// What [`cross_entropy_with`] and [`linear_cross_entropy_with`] take beyond their tensors.
///
/// ```
/// let options = burn_tile::ops::LossOptions::default().with_ignored(-100).with_smoothing(0.1);
/// ```
#[derive(Clone, Debug, Default, PartialEq)]
pub struct LossOptions {
    ignored: Vec<i64>,
    smoothing: f32,
}

impl LossOptions {
    /// Leaves tokens with this target out of the mean. Call it once for each such target. With no
    /// token left, the loss and its gradients are zero.
    #[must_use]
    pub fn with_ignored(mut self, target: i64) -> Self {
        self.ignored.push(target);
        self
    }

    /// Spreads this share of each target, from 0 to 1, evenly over all classes.
    #[must_use]
    pub fn with_smoothing(self, smoothing: f32) -> Self {
        Self { smoothing, ..self }
    }

    /// The targets as i32, with every ignored one as [`IGNORED`], and every bad one as -1 or `classes`.
    fn labels(&self, targets: Tensor<1, Int>, classes: usize) -> DispatchTensor {
        let (is_wide, is_unsigned) = (targets.dtype().size() > 4, targets.dtype() == DType::U32);
        let targets = targets.cast(if is_wide { DType::I64 } else { DType::I32 });
        let labels = targets.clone().clamp(-1, classes.min(i32::MAX as usize) as i64).cast(DType::I32);
        // Each ignored target as the cast above leaves it, if these targets can hold it at all.
        let possible = self.ignored.iter().filter_map(|&target| match (is_wide, is_unsigned) {
            (true, _) => Some(target),
            (false, true) => u32::try_from(target).ok().map(|it| it.cast_signed().into()),
            (false, false) => i32::try_from(target).ok().map(i64::from),
        });
        possible
            .fold(labels, |labels, target| labels.mask_fill(targets.clone().equal_scalar(target), IGNORED))
            .into_dispatch()
    }

    fn loss(&self) -> CrossEntropy {
        CrossEntropy { smoothing: self.smoothing, ignores: !self.ignored.is_empty() }
    }
}

/// The mean cross-entropy of `logits [tokens, classes]` against `targets [tokens]`.
///
/// A target outside the classes makes the loss and that token's gradient NaN. Nothing waits for the device.
///
/// # Panics
/// Where [`cross_entropy_with`] gives an error.
#[track_caller]
pub fn cross_entropy(logits: Tensor<2>, targets: Tensor<1, Int>) -> Tensor<1> {
    or_panic(cross_entropy_with(logits, targets, &LossOptions::default()))
}

/// [`cross_entropy`] with ignored targets or label smoothing.
///
/// # Errors
/// [`Error::Operands`] unless there is one target a token and at least one class, [`Error::Option`] for
/// a smoothing outside 0 to 1, and otherwise as [`try_matmul`](super::try_matmul).
pub fn cross_entropy_with(
    logits: Tensor<2>,
    targets: Tensor<1, Int>,
    options: &LossOptions,
) -> Result<Tensor<1>, Error> {
    let labels = options.labels(targets, logits.dims()[1]);
    Ok(Tensor::from_dispatch(Call::new(options.loss(), [logits.into_dispatch(), labels])?.results::<2>().remove(0)))
}

/// The [`cross_entropy`] of `hidden [tokens, features] @ weight [features, classes]`, without ever holding
/// those logits: each pass makes them again, a sixteenth of the classes at a time.
///
/// ```
/// use burn::prelude::*;
///
/// let device = Device::default().autodiff();
/// let weight = Tensor::<2>::zeros([8, 1000], &device).require_grad();
/// let targets = Tensor::from_data([3, 999], &device);
/// let loss = burn_tile::ops::linear_cross_entropy(Tensor::ones([2, 8], &device), weight.clone(), targets);
/// assert_eq!(weight.grad(&loss.backward()).unwrap().dims(), [8, 1000]);
/// assert!((loss.into_scalar::<f32>() - 1000f32.ln()).abs() < 1e-4);
/// ```
///
/// # Panics
/// Where [`linear_cross_entropy_with`] gives an error.
#[track_caller]
pub fn linear_cross_entropy(hidden: Tensor<2>, weight: Tensor<2>, targets: Tensor<1, Int>) -> Tensor<1> {
    or_panic(linear_cross_entropy_with(hidden, weight, None, targets, &LossOptions::default()))
}

/// [`linear_cross_entropy`] with a bias, ignored targets or label smoothing.
///
/// # Errors
/// Those of [`linear_with`](super::linear_with) and [`cross_entropy_with`].
pub fn linear_cross_entropy_with(
    hidden: Tensor<2>,
    weight: Tensor<2>,
    bias: Option<Tensor<1>>,
    targets: Tensor<1, Int>,
    options: &LossOptions,
) -> Result<Tensor<1>, Error> {
    let (op, labels) =
        (LinearCrossEntropy { loss: options.loss(), is_sharded: false }, options.labels(targets, weight.dims()[1]));
    let inputs = [hidden, weight].map(Tensor::into_dispatch).into_iter().chain(bias.map(Tensor::into_dispatch));
    Ok(Tensor::from_dispatch(Call::new(op, inputs.chain([labels]))?.results::<2>().remove(0)))
}

/// [`linear_cross_entropy_with`] for a weight that is cut into `shards` along its classes, in order, as one must
/// be that passes the device's largest buffer. Each is `[features, its classes]`, and none is copied.
///
/// ```
/// use burn::prelude::*;
/// use burn_tile::ops::{self, LossOptions};
///
/// let device = Device::default();
/// let shards = [600, 400].map(|classes| Tensor::zeros([8, classes], &device));
/// let (hidden, targets) = (Tensor::ones([2, 8], &device), Tensor::from_data([3, 999], &device));
/// let loss = ops::sharded_linear_cross_entropy(hidden, &shards, targets, &LossOptions::default())?;
/// assert!((loss.into_scalar::<f32>() - 1000f32.ln()).abs() < 1e-4);
/// # Ok::<(), burn_tile::Error>(())
/// ```
///
/// # Errors
/// Those of [`linear_cross_entropy_with`] for each shard, and [`Error::Shape`] if there is none.
pub fn sharded_linear_cross_entropy(
    hidden: Tensor<2>,
    shards: &[Tensor<2>],
    targets: Tensor<1, Int>,
    options: &LossOptions,
) -> Result<Tensor<1>, Error> {
    let op = LinearCrossEntropy { loss: options.loss(), is_sharded: true };
    let labels = options.labels(targets, shards.iter().map(|it| it.dims()[1]).sum());
    let inputs = [hidden].into_iter().chain(shards.iter().cloned()).map(Tensor::into_dispatch);
    Ok(Tensor::from_dispatch(Call::new(op, inputs.chain([labels]))?.results::<2>().remove(0)))
}

/// Takes the logits and the labels. Its intermediates are each token's statistics, and one token's share of the mean.
#[derive(Debug, Serialize, Deserialize)]
#[serde(tag = "op")]
pub(super) struct CrossEntropy {
    pub smoothing: f32,
    /// Whether any label may be [`IGNORED`].
    pub ignores: bool,
}

impl CrossEntropy {
    /// Takes the labels. `classes` has them as its columns.
    fn outline(
        &self,
        inputs: &mut Check<'_>,
        [tokens, classes]: [&Named<'_>; 2],
        space: Space,
    ) -> Result<Outline, Error> {
        let targets = inputs.indices("targets")?;
        inputs.require(tokens.shape[0] == targets.shape[0], "there is not one target a token", tokens, &targets)?;
        inputs.require(classes.shape[1] > 0, "there are no classes", classes, &targets)?;
        inputs.option((0.0..=1.0).contains(&self.smoothing), || {
            format!("smoothing is {}, not from 0 to 1", self.smoothing)
        })?;
        let intermediates = vec![Spec::new([tokens.shape[0], 2], DType::F32), Spec::new([1], DType::F32)];
        Ok(Outline {
            results: vec![Spec::new([1], if classes.dtype == DType::F32 { DType::F32 } else { tokens.dtype })],
            intermediates,
            space,
        })
    }

    fn on_burn(&self, logits: Tensor<2>, labels: Tensor<1, Int>) -> Tensor<1> {
        let ([tokens, classes], dtype) = (logits.dims(), logits.dtype());
        let wide = if dtype == DType::F64 { dtype } else { DType::F32 };
        let labels: Tensor<2, Int> = labels.reshape(Shape::new([tokens, 1]));
        let (is_ignored, inside) = (labels.clone().equal_scalar(IGNORED), labels.clone().clamp(0, classes as i64 - 1));
        let counted = is_ignored.clone().bool_not().float().cast(wide);
        let poison =
            counted.ones_like().mask_fill(labels.not_equal(inside.clone()), f32::NAN).mask_fill(is_ignored.clone(), 0);

        // The backward pass would multiply an ignored token's NaN by 0.
        let logits = match self.ignores {
            false => logits,
            true => logits.mask_fill(is_ignored.clone().expand(Shape::new([tokens, classes])), 0),
        };
        let logarithms = log_softmax(logits.cast(wide), 1);
        let mut expected = logarithms.clone().gather(1, inside);
        if self.smoothing > 0.0 {
            expected = expected * (1.0 - self.smoothing) + logarithms.mean_dim(1) * self.smoothing;
        }
        ((expected.neg() * poison).mask_fill(is_ignored, 0).sum() / counted.sum().clamp_min(1)).cast(dtype)
    }
}

impl Op for CrossEntropy {
    fn name(&self) -> &'static str {
        "cross_entropy"
    }

    fn check(&self, inputs: &mut Check<'_>) -> Result<Outline, Error> {
        let logits = inputs.of_rank(2, "logits")?;
        self.outline(inputs, [&logits; 2], swept(logits.shape, 1))
    }

    fn forward(&self, tuner: &Tuner, inputs: Vec<CubeTensor>, _: bool) -> Result<Vec<CubeTensor>, Reason> {
        Loss::new(tuner, &inputs[1], inputs[0].meta.shape()[1], self.smoothing).of_logits(&inputs[0])
    }

    fn compose<const D: usize>(&self, mut inputs: Vec<DispatchTensor>) -> Vec<DispatchTensor> {
        let (logits, labels) = (Tensor::from_dispatch(inputs.remove(0)), Tensor::from_dispatch(inputs.remove(0)));
        vec![self.on_burn(logits, labels).into_dispatch()]
    }

    fn gradients(&self, tuner: &Tuner, saved: Saved<CubeTensor>) -> Result<Gradients<CubeTensor>, Reason> {
        let (logits, [statistics, share, upstream]) = (saved.get(Slot::Input(0))?, of_the_mean(&saved)?);
        let loss = Loss::new(tuner, saved.get(Slot::Input(1))?, logits.meta.shape()[1], self.smoothing);
        Ok(vec![Some(loss.logit_gradient([logits, statistics, share, upstream])?)])
    }
}

fn of_the_mean(saved: &Saved<CubeTensor>) -> Result<[&CubeTensor; 3], Reason> {
    Ok([saved.get(Slot::Intermediate(0))?, saved.get(Slot::Intermediate(1))?, saved.gradient()?])
}

/// Takes the hidden states, then a weight and any bias or else the shards of a weight, and last the labels.
#[derive(Debug, Serialize, Deserialize)]
#[serde(tag = "op")]
pub(super) struct LinearCrossEntropy {
    pub loss: CrossEntropy,
    pub is_sharded: bool,
}

impl LinearCrossEntropy {
    fn heads<'a>(&self, tuner: &'a Tuner, inputs: &[&'a CubeTensor]) -> Result<(Loss<'a>, Vec<Head<'a>>), Reason> {
        let [hidden, layer @ .., labels] = inputs else { unreachable!("the inputs were checked") };
        let (weights, bias) = layer.split_at(if self.is_sharded { layer.len() } else { 1 });
        let mut classes = 0;
        let head = |weight: &&'a CubeTensor| {
            let first = classes;
            classes += weight.meta.shape()[1];
            Head::new(hidden, weight, bias.first().copied(), first)
        };
        let heads = weights.iter().map(head).collect();
        let loss = Loss::new(tuner, labels, classes, self.loss.smoothing);
        Ok((if self.loss.ignores { loss.skipping_ignored()? } else { loss }, heads))
    }
}

impl Op for LinearCrossEntropy {
    fn name(&self) -> &'static str {
        if self.is_sharded { "sharded_linear_cross_entropy" } else { "linear_cross_entropy" }
    }

    fn check(&self, inputs: &mut Check<'_>) -> Result<Outline, Error> {
        let hidden = inputs.of_rank(2, "hidden")?;
        inputs.shape(inputs.floats_left() > 0, || "there are no shards".into())?;
        let weights = match self.is_sharded {
            true => (0..inputs.floats_left()).map(|_| inputs.parameter(2, "a shard")).collect::<Result<_, _>>()?,
            false => vec![inputs.parameter(2, "weight")?],
        };
        let mut space = Space { batch: 1, m: hidden.shape[0], n: 0, k: hidden.shape[1] };
        for weight in &weights {
            space.n = CHUNK_GRAIN.min(space.n + check_layer(inputs, &hidden, weight)?.n);
            inputs.require(!self.is_sharded || weight.shape[1] > 0, "a shard is empty", &hidden, weight)?;
        }
        self.loss.outline(inputs, [&hidden, &weights[0]], space)
    }

    fn forward(&self, tuner: &Tuner, inputs: Vec<CubeTensor>, _: bool) -> Result<Vec<CubeTensor>, Reason> {
        let (loss, heads) = self.heads(tuner, &inputs.iter().collect::<Vec<_>>())?;
        loss.of_heads(&heads)
    }

    fn compose<const D: usize>(&self, mut inputs: Vec<DispatchTensor>) -> Vec<DispatchTensor> {
        let (labels, hidden) = (inputs.remove(inputs.len() - 1), Tensor::<2>::from_dispatch(inputs.remove(0)));
        let bias = (!self.is_sharded && inputs.len() == 2).then(|| Tensor::from_dispatch(inputs.remove(1)));
        let mut logits: Vec<_> = inputs
            .into_iter()
            .map(|it| module::linear(hidden.clone(), Tensor::from_dispatch(it), bias.clone()))
            .collect();
        let logits = if logits.len() == 1 { logits.remove(0) } else { Tensor::cat(logits, 1) };
        vec![self.loss.on_burn(logits, Tensor::from_dispatch(labels)).into_dispatch()]
    }

    fn gradients(&self, tuner: &Tuner, saved: Saved<CubeTensor>) -> Result<Gradients<CubeTensor>, Reason> {
        let inputs = (0..saved.specs.len()).map(|nth| saved.get(Slot::Input(nth))).collect::<Result<Vec<_>, _>>()?;
        let ((loss, heads), wanted) = (self.heads(tuner, &inputs)?, &saved.wanted);
        let mut gradients = vec![None; inputs.len()];
        for (weight, head) in (1..).zip(&heads) {
            let wants_bias = !self.is_sharded && inputs.len() == 4 && wanted[2];
            let [for_hidden, for_weight, for_bias] =
                loss.head_gradients(head, of_the_mean(&saved)?, [wanted[0], wanted[weight], wants_bias])?;
            gradients[0] = gradients[0].take().into_iter().chain(for_hidden).reduce(CubeBackend::float_add);
            (gradients[weight], gradients[weight + 1]) = (for_weight, for_bias);
        }
        Ok(gradients)
    }
}
