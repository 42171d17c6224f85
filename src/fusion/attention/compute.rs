//! Runs what the pattern found, now that sizes, strides and scalars are known.

use burn::backend::DType;
use burn::backend::ops::attention::attention_fallback;
use burn::backend::ops::{AttentionModuleOptions, FloatTensorOps, ModuleOps};
use burn_cubecl::CubeBackend;
use burn_cubecl::kernel::untile;
use burn_cubecl::tensor::CubeTensor;
use burn_ir::{OperationIr, ScalarIr, TensorIr};
use burn_std::Metadata;

use super::pattern::{Factor, Found, Source};
use crate::Reason;
use crate::bridge::attention::{Attending, Mismatch, extents, heads, rounded_fill};
use crate::bridge::layout::readable;
use crate::bridge::{element, record_unplanned};
use crate::fusion::context::{Outcome, peek, scalar};
use crate::fusion::segment::Context;
use crate::kernels::attention::{Extents, Scores};
use crate::tile::{IS_NATIVE, Refusal, Rows};
use crate::tune::{self, Rival, Tuner};

/// All of rank 4.
struct Tensors {
    operands: [CubeTensor; 3],
    bias: Option<CubeTensor>,
    masks: Vec<CubeTensor>,
}

impl Tensors {
    fn of(found: &Found, context: &Context) -> Option<Self> {
        let view = |Source { tensor, dimensions }: &Source| {
            let mut tensor = Some(peek(context, tensor)?).filter(|it| it.qparams.is_none()).map(untile)?;
            let pick = |all: &[usize], of_one_batch: usize| {
                let mut picked: Vec<usize> = dimensions.iter().map(|&dim| all[dim]).collect();
                picked.splice(0..0, vec![of_one_batch; 4 - dimensions.len()]);
                picked
            };
            *tensor.meta = Metadata::new(pick(tensor.meta.shape(), 1), pick(tensor.meta.strides(), 1));
            Some(tensor)
        };
        let whole = |it: &TensorIr| view(&Source { tensor: it.clone(), dimensions: (0..it.shape.rank()).collect() });
        Some(Self {
            operands: found.operands.iter().map(view).collect::<Option<Vec<_>>>()?.try_into().ok()?,
            bias: found.bias.as_ref().map_or(Some(None), |it| whole(it).map(Some))?,
            masks: found.masks.iter().map(|it| whole(&it.0)).collect::<Option<_>>()?,
        })
    }

    fn shapes(&self) -> [[usize; 4]; 3] {
        self.operands.each_ref().map(|it| it.meta.shape().dims())
    }

    /// Or what is wrong with the shapes.
    fn extents(&self) -> Result<Extents, String> {
        let (names, shapes) = (["query", "key", "value"], self.shapes());
        let describe = |Mismatch(cause, [a, b])| {
            format!("{cause}: {} is {:?}, and {} is {:?}", names[a], shapes[a], names[b], shapes[b])
        };
        let extents = extents(shapes).map_err(describe)?;
        let others = self.bias.iter().map(|it| ("bias", it)).chain(self.masks.iter().map(|it| ("mask", it)));
        match others.map(|(name, it)| (name, it.meta.shape().dims::<4>())).find(|(_, shape)| !extents.admits(shape)) {
            Some((name, shape)) => Err(format!(
                "the {name} is {shape:?}, which does not broadcast to the scores, {:?}",
                extents.query_shape(extents.keys)
            )),
            None => Ok(extents),
        }
    }

    /// Whether Burn's products take operands that make no [`Extents`], as when one head of keys goes with many of values.
    /// Burn records the query's batch and heads as the result's, so the query itself cannot be broadcast.
    fn broadcast(&self) -> bool {
        let [query, key, value] = self.shapes();
        let scores = [query[0], query[1], query[2], key[2]];
        let fits = |it: &CubeTensor| it.meta.shape().iter().zip(scores).all(|(own, all)| [1, all].contains(own));
        let leads_agree = [key, value].iter().all(|it| (0..2).all(|dim| [1, query[dim]].contains(&it[dim])));
        leads_agree && query[3] == key[3] && key[2] == value[2] && self.bias.iter().chain(&self.masks).all(fits)
    }

    /// Burn's own attention. It misreads fewer key heads, so those are repeated. Its flash kernels may round any type to
    /// f16, so they get only the plainest problems in that type.
    fn on_burn(&self, options: AttentionModuleOptions) -> CubeTensor {
        let ([query, key, value], shapes) = (self.operands.clone().map(readable), self.shapes());
        let [key, value] = [key, value].map(|it| {
            let [batch, heads, keys, size] = it.meta.shape().dims();
            match shapes[0][1].checked_div(heads) {
                Some(group @ 2..) => {
                    let apart = CubeBackend::float_reshape(it, [batch, heads, 1, keys, size].into());
                    let repeated = CubeBackend::float_expand(apart, [batch, heads, group, keys, size].into());
                    CubeBackend::float_reshape(repeated, [batch, heads * group, keys, size].into())
                }
                _ => it,
            }
        });
        let is_plain = query.dtype == DType::F16 && self.masks.is_empty() && shapes.iter().all(|it| *it == shapes[0]);
        let attend = if IS_NATIVE && is_plain { CubeBackend::attention } else { attention_fallback::<CubeBackend> };
        attend(query, key, value, self.masks.first().cloned().map(readable), self.bias.clone().map(readable), options)
    }
}

