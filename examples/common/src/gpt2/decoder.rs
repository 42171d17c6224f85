//! Decoding with a key-value cache.

use anyhow::{Result, ensure};
use burn::prelude::*;
use burn_tile::ops::KvCache;

use super::model::{Gpt2, Layer, tokens};

pub struct Decoder<'a, L> {
    model: &'a Gpt2<L>,
    device: Device,
    caches: Vec<KvCache>,
}

impl<'a, L: Layer> Decoder<'a, L> {
    /// It will be fed up to `positions` tokens.
    pub fn new(model: &'a Gpt2<L>, positions: usize, device: &Device) -> Self {
        Self { model, device: device.clone(), caches: vec![KvCache::new(positions); model.h.len()] }
    }

    /// Takes the next tokens, and gives the logits of the one after them.
    pub fn feed(&mut self, next: &[u32]) -> Result<Vec<f32>> {
        let hidden = self.model.hidden(tokens([next].into_iter(), &self.device), &mut self.caches)?;
        let last = hidden.narrow(1, next.len() - 1, 1).flatten(0, 1);
        let logits: Vec<f32> = self.model.logits(last).try_into_data()?.iter().collect();
        let end = self.caches.first().map_or(next.len(), |it| it.lengths()[0]);
        ensure!(logits.iter().all(|logit| logit.is_finite()), "the logits after {end} tokens are not finite");
        Ok(logits)
    }
}
