//! The same GPT on `burn-tile`'s fused modules. Fields are named as in the stock one, so a checkpoint of either model loads
//! into the other.

use burn::nn::Embedding;
use burn::nn::loss::CrossEntropyLossConfig;
use burn::prelude::*;
use burn::tensor::DType;
use burn_tile::nn::{LayerNorm, LossHead, TransformerEncoder, TransformerEncoderInput};

use super::{Gpt, LanguageModel};

#[derive(Module, Debug)]
pub struct FusedGpt<B = TransformerEncoder> {
    bytes: Embedding,
    positions: Embedding,
    blocks: B,
    norm: LayerNorm,
    head: LossHead,
    #[module(skip)]
    activations: DType,
}

/// What lies between the embeddings and the last norm.
pub trait Blocks: Module + burn::module::ModuleDisplay {
    /// With any losses of their own.
    fn apply(&self, stream: Tensor<3>) -> (Tensor<3>, Vec<Tensor<1>>);
}

impl Blocks for TransformerEncoder {
    fn apply(&self, stream: Tensor<3>) -> (Tensor<3>, Vec<Tensor<1>>) {
        (self.forward(TransformerEncoderInput::new(stream).causal()), Vec::new())
    }
}

impl From<Gpt> for FusedGpt {
    fn from(Gpt { bytes, positions, blocks, norm, head }: Gpt) -> Self {
        let loss = CrossEntropyLossConfig::new().init(&head.weight.val().device());
        Self {
            bytes,
            positions,
            blocks: blocks.into(),
            norm: norm.into(),
            head: (head, loss).into(),
            activations: DType::F32,
        }
    }
}

impl<B: Blocks> FusedGpt<B> {
    /// The weights stay in f32.
    pub fn with_activations(self, activations: DType) -> Self {
        Self { activations, ..self }
    }

    pub fn map_blocks<C>(self, change: impl FnOnce(B) -> C) -> FusedGpt<C> {
        let Self { bytes, positions, blocks, norm, head, activations } = self;
        FusedGpt { bytes, positions, blocks: change(blocks), norm, head, activations }
    }

    fn hidden(&self, bytes: Tensor<2, Int>) -> (Tensor<3>, Vec<Tensor<1>>) {
        let (device, [_, length]) = (bytes.device(), bytes.dims());
        let positions = self.positions.forward(Tensor::arange(0..length as i64, &device).unsqueeze());
        let (stream, losses) = self.blocks.apply((self.bytes.forward(bytes) + positions).cast(self.activations));
        (self.norm.forward(stream), losses)
    }
}

impl<B: Blocks> LanguageModel for FusedGpt<B> {
    fn logits(&self, bytes: Tensor<2, Int>) -> Tensor<3> {
        self.head.logits(self.hidden(bytes).0)
    }

    fn loss(&self, bytes: Tensor<2, Int>, targets: Tensor<1, Int>) -> Tensor<1> {
        let (hidden, losses) = self.hidden(bytes);
        losses.into_iter().fold(self.head.forward(hidden.flatten(0, 1), targets), Tensor::add)
    }
}
