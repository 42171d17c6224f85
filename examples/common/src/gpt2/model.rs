//! GPT-2 on `burn-tile`'s modules, with its parameters named as on the Hugging Face hub.

use burn::nn::{Embedding, EmbeddingConfig, LayerNormConfig, LinearConfig};
use burn::prelude::*;
use burn::tensor::DType;
use burn::tensor::ops::AttentionModuleOptions;
use burn_tile::nn::{LayerNorm, Linear, PackedLinear};
use burn_tile::ops::{self, Activation, KvCache, LossOptions};

use super::config::Gpt2Config;

#[derive(Module, Debug)]
pub struct Gpt2<L = Linear> {
    /// Shards of the tokens' embedding, which is also the head.
    pub wte: Vec<Embedding>,
    wpe: Embedding,
    pub h: Vec<Block<L>>,
    ln_f: LayerNorm,
    heads: usize,
    #[module(skip)]
    pub activations: DType,
}

#[derive(Module, Debug)]
pub struct Block<L> {
    ln_1: LayerNorm,
    pub attn: Attention<L>,
    ln_2: LayerNorm,
    mlp: Mlp<L>,
}

#[derive(Module, Debug)]
pub struct Attention<L> {
    pub c_attn: L,
    c_proj: L,
}

#[derive(Module, Debug)]
struct Mlp<L> {
    c_fc: L,
    c_proj: L,
}

/// A linear layer for training, or a packed one for decoding.
pub trait Layer {
    fn apply(&self, input: Tensor<3>) -> Tensor<3>;
}

impl Layer for Linear {
    fn apply(&self, input: Tensor<3>) -> Tensor<3> {
        self.forward(input)
    }
}

impl Layer for PackedLinear {
    fn apply(&self, input: Tensor<3>) -> Tensor<3> {
        self.forward(input)
    }
}

impl Gpt2Config {
    pub fn init(&self, device: &Device) -> Gpt2 {
        let (width, inner) = (self.n_embd, self.inner());
        let embedding = |rows| EmbeddingConfig::new(rows, width).init(device);
        let linear = |inputs, outputs| Linear::new(&LinearConfig::new(inputs, outputs), device);
        let norm = || LayerNorm::new(&LayerNormConfig::new(width).with_epsilon(self.layer_norm_epsilon), device);
        let block = |_| Block {
            ln_1: norm(),
            attn: Attention { c_attn: linear(width, 3 * width), c_proj: linear(width, width) },
            ln_2: norm(),
            mlp: Mlp {
                c_fc: linear(width, inner).with_activation(Activation::GeluApproximate),
                c_proj: linear(inner, width),
            },
        };
        let firsts = (0..self.vocab_size).step_by(self.shard_rows());
        Gpt2 {
            wte: firsts.map(|first| embedding(self.shard_rows().min(self.vocab_size - first))).collect(),
            wpe: embedding(self.n_positions),
            h: (0..self.n_layer).map(block).collect(),
            ln_f: norm(),
            heads: self.n_head,
            activations: DType::F32,
        }
    }
}

impl Gpt2 {
    /// The mean loss of each window's tokens after its first.
    pub fn loss(&self, windows: &[&[u32]], device: &Device) -> Result<Tensor<1>, burn_tile::Error> {
        let length = windows[0].len() - 1;
        let shifted = |by: usize| tokens(windows.iter().map(|window| &window[by..][..length]), device);
        let hidden = self.hidden(shifted(0), &mut [])?.flatten(0, 1);
        ops::sharded_linear_cross_entropy(hidden, &self.head(), shifted(1).flatten(0, 1), &LossOptions::default())
    }

    pub fn packed(self) -> Gpt2<PackedLinear> {
        let mut packed =
            self.map_layers(|Linear { weight, bias, .. }| PackedLinear::from(burn::nn::Linear { weight, bias }));
        packed
            .h
            .iter_mut()
            .for_each(|it| it.mlp.c_fc = it.mlp.c_fc.clone().with_activation(Activation::GeluApproximate));
        packed
    }

