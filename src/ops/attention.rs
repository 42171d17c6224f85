mod composed;

use std::ops::Range;

use burn::backend::ops::FloatTensorOps;
use burn::backend::{Dispatch, DispatchTensor};
use burn::tensor::ops::AttentionModuleOptions;
use burn::tensor::{Bool, DType, Int, Tensor};
use burn_cubecl::CubeBackend;
use burn_cubecl::tensor::CubeTensor;
use serde::{Deserialize, Serialize};

use super::dispatch::{Call, Check, Gradients, Op, Outline, Saved, Slot, Spec, or_panic};
use super::dropout;
use super::offsets::{check_offsets, pieces};
use crate::bridge::attention::{Attending, Mismatch, extents, heads, rounded_fill};
use crate::bridge::layout::dense;
use crate::kernels::attention::{Extents, Pass, ScoreFormula, Scores};
use crate::tune::Tuner;
use crate::{Error, Reason};

/// Burn's `module::attention`, whose memory grows only linearly with the lengths, in the backward pass too.
///
/// `query` is `[batch, heads, queries, size]`. `key` and `value` may have fewer heads, each of which serves consecutive
/// query heads. `mask` and `bias` broadcast to `[batch, heads, queries, keys]`, and `true` hides a key. A query that sees
/// no key gives zeros.
///
/// ```
/// use burn::prelude::*;
/// use burn::tensor::ops::AttentionModuleOptions;
///
/// let device = Device::default();
/// let (query, key) = (Tensor::zeros([1, 1, 2, 1], &device), Tensor::zeros([1, 1, 2, 1], &device));
/// let value = Tensor::from_data([[[[2.0], [4.0]]]], &device);
/// let causal = AttentionModuleOptions { is_causal: true, ..Default::default() };
/// let output = burn_tile::ops::attention(query, key, value, None, None, causal);
/// assert_eq!(output.into_data().iter().collect::<Vec<f32>>(), [2.0, 3.0]);
/// ```
///
/// # Panics
/// Where [`try_attention`] gives an error.
#[track_caller]
pub fn attention(
    query: Tensor<4>,
    key: Tensor<4>,
    value: Tensor<4>,
    mask: Option<Tensor<4, Bool>>,
    bias: Option<Tensor<4>>,
    options: AttentionModuleOptions,
) -> Tensor<4> {
    or_panic(try_attention(query, key, value, mask, bias, options))
}

/// [`attention`], with an error in place of a panic.
///
/// # Errors
/// [`Error::Operands`] if the shapes do not go together, as with heads that do not divide or a mask that does not
/// broadcast. [`Error::Option`] for a scale that is not finite or a softcap that is not positive. Otherwise as
/// [`try_matmul`](super::try_matmul).
pub fn try_attention(
    query: Tensor<4>,
    key: Tensor<4>,
    value: Tensor<4>,
    mask: Option<Tensor<4, Bool>>,
    bias: Option<Tensor<4>>,
    options: AttentionModuleOptions,
) -> Result<Tensor<4>, Error> {
    let masks = mask.into_iter().map(|mask| (mask, f64::NEG_INFINITY)).collect();
    Attend::call([query, key, value], options, Extras { bias, masks, ..Extras::default() })
}

/// Causal [`attention`] in which each query sees only `window` keys, the last of which is its own. The tiles of all other
/// keys are skipped, in the backward pass too.
///
/// ```
/// use burn::prelude::*;
/// use burn::tensor::ops::AttentionModuleOptions;
///
/// let device = Device::default();
/// let (zeros, value) = (Tensor::zeros([1, 1, 3, 1], &device), Tensor::from_data([[[[2.0], [4.0], [8.0]]]], &device));
/// let causal = AttentionModuleOptions { is_causal: true, ..Default::default() };
/// let output = burn_tile::ops::sliding_attention(zeros.clone(), zeros, value, 2, causal)?;
/// assert_eq!(output.into_data().iter().collect::<Vec<f32>>(), [2.0, 3.0, 6.0]);
/// # Ok::<(), burn_tile::Error>(())
/// ```
///
/// # Errors
/// [`Error::Option`] if the window is empty or the options are not causal, and otherwise as [`try_attention`].
pub fn sliding_attention(
    query: Tensor<4>,
    key: Tensor<4>,
    value: Tensor<4>,
    window: usize,
    options: AttentionModuleOptions,
) -> Result<Tensor<4>, Error> {
    Attend::call([query, key, value], options, Extras { window: Some(window), ..Extras::default() })
}

