use burn::nn::Dropout;
use burn::nn::attention::{self as stock, MultiHeadAttentionConfig};
use burn::prelude::*;
use burn::tensor::ops::AttentionModuleOptions;

use super::{Linear, rate_of};
use crate::Error;
use crate::ops::{self, Attend, Extras, KvCache, or_panic};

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
    query: Tensor<3>,
    /// The keys and the values, unless they are the queries too.
    others: Option<[Tensor<3>; 2]>,
    pub(super) visibility: Visibility,
}

/// Which keys each query sees.
#[derive(Clone, Debug, Default)]
pub(super) struct Visibility {
    pub mask_pad: Option<Tensor<2, Bool>>,
    pub mask_attn: Option<Tensor<3, Bool>>,
    pub is_causal: bool,
    pub offsets: Option<Vec<usize>>,
}

impl MhaInput {
    /// Each is `[batch, positions, d_model]`.
    pub fn new(query: Tensor<3>, key: Tensor<3>, value: Tensor<3>) -> Self {
        Self { others: Some([key, value]), ..Self::self_attn(query) }
    }

    /// One tensor as all three, which are then projected in one launch.
    pub fn self_attn(tensor: Tensor<3>) -> Self {
        Self { query: tensor, others: None, visibility: Visibility::default() }
    }

    /// Hides the keys that are `true` in `[batch, keys]`.
    #[must_use]
    pub fn mask_pad(mut self, mask: Tensor<2, Bool>) -> Self {
        self.visibility.mask_pad = Some(mask);
        self
    }

    /// Hides what is `true` in `[batch, queries, keys]`.
    #[must_use]
    pub fn mask_attn(mut self, mask: Tensor<3, Bool>) -> Self {
        self.visibility.mask_attn = Some(mask);
        self
    }

    /// Hides each query's later keys. Unlike a mask that says the same, it skips their work.
    #[must_use]
    pub fn causal(mut self) -> Self {
        self.visibility.is_causal = true;
        self
    }

    /// Takes a batch of 1 for sequences that lie end to end, as [`ops::varlen_attention`] does. No mask goes with it.
    #[must_use]
    pub fn offsets(mut self, offsets: &[usize]) -> Self {
        self.visibility.offsets = Some(offsets.to_vec());
        self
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
    /// Where [`ops::try_attention`] gives an error, and if the heads do not divide `d_model`.
    #[track_caller]
    pub fn forward(&self, input: MhaInput) -> Tensor<3> {
        let MhaInput { query, others, visibility: Visibility { mask_pad, mask_attn, is_causal, offsets } } = input;
        let (operands, options) =
            (or_panic(self.project(query, others)), AttentionModuleOptions { is_causal, ..Default::default() });
        let masks = mask_pad.map(|it| it.unsqueeze_dim(1)).into_iter().chain(mask_attn);
        let masks: Vec<_> = masks.map(|it| (it.unsqueeze_dim(1), self.min_float)).collect();
        let extras = Extras { keeps_nan: !masks.is_empty(), masks, offsets, ..self.extras(&operands[0]) };
        self.join(or_panic(Attend::call(operands, options, extras)))
    }

    /// Causal self-attention of new positions, `[batch, new positions, d_model]`, whose keys and values join the `cache`.
    ///
    /// # Errors
    /// Those of [`KvCache::append`], as when the cache is full.
    pub fn forward_cache(&self, input: Tensor<3>, cache: &mut KvCache) -> Result<Tensor<3>, Error> {
        let [query, key, value] = self.project(input, None)?;
        cache.append(key, value)?;
        let (options, extras) = (AttentionModuleOptions { is_causal: true, ..Default::default() }, self.extras(&query));
        Ok(self.join(cache.attend_with(query, options, extras)?))
    }

    fn extras(&self, query: &Tensor<4>) -> Extras {
        Extras { dropout: rate_of(&self.dropout, &query.device()), is_quiet: self.quiet_softmax, ..Extras::default() }
    }

    #[track_caller]
    fn project(&self, query: Tensor<3>, others: Option<[Tensor<3>; 2]>) -> Result<[Tensor<4>; 3], Error> {
        let (width, heads) = (self.query.weight.dims()[1], self.n_heads);
        if !width.is_multiple_of(heads) {
            let cause = format!("{heads} heads do not divide a width of {width}");
            return Err(Error::Shape { operation: "MultiHeadAttention", cause });
        }
        let projected = match (others, [&self.query, &self.key, &self.value].map(Linear::plain)) {
            (None, [Some((q, Some(of_q))), Some((k, Some(of_k))), Some((v, Some(of_v)))]) => {
                ops::projections(query, [q, k, v], Some([of_q, of_k, of_v]))?
            }
            (None, [Some((q, None)), Some((k, None)), Some((v, None))]) => ops::projections(query, [q, k, v], None)?,
            (others, _) => {
                let [key, value] = others.unwrap_or_else(|| [query.clone(), query.clone()]);
                [self.query.forward(query), self.key.forward(key), self.value.forward(value)]
            }
        };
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
