//! A byte-level GPT made of Burn's stock modules. Nothing in this file knows of `burn-tile`.

use burn::nn::attention::generate_autoregressive_mask;
use burn::nn::loss::CrossEntropyLossConfig;
use burn::nn::transformer::{TransformerEncoder, TransformerEncoderConfig, TransformerEncoderInput};
use burn::nn::{Embedding, EmbeddingConfig, Initializer, LayerNorm, LayerNormConfig, Linear, LinearConfig};
use burn::prelude::*;

use crate::sampling::Sampling;

pub const VOCABULARY: usize = 256;

#[derive(Config, Debug)]
pub struct GptConfig {
    pub context: usize,
    pub width: usize,
    pub heads: usize,
    pub layers: usize,
}

#[derive(Module, Debug)]
pub struct Gpt {
    pub(super) bytes: Embedding,
    pub(super) positions: Embedding,
    pub(super) blocks: TransformerEncoder,
    pub(super) norm: LayerNorm,
    pub(super) head: Linear,
}

impl GptConfig {
    pub fn init(&self, device: &Device) -> Gpt {
        let embedding = |count| {
            EmbeddingConfig::new(count, self.width)
                .with_initializer(Initializer::Normal { mean: 0.0, std: 0.1 })
                .init(device)
        };
        let blocks = TransformerEncoderConfig::new(self.width, 4 * self.width, self.heads, self.layers);
        Gpt {
            bytes: embedding(VOCABULARY),
            positions: embedding(self.context),
            blocks: blocks.with_norm_first(true).with_dropout(0.0).init(device),
            norm: LayerNormConfig::new(self.width).init(device),
            head: LinearConfig::new(self.width, VOCABULARY).init(device),
        }
    }
}

impl LanguageModel for Gpt {
    fn logits(&self, bytes: Tensor<2, Int>) -> Tensor<3> {
        let (device, [batch, length]) = (bytes.device(), bytes.dims());
        let positions = self.positions.forward(Tensor::arange(0..length as i64, &device).unsqueeze());
        let input = TransformerEncoderInput::new(self.bytes.forward(bytes) + positions);
        let hidden = self.blocks.forward(input.mask_attn(generate_autoregressive_mask(batch, length, &device)));
        self.head.forward(self.norm.forward(hidden))
    }

    fn loss(&self, bytes: Tensor<2, Int>, targets: Tensor<1, Int>) -> Tensor<1> {
        CrossEntropyLossConfig::new().init(&bytes.device()).forward(self.logits(bytes).flatten(0, 1), targets)
    }
}

pub trait LanguageModel: Module {
    /// The logits of the byte after each position.
    fn logits(&self, bytes: Tensor<2, Int>) -> Tensor<3>;

    fn loss(&self, bytes: Tensor<2, Int>, targets: Tensor<1, Int>) -> Tensor<1>;
}

pub fn inputs_and_targets(windows: &[&[u8]], device: &Device) -> (Tensor<2, Int>, Tensor<1, Int>) {
    let length = windows[0].len() - 1;
    let shifted = |by: usize| byte_tensor(windows.iter().map(|window| &window[by..by + length]), device);
    (shifted(0), shifted(1).flatten(0, 1))
}

pub fn byte_tensor<'a>(rows: impl ExactSizeIterator<Item = &'a [u8]>, device: &Device) -> Tensor<2, Int> {
    let count = rows.len();
    let bytes: Vec<i32> = rows.flatten().map(|byte| i32::from(*byte)).collect();
    let shape = [count, bytes.len() / count];
    Tensor::from_data(TensorData::new(bytes, shape), device)
}

/// Draws the byte that follows one window, from its `logits`.
pub fn draw_next(logits: &TensorData, random: &mut fastrand::Rng) -> u8 {
    let last: Vec<f32> = logits.iter().skip(logits.num_elements() - VOCABULARY).collect();
    Sampling { temperature: 0.7, ..Default::default() }.draw(&last, &[], random) as u8
}
