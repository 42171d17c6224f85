//! A call of Burn's `attention`, on tile kernels or else on Burn's.

use burn::backend::DType;
use burn::backend::ops::attention::attention_fallback;
use burn::backend::ops::{AttentionModuleOptions, FloatTensorOps, ModuleOps};
use burn_cubecl::CubeBackend;
use burn_cubecl::tensor::CubeTensor;

use super::{Attending, Mismatch, extents, heads};
use crate::Reason;
use crate::bridge::layout::readable;
use crate::bridge::{element, record_unplanned};
use crate::kernels::attention::{Extents, ScoreFormula, Scores};
use crate::tile::{IS_NATIVE, Refusal, Rows};
use crate::tune::{self, Tuner};

/// The arguments of Burn's `attention`. Every tensor is of rank 4.
pub struct AttentionCall {
    pub operands: [CubeTensor; 3],
    pub mask: Option<CubeTensor>,
    pub bias: Option<CubeTensor>,
    pub options: AttentionModuleOptions,
}

impl AttentionCall {
    /// The output from the faster kernel, or what is wrong with the shapes.
    pub fn compute(&self, tuner: &Tuner) -> Result<CubeTensor, String> {
        let [query @ [batch, heads, queries, _], key @ [_, _, keys, _], _] = self.shapes();
        let attending = match self.extents() {
            Err(cause) if !self.broadcasts() => return Err(format!("attention: {cause}")),
            Err(_) => Err(Reason::OtherAttention),
            Ok(extents) => self.on_tiles(tuner, extents),
        };
        let dtype = self.operands[0].dtype;
        let attending = attending.map_err(|it| record_unplanned(&tuner.name, "attention", dtype, &[&query, &key], it));
        let on_burn = |_: &Rows| {
            self.on_burn();
            Ok::<(), Refusal>(())
        };
        // Burn may hold several tensors of scores.
        let scores = [heads, queries, keys, size_of::<f32>()].into_iter().fold(batch, usize::saturating_mul);
        let rival = tune::rival(&on_burn).filter(|_| (1..=tuner.hardware.max_buffer_bytes / 8).contains(&scores));
        Ok(attending.ok().and_then(|it| it.forward(rival).ok()).map_or_else(|| self.on_burn(), |[output, _]| output))
    }

    fn on_tiles<'a>(&'a self, tuner: &'a Tuner, extents: Extents) -> Result<Attending<'a>, Reason> {
        let AttentionModuleOptions { scale, softcap, is_causal } = self.options;
        self.operands
            .iter()
            .chain(&self.bias)
            .try_for_each(|it| element(self.operands[0].dtype, it.dtype).map(drop))?;
        extents.is_served()?;
        let (scale, softcap) =
            (scale.unwrap_or(1.0 / (extents.key_size as f64).sqrt()) as f32, softcap.map(|it| it as f32));
        let is_usual = scale.is_finite() && softcap.is_none_or(|cap| cap.is_normal() && cap > 0.0);
        is_usual.then_some(()).ok_or(Reason::OtherAttention)?;
        let masks = self.mask.iter().map(|it| (heads(it), f32::NEG_INFINITY)).collect();
        let formula = ScoreFormula::usual(&extents, softcap, self.bias.as_ref().map(heads), masks);
        Attending::new(
            tuner,
            extents,
            self.operands.each_ref(),
            Scores { scale, formula, is_causal, ..Scores::default() },
        )
    }

    fn shapes(&self) -> [[usize; 4]; 3] {
        self.operands.each_ref().map(|it| it.meta.shape().dims())
    }

    /// The error says what is wrong with the shapes, which Burn does not check.
    fn extents(&self) -> Result<Extents, String> {
        let (names, shapes) = (["query", "key", "value"], self.shapes());
        let describe = |Mismatch(cause, [a, b])| {
            format!("{cause}: {} is {:?}, and {} is {:?}", names[a], shapes[a], names[b], shapes[b])
        };
        let extents = extents(shapes).map_err(describe)?;
        let others = self.bias.iter().map(|it| ("bias", it)).chain(self.mask.iter().map(|it| ("mask", it)));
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
    fn broadcasts(&self) -> bool {
        let [query, key, value] = self.shapes();
        let scores = [query[0], query[1], query[2], key[2]];
        let fits = |it: &CubeTensor| it.meta.shape().iter().zip(scores).all(|(own, all)| [1, all].contains(own));
        let leads_agree = [key, value].iter().all(|it| (0..2).all(|dim| [1, query[dim]].contains(&it[dim])));
        leads_agree && query[3] == key[3] && key[2] == value[2] && self.bias.iter().chain(&self.mask).all(fits)
    }

    /// Burn misreads fewer key heads than query heads, so those are repeated. Its flash kernels may round any type to
    /// f16, so they get only the plainest problems in that type.
    fn on_burn(&self) -> CubeTensor {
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
        let is_plain = query.dtype == DType::F16 && self.mask.is_none() && shapes.iter().all(|it| *it == shapes[0]);
        let attend = if IS_NATIVE && is_plain { CubeBackend::attention } else { attention_fallback::<CubeBackend> };
        attend(query, key, value, self.mask.clone().map(readable), self.bias.clone().map(readable), self.options)
    }
}
