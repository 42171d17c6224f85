//! A Llama on `burn-tile`'s ops.

use anyhow::Result;
use burn::prelude::*;
use burn::tensor::ops::AttentionModuleOptions;
use burn_tile::ops::{self, Activation, KvCache};

use super::config::LlamaConfig;
use super::matrix::Matrix;
use super::model::Model;
use super::pretrained::PretrainedLlama;

pub struct Fused {
    layers: Vec<Layer>,
    /// Before each layer's attention, and then before the head.
    norms: Vec<Tensor<1>>,
    tables: [Tensor<2>; 2],
    head: Tensor<2>,
    config: LlamaConfig,
    length: usize,
}

struct Layer {
    /// Those of the queries, the keys and the values, side by side.
    projections: Tensor<2>,
    output: Tensor<2>,
    mlp_norm: Tensor<1>,
    gate: Tensor<2>,
    up: Tensor<2>,
    down: Tensor<2>,
    cache: KvCache,
}

impl Fused {
    pub fn load(pretrained: &PretrainedLlama, positions: usize, device: &Device) -> Result<Self> {
        let (mut layers, mut norms) = (Vec::new(), Vec::new());
        for nth in 0..pretrained.config.layers {
            let it = pretrained.block(nth, device)?;
            let ([attention_norm, mlp_norm], stacked) = (it.norms, Matrix::stacked(it.projections.into())?);
            let [projections, output, gate, up, down] =
                [stacked, it.output, it.gate, it.up, it.down].map(|it| it.upload(device));
            layers.push(Layer { projections, output, mlp_norm, gate, up, down, cache: KvCache::new(positions) });
            norms.push(attention_norm);
        }
        let (norm, head) = pretrained.head(device)?;
        norms.push(norm);
        Ok(Self {
            layers,
            norms,
            tables: pretrained.rotary_tables(positions, device),
            head,
            config: pretrained.config.clone(),
            length: 0,
        })
    }

    /// The positions that it has been fed, not counting [`Self::logits_at`].
    pub fn length(&self) -> usize {
        self.length
    }

    /// Counts the tokens that [`Self::logits_at`] was given, up to this `length`.
    pub fn catch_up(&mut self, length: usize) -> Result<()> {
        self.layers.iter_mut().try_for_each(|it| it.cache.advance(length - self.length))?;
        self.length = length;
        Ok(())
    }

    /// For one token whose position only the device knows.
    pub fn logits_at(&mut self, token: Tensor<3>, position: &Tensor<1, Int>) -> Result<Tensor<3>> {
        let tables = self.tables.clone().map(|it| it.select(0, position.clone()));
        let normed = self.normed(token, tables, Some(position))?;
        Ok(layer(normed, &self.head)?)
    }

    fn normed(
        &mut self,
        mut hidden: Tensor<3>,
        tables: [Tensor<2>; 2],
        position: Option<&Tensor<1, Int>>,
    ) -> Result<Tensor<3>> {
        let ([batch, count, _], LlamaConfig { heads, key_heads, head_size, epsilon, pairing, .. }) =
            (hidden.dims(), self.config.clone());
        let ([cos, sin], options) =
            (tables.map(Tensor::unsqueeze::<4>), AttentionModuleOptions { is_causal: true, ..Default::default() });
        let mut normed = ops::try_rms_norm(hidden.clone(), self.norms[0].clone(), epsilon)?;
        for (it, next_norm) in self.layers.iter_mut().zip(&self.norms[1..]) {
            let all = layer(normed, &it.projections)?
                .reshape([batch, count, heads + 2 * key_heads, head_size])
                .swap_dims(1, 2);
            let turned = ops::rotary(all.clone().narrow(1, 0, heads + key_heads), cos.clone(), sin.clone(), pairing)?;
            let (query, key) = (turned.clone().narrow(1, 0, heads), turned.narrow(1, heads, key_heads));
            let value = all.narrow(1, heads + key_heads, key_heads);
            let attended = match position {
                Some(position) => it.cache.attend_at(position.clone(), [query, key, value], options)?,
                None => it.cache.append(key, value).and_then(|()| it.cache.attend(query, options))?,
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
        let count = tokens.dims()[1];
        let normed = self.normed(tokens, self.tables.clone().map(|it| it.narrow(0, self.length, count)), None)?;
        self.length += count;
        Ok(layer(normed.narrow(1, count - last, last), &self.head)?)
    }

    fn forget(&mut self) {
        self.layers.iter_mut().for_each(|it| it.cache = KvCache::new(it.cache.capacity()));
        self.length = 0;
    }
}

fn layer(input: Tensor<3>, weight: &Tensor<2>) -> Result<Tensor<3>, burn_tile::Error> {
    ops::linear_with(input, weight.clone(), None, Activation::Identity)
}
