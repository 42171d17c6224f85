use burn::nn::Dropout;
use burn::nn::attention::{self as stock, MultiHeadAttentionConfig};
use burn::prelude::*;
use burn::tensor::ops::AttentionModuleOptions;

use super::Linear;
use crate::Error;
use crate::ops::{Attend, Extras, KvCache, or_panic};

/// Burn's `MultiHeadAttention`. It never holds the weights, so it gives the context alone.
///
/// Dropout and the quiet softmax run in the kernel. A mask fills scores with the config's `min_float`, as Burn's does.
#[derive(Module, Debug)]
#[non_exhaustive]
pub struct MultiHeadAttention {
    /// Projects the queries.
    pub query: Linear,
    /// Projects the keys.
    pub key: Linear,
    /// Projects the values.
    pub value: Linear,
    /// Projects the joined heads.
    pub output: Linear,
    /// On the weights.
    pub dropout: Dropout,
    n_heads: usize,
    min_float: f64,
    quiet_softmax: bool,
}

/// Burn's `MhaInput`, whose fields no other module can read.
#[derive(Clone, Debug)]
pub struct MhaInput {
    operands: [Tensor<3>; 3],
    mask_pad: Option<Tensor<2, Bool>>,
    mask_attn: Option<Tensor<3, Bool>>,
    is_causal: bool,
}

impl MhaInput {
    /// Each is `[batch, positions, d_model]`.
    pub fn new(query: Tensor<3>, key: Tensor<3>, value: Tensor<3>) -> Self {
        Self { operands: [query, key, value], mask_pad: None, mask_attn: None, is_causal: false }
    }

    /// One tensor as all three.
    pub fn self_attn(tensor: Tensor<3>) -> Self {
        Self::new(tensor.clone(), tensor.clone(), tensor)
    }

    /// Hides the keys that are `true` in `[batch, keys]`.
    #[must_use]
    pub fn mask_pad(self, mask: Tensor<2, Bool>) -> Self {
        Self { mask_pad: Some(mask), ..self }
    }

    /// Hides what is `true` in `[batch, queries, keys]`.
    #[must_use]
    pub fn mask_attn(self, mask: Tensor<3, Bool>) -> Self {
        Self { mask_attn: Some(mask), ..self }
    }

    /// Hides each query's later keys. Unlike a mask that says the same, it skips their work.
    #[must_use]
    pub fn causal(self) -> Self {
        Self { is_causal: true, ..self }
    }
}

impl MultiHeadAttention {
    /// Initialises the parameters as `config.init(device)` does.
    pub fn new(config: &MultiHeadAttentionConfig, device: &Device) -> Self {
        config.init(device).into()
    }

    /// The context, `[batch, queries, d_model]`.
    ///
    /// # Panics
    /// Where [`ops::try_attention`](crate::ops::try_attention) gives an error, and if the heads do not divide `d_model`.
    #[track_caller]
    pub fn forward(&self, input: MhaInput) -> Tensor<3> {
        let MhaInput { operands, mask_pad, mask_attn, is_causal } = input;
        let (operands, options) =
            (or_panic(self.project(operands)), AttentionModuleOptions { is_causal, ..Default::default() });
        let masks = mask_pad.map(|it| it.unsqueeze_dim(1)).into_iter().chain(mask_attn);
        let masks: Vec<_> = masks.map(|it| (it.unsqueeze_dim(1), self.min_float)).collect();
        let extras = Extras { keeps_nan: !masks.is_empty(), masks, ..self.extras(&operands[0]) };
        self.join(or_panic(Attend::call(operands, options, extras)))
    }

    /// Causal self-attention of new positions, `[batch, new positions, d_model]`, whose keys and values join the `cache`.
    ///
    /// # Errors
    /// Those of [`KvCache::append`], as when the cache is full.
    pub fn forward_cache(&self, input: Tensor<3>, cache: &mut KvCache) -> Result<Tensor<3>, Error> {
        let [query, key, value] = self.project([input.clone(), input.clone(), input])?;
        cache.append(key, value)?;
        let (options, extras) = (AttentionModuleOptions { is_causal: true, ..Default::default() }, self.extras(&query));
        Ok(self.join(cache.attend_with(query, options, extras)?))
    }

    /// Dropout is on where Burn's is.
    fn extras(&self, query: &Tensor<4>) -> Extras {
        let drops = self.dropout.prob > 0.0 && self.dropout.training.is_enabled() && query.device().is_autodiff();
        Extras { dropout: drops.then_some(self.dropout.prob), is_quiet: self.quiet_softmax, ..Extras::default() }
    }

    #[track_caller]
    fn project(&self, [query, key, value]: [Tensor<3>; 3]) -> Result<[Tensor<4>; 3], Error> {
        let (width, heads) = (self.query.weight.dims()[1], self.n_heads);
        if !width.is_multiple_of(heads) {
            let cause = format!("{heads} heads do not divide a width of {width}");
            return Err(Error::Shape { operation: "MultiHeadAttention", cause });
        }
        let projected = [self.query.forward(query), self.key.forward(key), self.value.forward(value)];
        // To `reshape`, 0 means "keep this dimension", which is right for an empty one too.
        Ok(projected.map(|it| it.reshape([0, 0, heads, width / heads]).swap_dims(1, 2)))
    }

    fn join(&self, context: Tensor<4>) -> Tensor<3> {
        let [_, heads, _, size] = context.dims();
        self.output.forward(context.swap_dims(1, 2).reshape([0, 0, heads * size]))
    }
}

impl From<stock::MultiHeadAttention> for MultiHeadAttention {
    fn from(stock: stock::MultiHeadAttention) -> Self {
        let stock::MultiHeadAttention { query, key, value, output, dropout, n_heads, min_float, quiet_softmax, .. } =
            stock;
        let [query, key, value, output] = [query, key, value, output].map(Linear::from);
        Self { query, key, value, output, dropout, n_heads, min_float, quiet_softmax }
    }
}
