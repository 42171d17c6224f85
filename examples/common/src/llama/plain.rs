//! A Llama as anyone would write it in Burn. It names nothing of `burn-tile`'s but a setting of the config.

use anyhow::Result;
use burn::module::Param;
use burn::nn::{Linear, RmsNorm, RmsNormConfig, RotaryEncoding, RotaryEncodingConfig};
use burn::prelude::*;
use burn::tensor::activation::{silu, softmax};
use burn_tile::ops::Pairing;

use super::config::LlamaConfig;
use super::matrix::Matrix;
use super::model::Model;
use super::pretrained::PretrainedLlama;

pub struct Plain {
    layers: Vec<Layer>,
    rotary: Rotary,
    norm: RmsNorm,
    head: Linear,
    config: LlamaConfig,
    length: usize,
}

struct Layer {
    norms: [RmsNorm; 2],
    projections: [Linear; 3],
    output: Linear,
    gate: Linear,
    up: Linear,
    down: Linear,
    /// The keys and the values so far.
    cache: [Option<Tensor<4>>; 2],
}

enum Rotary {
    Burns(RotaryEncoding),
    /// The cosines and the sines, each once for either half.
    RotateHalf([Tensor<2>; 2]),
}

impl Plain {
    pub fn load(pretrained: &PretrainedLlama, positions: usize, device: &Device) -> Result<Self> {
        let config = pretrained.config.clone();
        let linear = |weight: Tensor<2>| Linear { weight: Param::from_tensor(weight), bias: None };
        let uploaded = |weight: Matrix| linear(weight.upload(device));
        let norm = |gamma| {
            let mut norm = RmsNormConfig::new(config.width).with_epsilon(config.epsilon).init(device);
            norm.gamma = Param::from_tensor(gamma);
            norm
        };
        let layer = |nth: usize| {
            let it = pretrained.block(nth, device)?;
            let [output, gate, up, down] = [it.output, it.gate, it.up, it.down].map(uploaded);
            Ok(Layer {
                norms: it.norms.map(norm),
                projections: it.projections.map(uploaded),
                output,
                gate,
                up,
                down,
                cache: [None, None],
            })
        };
        let rotary = match config.pairing {
            Pairing::Halves => {
                Rotary::RotateHalf(pretrained.rotary_tables(positions, device).map(|it| it.repeat_dim(1, 2)))
            }
            Pairing::Neighbours => {
                let frequencies = |_| Tensor::from_data(&config.frequencies()[..], device);
                Rotary::Burns(
                    RotaryEncodingConfig::new(positions, config.head_size)
                        .init_with_frequency_scaling(frequencies, device),
                )
            }
        };
        let (gamma, head) = pretrained.head(device)?;
        let layers = (0..config.layers).map(layer).collect::<Result<_>>()?;
        Ok(Self { layers, rotary, norm: norm(gamma), head: linear(head), config, length: 0 })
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
        for layer in &mut self.layers {
            hidden = hidden.clone() + layer.attend(hidden, &turn, future.clone(), &self.config);
            let normed = layer.norms[1].forward(hidden.clone());
            hidden = hidden + layer.down.forward(silu(layer.gate.forward(normed.clone())) * layer.up.forward(normed));
        }
        self.length += count;
        Ok(self.head.forward(self.norm.forward(hidden.narrow(1, count - last, last))))
    }

    fn forget(&mut self) {
        self.layers.iter_mut().for_each(|it| it.cache = [None, None]);
        self.length = 0;
    }
}

impl Layer {
    fn attend(
        &mut self,
        hidden: Tensor<3>,
        turn: &dyn Fn(Tensor<4>) -> Tensor<4>,
        future: Option<Tensor<4, Bool>>,
        config: &LlamaConfig,
    ) -> Tensor<3> {
        let ([batch, count, _], &LlamaConfig { heads, key_heads, head_size, .. }) = (hidden.dims(), config);
        let normed = self.norms[0].forward(hidden);
        let project = |layer: &Linear| {
            layer.forward(normed.clone()).reshape([batch as i64, count as i64, -1, head_size as i64]).swap_dims(1, 2)
        };
        let [query, key, value] = self.projections.each_ref().map(project);
        let (query, key) = (turn(query), turn(key));
        let [keys, values] = [(0, key), (1, value)].map(|(nth, new)| {
            let all = match self.cache[nth].take() {
                Some(earlier) => Tensor::cat(vec![earlier, new], 2),
                None => new,
            };
            self.cache[nth].insert(all).clone()
        });
        let length = keys.dims()[2];
        let [keys, values] = [keys, values].map(|it| {
            let apart = it.unsqueeze_dim::<5>(2).expand([batch, key_heads, heads / key_heads, length, head_size]);
            apart.reshape([batch, heads, length, head_size])
        });
        let scores = query.matmul(keys.transpose()) / (head_size as f64).sqrt();
        let scores = future.into_iter().fold(scores, |scores, future| scores.mask_fill(future, f32::NEG_INFINITY));
        let attended = softmax(scores, 3).matmul(values);
        self.output.forward(attended.swap_dims(1, 2).reshape([batch, count, heads * head_size]))
    }
}

fn rotate_half(x: Tensor<4>) -> Tensor<4> {
    let half = x.dims()[3] / 2;
    let (first, second) = (x.clone().narrow(3, 0, half), x.narrow(3, half, half));
    Tensor::cat(vec![-second, first], 3)
}
