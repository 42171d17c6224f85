//! GPT-2 with the weights of its blocks quantized. The embedding, which is also the head, stays in f32.

use anyhow::{Result, ensure};
use burn::module::{Lora, Param};
use burn::prelude::*;
use burn_tile::nn::Linear;

use super::config::Gpt2Config;
use super::model::Gpt2;
use crate::quantization::{BLOCK, Bits};

/// Of the adapters that fine-tuning trains.
const RANK: usize = 8;
const ALPHA: f64 = 16.0;
/// The windows of a text that a perplexity is taken over, at most.
const WINDOWS: usize = 4;
const CONTEXT: usize = 128;

impl Gpt2Config {
    pub fn ensure_quantizable(&self) -> Result<()> {
        let (width, inner) = (self.n_embd, self.inner());
        ensure!(
            width.is_multiple_of(BLOCK) && inner.is_multiple_of(BLOCK),
            "--quantize needs widths that are multiples of {BLOCK}, and this model's are {width} and {inner}"
        );
        Ok(())
    }
}

impl Gpt2 {
    pub fn quantized(self, bits: Bits) -> Self {
        self.map_layers(|mut layer| {
            layer.weight =
                Param::initialized(layer.weight.id, bits.quantize(layer.weight.val().set_require_grad(false)));
            layer
        })
    }

    /// Frozen, but for a new low-rank adapter beside each layer of its blocks.
    pub fn with_adapters(self) -> Self {
        self.no_grad().map_layers(|layer: Linear| layer.apply_lora(Lora::new(RANK, ALPHA)))
    }

    /// On the first tokens of a `text` of two or more.
    pub fn perplexity(&self, text: &[u32], config: &Gpt2Config, device: &Device) -> Result<f32> {
        let length = CONTEXT.min(config.n_positions).min(text.len() - 1) + 1;
        let windows: Vec<&[u32]> = text.chunks_exact(length).take(WINDOWS).collect();
        Ok(self.valid().loss(&windows, &device.clone().without_autodiff())?.try_into_scalar::<f32>()?.exp())
    }

    /// [`Self::quantized`], after it has printed what that does to the perplexity on a text of this `name`.
    pub fn quantized_and_scored(
        self,
        bits: Bits,
        (name, text): (&str, &[u32]),
        config: &Gpt2Config,
        device: &Device,
    ) -> Result<Self> {
        let exact = self.perplexity(text, config, device)?;
        let model = self.quantized(bits);
        eprintln!(
            "perplexity on {name}: {:.2} in {bits}, and {exact:.2} in f32",
            model.perplexity(text, config, device)?
        );
        Ok(model)
    }
}