    /// Changes each linear layer of the blocks.
    pub(super) fn map_layers<L>(self, change: impl Fn(Linear) -> L) -> Gpt2<L> {
        let block = |Block { ln_1, attn, ln_2, mlp }: Block<Linear>| Block {
            ln_1,
            attn: Attention { c_attn: change(attn.c_attn), c_proj: change(attn.c_proj) },
            ln_2,
            mlp: Mlp { c_fc: change(mlp.c_fc), c_proj: change(mlp.c_proj) },
        };
        let Self { wte, wpe, h, ln_f, heads, activations } = self;
        Gpt2 { wte, wpe, h: h.into_iter().map(block).collect(), ln_f, heads, activations }
    }
}

impl<L: Layer> Gpt2<L> {
    /// The last norm's output for `tokens`. They follow those that the `caches` hold, of which there is one for each
    /// layer, or none.
    pub fn hidden(&self, tokens: Tensor<2, Int>, caches: &mut [KvCache]) -> Result<Tensor<3>, burn_tile::Error> {
        let start = caches.first().and_then(|it| it.lengths().first().copied()).unwrap_or(0);
        let positions = Tensor::<1, Int>::arange(start as i64..(start + tokens.dims()[1]) as i64, &tokens.device());
        let mut stream = self.embed(tokens).cast(self.activations);
        let mut branch = self.wpe.forward(positions.unsqueeze()).cast(self.activations).expand(stream.dims());
        // Each norm also adds the branch before it to the residual stream.
        for (layer, Block { ln_1, attn, ln_2, mlp }) in self.h.iter().enumerate() {
            let (normed, sum) = ln_1.forward_residual(branch, stream);
            let attended = attn.forward(normed, self.heads, caches.get_mut(layer))?;
            let (normed, sum) = ln_2.forward_residual(attended, sum);
            (branch, stream) = (mlp.c_proj.apply(mlp.c_fc.apply(normed)), sum);
        }
        Ok(self.ln_f.forward_residual(branch, stream).0)
    }

    /// `[tokens, features]` to `[tokens, vocabulary]`.
    pub fn logits(&self, hidden: Tensor<2>) -> Tensor<2> {
        Tensor::cat(self.head().into_iter().map(|shard| hidden.clone().matmul(shard)).collect(), 1)
    }

    fn head(&self) -> Vec<Tensor<2>> {
        self.wte.iter().map(|shard| shard.weight.val().transpose()).collect()
    }

    fn embed(&self, tokens: Tensor<2, Int>) -> Tensor<3> {
        let mut first = 0;
        let parts = self.wte.iter().map(|shard| {
            let (rows, local) = (shard.weight.dims()[0] as i64, tokens.clone() - first);
            first += rows;
            let inside = local.clone().clamp(0, rows - 1);
            shard.forward(inside.clone()) * inside.equal(local).float().unsqueeze_dim(2)
        });
        parts.reduce(|sum, part| sum + part).expect("a vocabulary has a shard")
    }
}

impl<L: Layer> Attention<L> {
    fn forward(
        &self,
        input: Tensor<3>,
        heads: usize,
        cache: Option<&mut KvCache>,
    ) -> Result<Tensor<3>, burn_tile::Error> {
        let [batch, length, width] = input.dims();
        let all = self.c_attn.apply(input).reshape([batch, length, 3 * heads, width / heads]);
        let [query, key, value] = [0, 1, 2].map(|nth| all.clone().narrow(2, nth * heads, heads).swap_dims(1, 2));
        let causal = AttentionModuleOptions { is_causal: true, ..Default::default() };
        let context = match cache {
            Some(cache) => cache.append(key, value).and_then(|()| cache.attend(query, causal))?,
            None => ops::try_attention(query, key, value, None, None, causal)?,
        };
        Ok(self.c_proj.apply(context.swap_dims(1, 2).reshape([batch, length, width])))
    }
}

/// Rows of equal length.
pub fn tokens<'a>(rows: impl ExactSizeIterator<Item = &'a [u32]>, device: &Device) -> Tensor<2, Int> {
    let count = rows.len();
    let all: Vec<i32> = rows.flatten().map(|token| *token as i32).collect();
    let shape = [count, all.len() / count];
    Tensor::from_data(TensorData::new(all, shape), device)
}
