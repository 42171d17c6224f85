//! A Llama on `burn-tile`'s ops.

use std::sync::Arc;

use anyhow::Result;
use burn::prelude::*;
use burn::tensor::ops::AttentionModuleOptions;
use burn_tile::ops::{self, Activation, KvCache};
use burn_tile::{Error, Replay};

use super::config::LlamaConfig;
use super::matrix::Matrix;
use super::model::Model;
use super::pretrained::PretrainedLlama;

/// From one token and its position to its logits. The state is each layer's cache.
type Decode = Replay<'static, (Tensor<3>, Tensor<1, Int>), Result<Tensor<3>, Error>, Vec<KvCache>>;

pub struct Fused {
    weights: Arc<Weights>,
    decode: Decode,
    decodes_by_graph: bool,
    length: usize,
}

struct Weights {
    layers: Vec<Layer>,
    /// Before each layer's attention, and then before the head.
    norms: Vec<Tensor<1>>,
    tables: [Tensor<2>; 2],
    head: Tensor<2>,
    config: LlamaConfig,
}

struct Layer {
    /// Those of the queries, the keys and the values, side by side.
    projections: Tensor<2>,
    output: Tensor<2>,
    mlp_norm: Tensor<1>,
    gate: Tensor<2>,
    up: Tensor<2>,
    down: Tensor<2>,
}

impl Fused {
    pub fn load(pretrained: &PretrainedLlama, positions: usize, device: &Device) -> Result<Self> {
        let (mut layers, mut norms) = (Vec::new(), Vec::new());
        for nth in 0..pretrained.config.layers {
            let it = pretrained.block(nth, device)?;
            let ([attention_norm, mlp_norm], stacked) = (it.norms, Matrix::stacked(it.projections.into())?);
            let [projections, output, gate, up, down] =
                [stacked, it.output, it.gate, it.up, it.down].map(|it| it.upload(device));
            layers.push(Layer { projections, output, mlp_norm, gate, up, down });
            norms.push(attention_norm);
        }
        let (norm, head) = pretrained.head(device)?;
        norms.push(norm);
        let (tables, caches) =
            (pretrained.rotary_tables(positions, device), vec![KvCache::new(positions); layers.len()]);
        let weights = Arc::new(Weights { layers, norms, tables, head, config: pretrained.config.clone() });
        let captured = weights.clone();
        let decode = Decode::with_state(caches, move |caches, (token, position)| {
            let tables = captured.tables.clone().map(|it| it.select(0, position.clone()));
            layer(captured.normed(caches, token, tables, Some(&position))?, &captured.head)
        });
        // Each prompt changes the caches' lengths, so an earlier graph would not serve again.
        Ok(Self { weights, decode: decode.with_capacity(1), decodes_by_graph: false, length: 0 })
    }

    /// It then runs a prompt as before, and single tokens by a recorded graph.
    pub fn decoding_by_graph(self) -> Self {
        Self { decodes_by_graph: true, ..self }
    }
}

impl Weights {
    /// With a `position`, it takes one token, and only the device knows where that lies.
    fn normed(
        &self,
        caches: &mut [KvCache],
        mut hidden: Tensor<3>,
        tables: [Tensor<2>; 2],
        position: Option<&Tensor<1, Int>>,
    ) -> Result<Tensor<3>, Error> {
        let ([batch, count, _], LlamaConfig { heads, key_heads, head_size, epsilon, pairing, .. }) =
            (hidden.dims(), self.config.clone());
        let ([cos, sin], options) =
            (tables.map(Tensor::unsqueeze::<4>), AttentionModuleOptions { is_causal: true, ..Default::default() });
        let mut normed = ops::try_rms_norm(hidden.clone(), self.norms[0].clone(), epsilon)?;
        for ((it, cache), next_norm) in self.layers.iter().zip(caches).zip(&self.norms[1..]) {
            let all = layer(normed, &it.projections)?
                .reshape([batch, count, heads + 2 * key_heads, head_size])
                .swap_dims(1, 2);
            let turned = ops::rotary(all.clone().narrow(1, 0, heads + key_heads), cos.clone(), sin.clone(), pairing)?;
            let (query, key) = (turned.clone().narrow(1, 0, heads), turned.narrow(1, heads, key_heads));
            let value = all.narrow(1, heads + key_heads, key_heads);
            let attended = match position {
                Some(position) => cache.attend_at(position.clone(), [query, key, value], options)?,
                None => cache.append(key, value).and_then(|()| cache.attend(query, options))?,
            };
            let attended = layer(attended.swap_dims(1, 2).reshape([batch, count, heads * head_size]), &it.output)?;
            (normed, hidden) = ops::add_rms_norm(attended, hidden, it.mlp_norm.clone(), epsilon)?;
            let gated = ops::gated_linear(normed, (it.gate.clone(), None), (it.up.clone(), None), Activation::Silu)?;
            (normed, hidden) = ops::add_rms_norm(layer(gated, &it.down)?, hidden, next_norm.clone(), epsilon)?;
        }
        Ok(normed)
    }
}

impl Model for Fused {
    fn logits(&mut self, tokens: Tensor<3>, last: usize) -> Result<Tensor<3>> {
        let (weights, start, count) = (&self.weights, self.length, tokens.dims()[1]);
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
            let tables = weights.tables.clone().map(|it| it.narrow(0, start, count));
            layer(weights.normed(caches, tokens, tables, None)?.narrow(1, count - last, last), &weights.head)?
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

fn layer(input: Tensor<3>, weight: &Tensor<2>) -> Result<Tensor<3>, Error> {
    ops::linear_with(input, weight.clone(), None, Activation::Identity)
}
