//! The same GPT on `burn-tile`'s fused modules. Fields are named as in Burn's transformer, so a
//! checkpoint of either model loads into the other.

use burn::nn::attention::MultiHeadAttentionConfig;
use burn::nn::loss::CrossEntropyLossConfig;
use burn::nn::{Embedding, EmbeddingConfig, LayerNormConfig, LinearConfig};
use burn::prelude::*;
use burn_tile::nn::{LayerNorm, Linear, LossHead, MhaInput, MultiHeadAttention};
use burn_tile::ops::Activation;

use super::{GptConfig, LanguageModel, VOCABULARY};

#[derive(Module, Debug)]
pub struct FusedGpt {
    bytes: Embedding,
    positions: Embedding,
    blocks: Blocks,
    norm: LayerNorm,
    head: LossHead,
}

#[derive(Module, Debug)]
struct Blocks {
    layers: Vec<Block>,
}

#[derive(Module, Debug)]
struct Block {
    mha: MultiHeadAttention,
    pwff: FeedForward,
    /// Before the feed-forward network.
    norm_1: LayerNorm,
    /// Before attention.
    norm_2: LayerNorm,
}

#[derive(Module, Debug)]
struct FeedForward {
    linear_inner: Linear,
    linear_outer: Linear,
}

impl FusedGpt {
    pub fn new(&GptConfig { context, width, heads, layers }: &GptConfig, device: &Device) -> Self {
        let linear = |inputs, outputs| Linear::new(&LinearConfig::new(inputs, outputs), device);
        let norm = || LayerNorm::new(&LayerNormConfig::new(width), device);
        let block = |_| {
            let mha = MultiHeadAttention::new(&MultiHeadAttentionConfig::new(width, heads).with_dropout(0.0), device);
            let linear_inner = linear(width, 4 * width).with_activation(Activation::Gelu);
            let pwff = FeedForward { linear_inner, linear_outer: linear(4 * width, width) };
            Block { mha, pwff, norm_1: norm(), norm_2: norm() }
        };
        Self {
            bytes: EmbeddingConfig::new(VOCABULARY, width).init(device),
            positions: EmbeddingConfig::new(context, width).init(device),
            blocks: Blocks { layers: (0..layers).map(block).collect() },
            norm: norm(),
            head: LossHead::new(&LinearConfig::new(width, VOCABULARY), &CrossEntropyLossConfig::new(), device),
        }
    }

    /// Each norm also adds the branch before it to the residual stream.
    fn hidden(&self, bytes: Tensor<2, Int>) -> Tensor<3> {
        let (device, [_, length]) = (bytes.device(), bytes.dims());
        let positions = self.positions.forward(Tensor::arange(0..length as i64, &device).unsqueeze());
        let mut stream = self.bytes.forward(bytes);
        let mut branch = positions.expand(stream.dims());
        for Block { mha, pwff, norm_1, norm_2 } in &self.blocks.layers {
            let (normed, sum) = norm_2.forward_residual(branch, stream);
            let (normed, sum) = norm_1.forward_residual(mha.forward(MhaInput::self_attn(normed).causal()), sum);
            (branch, stream) = (pwff.linear_outer.forward(pwff.linear_inner.forward(normed)), sum);
        }
        self.norm.forward_residual(branch, stream).0
    }
}

impl LanguageModel for FusedGpt {
    fn logits(&self, bytes: Tensor<2, Int>) -> Tensor<3> {
        self.head.logits(self.hidden(bytes))
    }

    fn loss(&self, bytes: Tensor<2, Int>, targets: Tensor<1, Int>) -> Tensor<1> {
        self.head.forward(self.hidden(bytes).flatten(0, 1), targets)
    }
}