/// [`attention`] of sequences that lie end to end, with no work for padding. Each attends to itself alone.
///
/// The operands and the result are `[tokens, heads, size]`, and sequence `i` is the tokens `offsets[i]..offsets[i + 1]`.
///
/// ```
/// use burn::prelude::*;
///
/// let device = Device::default();
/// let (zeros, value) = (Tensor::zeros([3, 1, 1], &device), Tensor::from_data([[[2.0]], [[4.0]], [[9.0]]], &device));
/// let output = burn_tile::ops::varlen_attention(zeros.clone(), zeros, value, &[0, 2, 3], Default::default())?;
/// assert_eq!(output.into_data().iter().collect::<Vec<f32>>(), [3.0, 3.0, 9.0]);
/// # Ok::<(), burn_tile::Error>(())
/// ```
///
/// # Errors
/// [`Error::Shape`] unless the offsets go from 0 to the number of tokens and never fall, and otherwise as
/// [`try_attention`].
pub fn varlen_attention(
    query: Tensor<3>,
    key: Tensor<3>,
    value: Tensor<3>,
    offsets: &[usize],
    options: AttentionModuleOptions,
) -> Result<Tensor<3>, Error> {
    end_to_end([query, key, value], offsets, None, options)
}

/// [`sliding_attention`] of sequences that lie end to end, as [`varlen_attention`] takes them.
///
/// # Errors
/// Those of both.
pub fn varlen_sliding_attention(
    query: Tensor<3>,
    key: Tensor<3>,
    value: Tensor<3>,
    offsets: &[usize],
    window: usize,
    options: AttentionModuleOptions,
) -> Result<Tensor<3>, Error> {
    end_to_end([query, key, value], offsets, Some(window), options)
}

fn end_to_end(
    operands: [Tensor<3>; 3],
    offsets: &[usize],
    window: Option<usize>,
    options: AttentionModuleOptions,
) -> Result<Tensor<3>, Error> {
    // `unsqueeze` would take an extent of 0 for "unchanged".
    let batch_of_one = |it: Tensor<3>| {
        let [tokens, heads, size] = it.dims();
        Tensor::<4>::from_dispatch(Dispatch::float_reshape(it.into_dispatch(), [1, tokens, heads, size].into()))
    };
    let operands = operands.map(|it| batch_of_one(it).swap_dims(1, 2));
    let output =
        Attend::call(operands, options, Extras { offsets: Some(offsets.to_vec()), window, ..Extras::default() })?;
    Ok(output.swap_dims(1, 2).squeeze_dim(0))
}

/// What an attention may take besides its three operands.
#[derive(Default)]
pub(crate) struct Extras {
    pub bias: Option<Tensor<4>>,
    /// Each with the score that it gives.
    pub masks: Vec<(Tensor<4, Bool>, f64)>,
    /// See [`Scores::spans`].
    pub spans: Option<Tensor<1, Int>>,
    /// Those of sequences that lie end to end in one batch entry.
    pub offsets: Option<Vec<usize>>,
    /// See [`Scores::window`].
    pub window: Option<usize>,
    pub dropout: Option<f64>,
    pub is_quiet: bool,
    /// Whether a row of -inf gives NaN, as under Burn's `softmax`.
    pub keeps_nan: bool,
}

/// Takes the query, the key and the value, and then those of these that it has: a bias, masks, spans, a seed.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(tag = "op")]
pub(crate) struct Attend {
    pub(super) options: AttentionModuleOptions,
    pub(super) has_bias: bool,
    /// As bits, since JSON has no infinity.
    pub(super) fills: Vec<u32>,
    pub(super) has_spans: bool,
    pub(super) offsets: Option<Vec<usize>>,
    pub(super) window: Option<usize>,
    pub(super) dropout: Option<f64>,
    pub(super) is_quiet: bool,
    pub(super) keeps_nan: bool,
}

impl Attend {
    pub fn call(operands: [Tensor<4>; 3], options: AttentionModuleOptions, extras: Extras) -> Result<Tensor<4>, Error> {
        let ([query, key, value], Extras { bias, masks, spans, offsets, window, dropout, is_quiet, keeps_nan }) =
            (operands, extras);
        let (device, [batch, ..]) = (query.device(), query.dims());
        let fills = masks.iter().map(|(_, fill)| rounded_fill(*fill, query.dtype()).to_bits()).collect();
        let op = Self {
            options,
            has_bias: bias.is_some(),
            fills,
            has_spans: spans.is_some(),
            offsets,
            window,
            dropout,
            is_quiet,
            keeps_nan,
        };
        // Burn's own backward pass then sums over the batch.
        let [key, value] = [key, value].map(|it| match it.dims() {
            [1, heads, keys, size] if batch > 1 && heads * keys * size > 0 => it.expand([batch, heads, keys, size]),
            _ => it,
        });
        let seed = dropout.map(|_| dropout::seed(&device));
        let floats = [query, key, value].into_iter().chain(bias).map(Tensor::into_dispatch);
        let masks = masks.into_iter().map(|(mask, _)| mask.into_dispatch());
        let inputs = floats.chain(masks).chain(spans.map(Tensor::into_dispatch)).chain(seed);
        Self::in_pieces(Call::new(op, inputs)?)
    }

