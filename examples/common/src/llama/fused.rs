//! The decoder with a cache for each layer.

use std::sync::Arc;

use anyhow::Result;
use burn::prelude::*;
use burn::tensor::DType;
use burn_tile::ops::KvCache;
use burn_tile::{Error, Replay};

use super::decoder::Decoder;
use super::model::Model;

/// From one token and its position to its logits. The state is each layer's cache.
type Decode = Replay<'static, (Tensor<3>, Tensor<1, Int>), Result<Tensor<3>, Error>, Vec<KvCache>>;

pub struct Fused {
    decoder: Arc<Decoder>,
    tables: [Tensor<2>; 2],
    decode: Decode,
    decodes_by_graph: bool,
    length: usize,
}

impl Fused {
    pub fn new(decoder: Decoder, positions: usize, dtype: DType, device: &Device) -> Self {
        let (tables, decoder) = (decoder.config.rotary_tables(0..positions, dtype, device), Arc::new(decoder));
        let cache = |layer| {
            decoder.config.variant.window(layer).into_iter().fold(KvCache::new(positions), KvCache::with_window)
        };
        let (caches, captured) = ((0..decoder.config.layers).map(cache).collect(), (decoder.clone(), tables.clone()));
        let decode = Decode::with_state(caches, move |caches, (token, position)| {
            let (decoder, tables) = (&captured.0, captured.1.clone().map(|it| it.select(0, position.clone())));
            let attend = |layer: usize, operands, options| caches[layer].attend_at(position.clone(), operands, options);
            decoder.head.forward(decoder.normed(token, tables, attend)?)
        });
        // Each prompt changes the caches' lengths, so an earlier graph would not serve again.
        Self { decoder, tables, decode: decode.with_capacity(1), decodes_by_graph: false, length: 0 }
    }

    /// It then runs a prompt as before, and single tokens by a recorded graph.
    pub fn decoding_by_graph(self) -> Self {
        Self { decodes_by_graph: true, ..self }
    }
}

impl Model for Fused {
    fn logits(&mut self, tokens: Tensor<3>, last: usize) -> Result<Tensor<3>> {
        let (decoder, start, count) = (&self.decoder, self.length, tokens.dims()[1]);
        let logits = if self.decodes_by_graph && count == 1 && start > 0 {
            let position = Tensor::from_data([start as i32], &tokens.device());
            self.decode.call((tokens, position))??
        } else {
            let caches = self.decode.state_mut();
            // A cache does not count the tokens that the graph has written.
            for cache in caches.iter_mut() {
                if let Some(&held) = cache.lengths().first().filter(|held| **held < start) {
                    cache.advance(start - held)?;
                }
            }
            let tables = self.tables.clone().map(|it| it.narrow(0, start, count));
            let normed = decoder.normed(tokens, tables, |layer, [query, key, value], options| {
                caches[layer].append(key, value).and_then(|()| caches[layer].attend(query, options))
            })?;
            decoder.head.forward(normed.narrow(1, count - last, last))?
        };
        self.length += count;
        Ok(logits)
    }

    /// The caches keep their memory, which the graph would hold anyway.
    fn forget(&mut self) {
        for cache in self.decode.state_mut() {
            cache.truncate(&vec![0; cache.lengths().len()]).expect("there is a length for each sequence");
        }
        self.length = 0;
    }
}
