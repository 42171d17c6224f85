//! A Llama as anyone would write it in Burn. It calls nothing of `burn-tile`'s.

use anyhow::Result;
use burn::module::{Param, ParamId};
use burn::nn::{Linear, RmsNorm, RmsNormConfig, RotaryEncoding, RotaryEncodingConfig};
use burn::prelude::*;
use burn::tensor::IndexingUpdateOp;
use burn::tensor::activation::{silu, softmax};
use burn_tile::ops::Pairing;

use super::adapter::Adapter;
use super::config::LlamaConfig;
use super::linears::Linears;
use super::matrix::Matrix;
use super::model::Model;
use super::pretrained::PretrainedLlama;
use super::projection::Projection;
use super::storage::Storage;
use super::weights::Experts;

pub struct Plain {
    pub layers: Vec<Layer>,
    /// Each layer's keys and values so far.
    caches: Vec<[Option<Tensor<4>>; 2]>,
    rotary: Rotary,
    norm: RmsNorm,
    head: Sharded,
    config: LlamaConfig,
    length: usize,
}

#[derive(Module, Debug)]
pub struct Layer {
    norms: [RmsNorm; 2],
    head_norms: Option<[RmsNorm; 2]>,
    /// One for each [`Projection`] that the model has.
    projections: Vec<Sharded>,
    #[module(skip)]
    experts: Option<Experts>,
}

/// A layer whose weight may pass the device's largest buffer.
#[derive(Module, Debug)]
struct Sharded {
    shards: Vec<Linear>,
}

impl Sharded {
    fn new(linears: &Linears) -> Self {
        let linear = |(weight, bias): (_, Option<_>)| Linear { weight: frozen(weight), bias: bias.map(frozen) };
        Self { shards: linears.tensors().expect("Burn holds its weights").into_iter().map(linear).collect() }
    }

    fn forward(&self, input: Tensor<3>) -> Tensor<3> {
        match &self.shards[..] {
            [only] => only.forward(input),
            shards => Tensor::cat(shards.iter().map(|it| it.forward(input.clone())).collect(), 2),
        }
    }
}

fn frozen<const D: usize>(tensor: Tensor<D>) -> Param<Tensor<D>> {
    Param::initialized(ParamId::new(), tensor)
}

enum Rotary {
    Burns(RotaryEncoding),
    /// The cosines and the sines, each once for either half.
    RotateHalf([Tensor<2>; 2]),
}

impl Plain {
    pub fn load(
        pretrained: &PretrainedLlama,
        adapter: Option<&Adapter>,
        positions: usize,
        device: &Device,
    ) -> Result<Self> {
        let (config, weights) = (pretrained.config.clone(), pretrained.weights());
        let placement = weights.placement(device)?;
        let norm = |gamma: Tensor<1>, epsilon| {
            let mut norm = RmsNormConfig::new(gamma.dims()[0]).with_epsilon(epsilon).init(device);
            norm.gamma = frozen(gamma);
            norm
        };
        // Burn has no tensor in blocks, and an adapter is added to a weight in floats.
        let linears = |matrix: Matrix, biases: &[f32], is_adapted: bool| {
            let is_widened = is_adapted || matches!(matrix.storage, Storage::Blocks(_));
            Linears::new(vec![if is_widened { matrix.converted(weights.floats)? } else { matrix }], biases, &placement)
        };
        let layer = |nth: usize| {
            let projection = |it: &Projection| {
                let (mut matrices, biases) = weights.projections(nth, &[*it])?;
                let pair = adapter.and_then(|adapter| Some((adapter.pair(nth, *it)?, adapter.scale())));
                let mut linears = linears(matrices.remove(0), &biases, pair.is_some())?;
                pair.into_iter().for_each(|(pair, scale)| linears.adapt(0, pair.factors(), scale));
                linears.merge();
                Ok(Sharded::new(&linears))
            };
            let projections = Projection::all(&config).iter().map(projection).collect::<Result<_>>()?;
            let block = weights.block(nth, &placement)?;
            Ok(Layer {
                norms: block.norms.map(|it| norm(it, config.stream_epsilon())),
                head_norms: block.head_norms.map(|both| both.map(|it| norm(it, config.epsilon))),
                projections,
                experts: block.experts,
            })
        };
        let rotary = match config.pairing {
            Pairing::Halves => Rotary::RotateHalf(
                config.rotary_tables(0..positions, placement.dtype, device).map(|it| it.repeat_dim(1, 2)),
            ),
            Pairing::Neighbours => {
                let frequencies = |_| Tensor::from_data(&config.frequencies()[..], device);
                Rotary::Burns(
                    RotaryEncodingConfig::new(positions, config.head_size)
                        .init_with_frequency_scaling(frequencies, device),
                )
            }
        };
        let head = Sharded::new(&linears(weights.head(false)?, &[], false)?);
        let (layers, caches) =
            ((0..config.layers).map(layer).collect::<Result<_>>()?, vec![[None, None]; config.layers]);
        let norm = norm(weights.last_norm(&placement)?, config.stream_epsilon());
        Ok(Self { layers, caches, rotary, norm, head, config, length: 0 })
    }
}

