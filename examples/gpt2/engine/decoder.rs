//! Decoding with a key-value cache.

use anyhow::{Result, ensure};
use burn::prelude::*;
use burn_tile::nn::PackedLinear;

use super::model::{Gpt2, Memory, tokens};

/// The cache has its full length from the start, a multiple of this, so that every step has the same shapes.
const CACHE_GRAIN: usize = 64;

pub struct Decoder<'a> {
    model: &'a Gpt2<PackedLinear>,
    device: Device,
    cache: Vec<Option<Memory>>,
    capacity: usize,
    length: usize,
}

impl<'a> Decoder<'a> {
    /// It will be fed up to `positions` tokens.
    pub fn new(model: &'a Gpt2<PackedLinear>, positions: usize, device: &Device) -> Self {
        let capacity = positions.next_multiple_of(CACHE_GRAIN);
        Self { model, device: device.clone(), cache: vec![None; model.h.len()], capacity, length: 0 }
    }

    /// Takes the next tokens, and gives the logits of the one after them.
    pub fn feed(&mut self, next: &[u32]) -> Result<Vec<f32>> {
        let (start, end) = (self.length, self.length + next.len());
        let remember = |layer: usize, [keys, values]: Memory| {
            let [batch, heads, _, features] = keys.dims();
            let empty = || [(); 2].map(|()| Tensor::zeros([batch, heads, self.capacity, features], &self.device));
            // Taken, so that the write is in place.
            let [old_keys, old_values] = self.cache[layer].take().unwrap_or_else(empty);
            let both = [(old_keys, keys), (old_values, values)];
            self.cache[layer].insert(both.map(|(old, new)| old.slice_assign(s![.., .., start..end], new))).clone()
        };
        let hidden = self.model.hidden(tokens([next].into_iter(), &self.device), start, self.capacity, remember);
        self.length = end;
        let last = hidden.narrow(1, next.len() - 1, 1).flatten(0, 1);
        let logits: Vec<f32> = self.model.logits(last).try_into_data()?.iter().collect();
        ensure!(logits.iter().all(|logit| logit.is_finite()), "the logits after {end} tokens are not finite");
        Ok(logits)
    }
}

/// The first of the likeliest tokens.
pub fn greedy(logits: &[f32]) -> u32 {
    (0..).zip(logits).min_by(|a, b| b.1.total_cmp(a.1)).map_or(0, |(token, _)| token)
}