    /// Runs `whole`, in [`pieces`] if its sequences are very unequal. It has passed its check, so any offsets fit the
    /// tokens, and only a seed can then follow the three operands.
    fn in_pieces(whole: Call<Self>) -> Result<Tensor<4>, Error> {
        let pieces = whole.op().offsets.as_deref().map(pieces).unwrap_or_default();
        if pieces.len() < 2 {
            return Ok(whole.result());
        }
        let operands = [0, 1, 2].map(|nth| Tensor::<4>::from_dispatch(whole.inputs()[nth].clone()));
        // Pieces that shared a seed would drop the same weights, so only the first takes that of the whole.
        let mut unused_seed = whole.inputs().get(3).cloned();
        let alone = |(tokens, offsets): (Range<usize>, Vec<usize>)| {
            let op = Self { offsets: Some(offsets), ..whole.op().clone() };
            let own = operands.clone().map(|it| it.slice_dim(2, tokens.clone()).into_dispatch());
            let seed = unused_seed.take().or_else(|| op.dropout.map(|_| dropout::seed(&operands[0].device())));
            Ok(Call::new(op, own.into_iter().chain(seed))?.result())
        };
        Ok(Tensor::cat(pieces.into_iter().map(alone).collect::<Result<_, Error>>()?, 2))
    }

    fn scale(&self, key_size: usize) -> f64 {
        self.options.scale.unwrap_or(1.0 / (key_size.max(1) as f64).sqrt())
    }

    fn on_tiles<'a>(&self, tuner: &'a Tuner, inputs: &'a [CubeTensor]) -> Result<Attending<'a>, Reason> {
        let (operands, mut rest) = ([0, 1, 2].map(|nth| &inputs[nth]), inputs[3..].iter());
        let extents = extents(operands.map(|it| it.meta.shape().dims())).map_err(|it| Reason::Invalid(it.0.into()))?;
        let bias = self.has_bias.then(|| rest.next()).flatten().map(heads);
        let masks = self.fills.iter().zip(&mut rest).map(|(fill, mask)| (heads(mask), f32::from_bits(*fill))).collect();
        let scores = Scores {
            scale: self.scale(extents.key_size) as f32,
            formula: ScoreFormula::usual(&extents, self.options.softcap.map(|it| it as f32), bias, masks),
            is_causal: self.options.is_causal,
            window: self.window,
            spans: self.has_spans.then(|| rest.next()).flatten().map(|it| dense(it.clone()).handle),
            offsets: None,
            is_quiet: self.is_quiet,
            empty_row: if self.keeps_nan { f32::NAN } else { 0.0 },
            dropout: dropout::on_tiles(self.dropout, rest.next()),
        };
        let attending = Attending::new(tuner, extents, operands, scores)?;
        self.sequences().iter().try_fold(attending, |it, offsets| it.of_sequences(offsets))
    }

    /// The offsets of those that are not empty.
    fn sequences(&self) -> Option<Vec<usize>> {
        let mut offsets = self.offsets.clone()?;
        offsets.dedup();
        Some(offsets)
    }
}