/// Burn's own operation, which checks no shape.
pub fn compute_operation(tuner: &Tuner, operation: &OperationIr, context: &Context) -> Option<Outcome> {
    let found = Found::of_operation(operation)?;
    let (tensors, options) = (Tensors::of(&found, context)?, found.options.clone()?.into());
    Some(match tensors.extents() {
        Err(cause) if !tensors.broadcast() => Err(format!("attention: {cause}")),
        _ => Ok(vec![found.on_the_faster(tuner, &tensors, options, context)]),
    })
}

impl Found {
    /// `None` where its repeats cannot be undone, as when they differ between the key and the value.
    pub fn compute(&self, tuner: &Tuner, context: &Context) -> Option<Vec<(TensorIr, CubeTensor)>> {
        let (tensors, result) = (Tensors::of(self, context)?, self.result.clone()?);
        let mut output = match self.options.clone() {
            Some(options) => {
                tensors.extents().ok().map(|_| self.on_the_faster(tuner, &tensors, options.into(), context))
            }
            None => self.on_tiles(tuner, &tensors, None, context),
        }?;
        if result.shape.rank() == 3 {
            *output.meta = Metadata::new(output.meta.shape()[1..].to_vec(), output.meta.strides()[1..].to_vec());
        }
        Some(vec![(result, output)])
    }

    fn scores(&self, tensors: &Tensors, key_size: usize, context: &Context) -> Option<Scores> {
        let scalar = |it: ScalarIr| scalar(context, it);
        let product = |factors: &[Factor]| {
            factors
                .iter()
                .map(|&(it, divides)| scalar(it).map(|it| if divides { 1.0 / it } else { it }))
                .product::<Option<f64>>()
        };
        let fill = |it: &Option<(ScalarIr, DType)>| {
            it.map_or(Some(f32::NEG_INFINITY), |(fill, dtype)| Some(rounded_fill(scalar(fill)?, dtype)))
        };
        let masks = tensors.masks.iter().zip(&self.masks).map(|(mask, it)| Some((heads(mask), fill(&it.1)?)));
        let (scale, softcap, is_causal, empty_row) = match self.options.clone().map(AttentionModuleOptions::from) {
            Some(it) => (it.scale.unwrap_or(1.0 / (key_size as f64).sqrt()), it.softcap, it.is_causal, 0.0),
            None => {
                let cap = self.cap.as_ref().map_or(Some(None), |it| product(it).map(Some))?;
                (product(&self.factors)? * cap.unwrap_or(1.0), cap, false, f32::NAN)
            }
        };
        let (scale, softcap, bias) = (scale as f32, softcap.map(|it| it as f32), tensors.bias.as_ref().map(heads));
        let is_usual = scale.is_finite() && softcap.is_none_or(|cap| cap.is_normal() && cap > 0.0);
        is_usual.then_some(Scores {
            scale,
            softcap,
            bias,
            masks: masks.collect::<Option<_>>()?,
            is_causal,
            empty_row,
            ..Scores::default()
        })
    }

    /// The report has the reason if it gives nothing.
    fn on_tiles(
        &self,
        tuner: &Tuner,
        tensors: &Tensors,
        rival: Option<Rival<'_>>,
        context: &Context,
    ) -> Option<CubeTensor> {
        let dtype = tensors.operands[0].dtype;
        let attending = || {
            let extents = tensors.extents().map_err(|_| Reason::OtherAttention)?;
            tensors.operands.iter().chain(&tensors.bias).try_for_each(|it| element(dtype, it.dtype).map(drop))?;
            tensors
                .masks
                .iter()
                .all(|it| it.dtype == tensors.masks[0].dtype)
                .then_some(())
                .ok_or(Reason::MixedTypes)?;
            (extents.keys > 0 || self.options.is_some()).then_some(()).ok_or(Reason::EmptyAxis)?;
            extents.is_served()?;
            let scores = self.scores(tensors, extents.key_size, context).ok_or(Reason::OtherAttention)?;
            Attending::new(tuner, extents, tensors.operands.each_ref(), scores)
        };
        let [query, key, _] = tensors.shapes();
        let attending = attending()
            .inspect_err(|reason| record_unplanned(&tuner.name, "attention", dtype, &[&query, &key], reason.clone()));
        let [output, _] = attending.ok()?.forward(rival).ok()?;
        Some(output)
    }

    /// On tile kernels or on Burn's own attention.
    fn on_the_faster(
        &self,
        tuner: &Tuner,
        tensors: &Tensors,
        options: AttentionModuleOptions,
        context: &Context,
    ) -> CubeTensor {
        let [[batch, heads, queries, _], [_, _, keys, _], _] = tensors.shapes();
        let scores = [heads, queries, keys, size_of::<f32>()].into_iter().fold(batch, usize::saturating_mul);
        let on_burn = |_: &Rows| {
            tensors.on_burn(options);
            Ok::<(), Refusal>(())
        };
        // Burn may hold several tensors of scores.
        let has_room = (1..=tuner.hardware.max_buffer_bytes / 8).contains(&scores);
        let rival = tune::rival(&on_burn).filter(|_| has_room);
        self.on_tiles(tuner, tensors, rival, context).unwrap_or_else(|| tensors.on_burn(options))
    }
}
