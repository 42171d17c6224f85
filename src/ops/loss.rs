use burn::tensor::activation::log_softmax;
use burn::tensor::{DType, Int, Shape, Tensor, module};

use super::call::Call;
use super::call_backend::call;
use super::check::{Check, Named, named, or_panic, swept};
use super::linear::check_layer;
use crate::Error;
use crate::bridge::loss::CHUNK_GRAIN;
use crate::kernels::loss::IGNORED;
use crate::tile::Space;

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
    fn labels(
        &self,
        check: Check,
        [tokens, classes]: [&Named; 2],
        targets: Tensor<1, Int>,
    ) -> Result<Tensor<1, Int>, Error> {
        let described = named("targets", &targets);
        check.alike(tokens, &described)?;
        check.require(tokens.shape[0] == described.shape[0], "there is not one target a token", tokens, &described)?;
        check.require(classes.shape[1] > 0, "there are no classes", classes, &described)?;
        if !(0.0..=1.0).contains(&self.smoothing) {
            return Err(Error::Option {
                operation: check.0,
                cause: format!("smoothing is {}, not from 0 to 1", self.smoothing),
            });
        }
        let (is_wide, is_unsigned) = (targets.dtype().size() > 4, targets.dtype() == DType::U32);
        let targets = targets.cast(if is_wide { DType::I64 } else { DType::I32 });
        let labels = targets.clone().clamp(-1, classes.shape[1].min(i32::MAX as usize) as i64).cast(DType::I32);
        // Each ignored target as the cast above leaves it, if these targets can hold it at all.
        let possible = self.ignored.iter().filter_map(|&target| match (is_wide, is_unsigned) {
            (true, _) => Some(target),
            (false, true) => u32::try_from(target).ok().map(|it| it.cast_signed().into()),
            (false, false) => i32::try_from(target).ok().map(i64::from),
        });
        Ok(possible.fold(labels, |labels, target| labels.mask_fill(targets.clone().equal_scalar(target), IGNORED)))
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
        let logits = match self.ignored.is_empty() {
            true => logits,
            false => logits.mask_fill(is_ignored.clone().expand(Shape::new([tokens, classes])), 0),
        };
        let logarithms = log_softmax(logits.cast(wide), 1);
        let mut expected = logarithms.clone().gather(1, inside);
        if self.smoothing > 0.0 {
            expected = expected * (1.0 - self.smoothing) + logarithms.mean_dim(1) * self.smoothing;
        }
        ((expected.neg() * poison).mask_fill(is_ignored, 0).sum() / counted.sum().clamp_min(1)).cast(dtype)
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
    let (check, operand) = (Check("cross_entropy"), named("logits", &logits));
    let labels = options.labels(check, [&operand; 2], targets)?;
    if !check.serves([&operand], swept(&operand.shape, 1))? {
        return Ok(options.on_burn(logits, labels));
    }
    Ok(call(Call::CrossEntropy { smoothing: options.smoothing }, vec![logits.into_dispatch()], Some(labels)).remove(0))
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
    let check = Check("linear_cross_entropy");
    let (operands, space) = check_layer(check, named("hidden", &hidden), named("weight", &weight), bias.as_ref())?;
    check.require(space.k > 0, "there are no features", &operands[0], &operands[1])?;
    let labels = options.labels(check, [&operands[0], &operands[1]], targets)?;
    if !check.serves(&operands, Space { n: space.n.min(CHUNK_GRAIN), ..space })? {
        return Ok(options.on_burn(module::linear(hidden, weight, bias), labels));
    }
    let inputs = [hidden, weight].map(Tensor::into_dispatch).into_iter().chain(bias.map(Tensor::into_dispatch));
    Ok(call(Call::Head { smoothing: options.smoothing }, inputs.collect(), Some(labels)).remove(0))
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
    let (check, input) = (Check("sharded_linear_cross_entropy"), named("hidden", &hidden));
    let described: Vec<Named> = shards.iter().map(|shard| named("a shard", shard)).collect();
    for shard in &described {
        check.alike(&input, shard)?;
        check.require(input.shape[1] == shard.shape[0], "the inner dimensions differ", &input, shard)?;
        check.require(!shard.shape.contains(&0), "a shard is empty", &input, shard)?;
    }
    let first = shards.first().ok_or(Error::Shape { operation: check.0, cause: "there are no shards".into() })?;
    let ([m, k], mut whole) = (hidden.dims(), named("the weight", first));
    whole.shape[1] = described.iter().map(|shard| shard.shape[1]).sum();
    let labels = options.labels(check, [&input, &whole], targets)?;
    let space = Space { batch: 1, m, n: whole.shape[1].min(CHUNK_GRAIN), k };
    if !check.serves([&input].into_iter().chain(&described), space)? {
        let logits = shards.iter().map(|shard| module::linear(hidden.clone(), shard.clone(), None));
        return Ok(options.on_burn(Tensor::cat(logits.collect(), 1), labels));
    }
    let inputs = [hidden].into_iter().chain(shards.iter().cloned()).map(Tensor::into_dispatch);
    Ok(call(Call::ShardedHead { smoothing: options.smoothing }, inputs.collect(), Some(labels)).remove(0))
}
