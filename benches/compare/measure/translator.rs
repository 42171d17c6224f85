//! An encoder-decoder of T5-small's width with half of its layers, from Burn's own modules.

use burn::nn::transformer::{
    TransformerDecoder, TransformerDecoderConfig, TransformerDecoderInput, TransformerEncoder,
    TransformerEncoderConfig, TransformerEncoderInput,
};
use burn::prelude::*;

use super::llama::numbers;

const WIDTH: usize = 512;
const INNER: usize = 2048;
const HEADS: usize = 8;
const LAYERS: usize = 3;
const VOCABULARY: usize = 16_384;

pub struct Translator {
    embedding: Tensor<2>,
    encoder: TransformerEncoder,
    decoder: TransformerDecoder,
}

impl Translator {
    pub fn new(device: &Device) -> Self {
        let host = Device::flex();
        host.seed(1);
        let encoder = TransformerEncoderConfig::new(WIDTH, INNER, HEADS, LAYERS).with_norm_first(true);
        let decoder = TransformerDecoderConfig::new(WIDTH, INNER, HEADS, LAYERS).with_norm_first(true);
        Self {
            embedding: numbers([VOCABULARY, WIDTH], device),
            encoder: encoder.init(device).load_record(encoder.init(&host).into_record()),
            decoder: decoder.init(device).load_record(decoder.init(&host).into_record()),
        }
    }

    /// Decodes greedily with a cache, for as long as `goes_on` says so after each token.
    pub fn translate(&self, source: &[i32], mut goes_on: impl FnMut() -> bool) {
        let memory = self.encoder.forward(TransformerEncoderInput::new(self.embed(source)));
        let (mut cache, mut target) = (self.decoder.new_autoregressive_cache(), vec![0]);
        loop {
            let input = TransformerDecoderInput::new(self.embed(&target), memory.clone());
            let states = self.decoder.forward_autoregressive_inference(input, &mut cache);
            let last = states.narrow(1, target.len() - 1, 1).reshape([1, WIDTH]);
            target.push(last.matmul(self.embedding.clone().transpose()).argmax(1).into_scalar::<i32>());
            if !goes_on() {
                return;
            }
        }
    }

    fn embed(&self, tokens: &[i32]) -> Tensor<3> {
        self.embedding.clone().select(0, Tensor::from_data(tokens, &self.embedding.device())).unsqueeze()
    }
}