impl Model for Plain {
    fn logits(&mut self, mut hidden: Tensor<3>, last: usize) -> Result<Tensor<3>> {
        let ([_, count, _], start, device) = (hidden.dims(), self.length, hidden.device());
        let turn: Box<dyn Fn(Tensor<4>) -> Tensor<4>> = match &self.rotary {
            // It computes in the device's default type.
            Rotary::Burns(rotary) => Box::new(move |x| {
                let dtype = x.dtype();
                rotary.apply(x.cast(rotary.freq_complex.dtype()), start).cast(dtype)
            }),
            Rotary::RotateHalf(tables) => {
                let [cos, sin] = tables.clone().map(|it| it.narrow(0, start, count).unsqueeze::<4>());
                Box::new(move |x| x.clone() * cos.clone() + rotate_half(x) * sin.clone())
            }
        };
        let future = (count > 1)
            .then(|| Tensor::<2, Bool>::tril_mask([count, start + count], start as i64, &device).unsqueeze());
        for (nth, (layer, cache)) in self.layers.iter().zip(&mut self.caches).enumerate() {
            let window = self.config.variant.window(nth).filter(|it| start + count > *it);
            let past = window.map(|it| {
                Tensor::<2, Bool>::triu_mask([count, start + count], start as i64 + 1 - it as i64, &device).unsqueeze()
            });
            let hidden_keys = future.clone().into_iter().chain(past).reduce(Tensor::bool_or);
            hidden = hidden.clone() + layer.attend(hidden, cache, &turn, hidden_keys, &self.config);
            hidden = hidden.clone() + layer.feed_forward(layer.norms[1].forward(hidden));
        }
        self.length += count;
        Ok(self.head.forward(self.norm.forward(hidden.narrow(1, count - last, last))))
    }

    fn forget(&mut self) {
        self.caches.fill([None, None]);
        self.length = 0;
    }
}

impl Layer {
    fn attend(
        &self,
        hidden: Tensor<3>,
        cache: &mut [Option<Tensor<4>>; 2],
        turn: &dyn Fn(Tensor<4>) -> Tensor<4>,
        hidden_keys: Option<Tensor<4, Bool>>,
        config: &LlamaConfig,
    ) -> Tensor<3> {
        let ([batch, count, _], &LlamaConfig { heads, key_heads, head_size, .. }) = (hidden.dims(), config);
        let normed = self.norms[0].forward(hidden);
        let [query, key, value] = [0, 1, 2].map(|nth| {
            let heads = self.projections[nth].forward(normed.clone()).reshape([
                batch as i64,
                count as i64,
                -1,
                head_size as i64,
            ]);
            self.head_norms
                .iter()
                .filter_map(|it| it.get(nth))
                .fold(heads, |heads, norm| norm.forward(heads))
                .swap_dims(1, 2)
        });
        let (query, key) = (turn(query), turn(key));
        let [keys, values] = [(0, key), (1, value)].map(|(nth, new)| {
            let all = match cache[nth].take() {
                Some(earlier) => Tensor::cat(vec![earlier, new], 2),
                None => new,
            };
            cache[nth].insert(all).clone()
        });
        let length = keys.dims()[2];
        let [keys, values] = [keys, values].map(|it| {
            let apart = it.unsqueeze_dim::<5>(2).expand([batch, key_heads, heads / key_heads, length, head_size]);
            apart.reshape([batch, heads, length, head_size])
        });
        let scores = query.matmul(keys.transpose()) * config.attention_scale();
        let scores = hidden_keys.into_iter().fold(scores, |scores, mask| scores.mask_fill(mask, f32::NEG_INFINITY));
        let attended = softmax(scores, 3).matmul(values);
        self.projections[3].forward(attended.swap_dims(1, 2).reshape([batch, count, heads * head_size]))
    }

    /// Every expert takes every token, and those that were not chosen get a share of 0.
    fn feed_forward(&self, normed: Tensor<3>) -> Tensor<3> {
        let Some(Experts { router, shards, chosen }) = &self.experts else {
            let [gate, up, down] = [4, 5, 6].map(|nth| &self.projections[nth]);
            return down.forward(silu(gate.forward(normed.clone())) * up.forward(normed));
        };
        let logits = normed.clone().matmul(router.clone().unsqueeze());
        let (greatest, choices) = logits.clone().topk_with_indices(*chosen, 2);
        let shares =
            logits.zeros_like().scatter(2, choices, softmax(greatest, 2), IndexingUpdateOp::Add).swap_dims(0, 2);
        let each = shards[0][0].dims()[0];
        let parts = shards.iter().cloned().enumerate().map(|(nth, [gate, up, down])| {
            let shares = shares.clone().narrow(0, nth * each, gate.dims()[0]);
            ((silu(normed.clone().matmul(gate)) * normed.clone().matmul(up)).matmul(down) * shares).sum_dim(0)
        });
        parts.reduce(Tensor::add).expect("there is an expert")
    }
}

fn rotate_half(x: Tensor<4>) -> Tensor<4> {
    let half = x.dims()[3] / 2;
    let (first, second) = (x.clone().narrow(3, 0, half), x.narrow(3, half, half));
    Tensor::cat(vec![-second, first], 3)
}