impl Op for Attend {
    fn name(&self) -> &'static str {
        "attention"
    }

    fn check(&self, inputs: &mut Check<'_>) -> Result<Outline, Error> {
        let operands = [inputs.of_rank(4, "query")?, inputs.of_rank(4, "key")?, inputs.of_rank(4, "value")?];
        let found = extents(operands.each_ref().map(|it| std::array::from_fn(|dim| it.shape[dim])));
        let extents: Extents =
            found.map_err(|Mismatch(cause, [a, b])| inputs.mismatch(cause, &operands[a], &operands[b]))?;
        let [query, others @ ..] = &operands;
        others.iter().try_for_each(|it| {
            inputs.require(it.shape[0] == extents.batch || it.shape.contains(&0), "the batches differ", query, it)
        })?;
        let bias = self.has_bias.then(|| inputs.tensor("bias")).transpose()?.map(|it| ("bias", it));
        let masks = self.fills.iter().map(|_| Ok(("mask", inputs.mask("mask")?))).collect::<Result<Vec<_>, Error>>()?;
        for (name, it) in bias.iter().chain(&masks) {
            let scores = extents.query_shape(extents.keys);
            inputs.shape(extents.admits(it.shape), || {
                format!("the {name} is {:?}, which does not broadcast to the scores, {scores:?}", it.shape)
            })?;
        }
        masks.iter().try_for_each(|(_, it)| {
            inputs.require(it.dtype == masks[0].1.dtype, "the types differ", &masks[0].1, it)
        })?;
        inputs.option(masks.len() <= 2, || format!("{} masks are too many", masks.len()))?;
        if self.has_spans {
            let (spans, count) = (inputs.indices("spans")?, 2 * extents.batch);
            inputs.shape(spans.shape == [count], || format!("spans is {:?}, not [{count}]", spans.shape))?;
        }
        dropout::check(inputs, self.dropout)?;
        inputs.option(self.window != Some(0), || "the window is empty".into())?;
        inputs.option(self.window.is_none() || self.options.is_causal, || "a window needs `is_causal`".into())?;
        if let Some(offsets) = &self.offsets {
            let is_plain = extents.batch == 1 && bias.is_none() && masks.is_empty() && !self.has_spans;
            inputs.option(is_plain, || "sequences that lie end to end take no batch, bias or mask".into())?;
            inputs.require(extents.queries == extents.keys, "the tokens differ", query, &others[0])?;
            check_offsets(offsets, extents.queries).map_err(|cause| inputs.bad_shape(cause))?;
        }
        if let Err(reason) = extents.is_served() {
            inputs.decline(reason);
        }
        let padded = self.sequences().map_or(extents, |it| extents.of_sequences(&it));
        let (scale, softcap) = (self.scale(extents.key_size) as f32, self.options.softcap.unwrap_or(1.0) as f32);
        inputs.option(scale.is_finite(), || format!("the scale is {scale}, and must be finite"))?;
        inputs.option(softcap > 0.0 && softcap.is_finite(), || {
            format!("the softcap is {softcap}, and must be positive and finite")
        })?;
        Ok(Outline {
            results: vec![Spec::new(extents.query_shape(extents.value_size), query.dtype)],
            intermediates: vec![Spec::new(padded.query_shape(2), DType::F32)],
            space: extents.space(Pass::Forward),
        })
    }

    fn forward(&self, tuner: &Tuner, inputs: Vec<CubeTensor>, _: bool) -> Result<Vec<CubeTensor>, Reason> {
        Ok(self.on_tiles(tuner, &inputs)?.forward(None)?.into())
    }

    fn compose<const D: usize>(&self, inputs: Vec<DispatchTensor>) -> Vec<DispatchTensor> {
        vec![self.composed(inputs).into_dispatch()]
    }

    fn saves(&self, _: Slot, _: &[bool]) -> bool {
        true
    }

    fn gradients(&self, tuner: &Tuner, saved: Saved<CubeTensor>) -> Result<Gradients<CubeTensor>, Reason> {
        let inputs =
            (0..saved.specs.len()).map(|nth| saved.get(Slot::Input(nth)).cloned()).collect::<Result<Vec<_>, _>>()?;
        let (output, is_wanted) = (saved.get(Slot::Result(0))?, |nth: usize| saved.wanted.get(nth) == Some(&true));
        if output.meta.num_elements() == 0 || inputs[1].meta.num_elements() == 0 {
            let zeros =
                |it: &CubeTensor| CubeBackend::float_zeros(it.meta.shape().clone(), &it.device, output.dtype.into());
            return Ok(inputs.iter().enumerate().map(|(nth, it)| is_wanted(nth).then(|| zeros(it))).collect());
        }
        let attending = self.on_tiles(tuner, &inputs)?;
        let upstream = attending.upstream([output, saved.get(Slot::Intermediate(0))?], saved.gradient()?)?;
        let bias = (self.has_bias && is_wanted(3)).then(|| inputs[3].meta.shape().dims());
        let of_queries =
            (is_wanted(0) || bias.is_some()).then(|| attending.query_gradient(&upstream, bias)).transpose()?;
        let of_keys = (is_wanted(1) || is_wanted(2)).then(|| attending.key_gradients(&upstream)).transpose()?;
        let ((for_query, for_bias), (for_key, for_value)) = (of_queries.unzip(), of_keys.map(<(_, _)>::from).unzip());
        Ok(vec![for_query, for_key, for_value, for_bias.flatten()])
    }
}
