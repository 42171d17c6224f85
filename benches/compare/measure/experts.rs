//! One mixture-of-experts layer under skewed routing, forward and backward.

use std::fmt;

use burn::prelude::*;
use burn::tensor::IndexingUpdateOp;
use burn::tensor::activation::silu;
use burn_tile::ops::{self, Activation};
use serde::{Deserialize, Serialize};

use super::call::{Call, Held, noise};

const CHOICES: usize = 2;

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Layer {
    tokens: usize,
    width: usize,
    inner: usize,
    /// With none, one dense gated MLP takes as many rows.
    experts: Option<usize>,
}

impl Layer {
    pub fn all(on_gpu: bool) -> [Self; 2] {
        let [tokens, width, inner] = if on_gpu { [8192, 1024, 2048] } else { [1024, 256, 256] };
        [8, 64].map(|experts| Self { tokens, width, inner, experts: Some(experts) })
    }

    pub fn dense(self) -> Self {
        Self { experts: None, ..self }
    }

    /// Unless it is `fused`, it loops over the experts, with their rows known beforehand.
    pub fn prepare(self, fused: bool, device: &Device) -> Call {
        let (Self { tokens, width, inner, .. }, count) = (self, self.experts.unwrap_or(1));
        let rows = if self.experts.is_some() { tokens } else { CHOICES * tokens };
        let (x, upstream) = (noise([rows, width], 1, device).require_grad(), noise([rows, width], 2, device));
        let shares = noise([tokens, CHOICES], 3, device).require_grad();
        let stacked = [(4, width, inner), (5, width, inner), (6, inner, width)].map(|(seed, inputs, outputs)| {
            (noise([count, inputs, outputs], seed, device) / (inputs as f32).sqrt()).require_grad()
        });
        let apart: Vec<[Tensor<2>; 3]> = (0..count)
            .map(|nth| stacked.clone().map(|it| it.narrow(0, nth, 1).squeeze_dim(0).detach().require_grad()))
            .collect();

        let chosen = skewed(tokens * CHOICES, count);
        let indices = |values: Vec<i32>| Tensor::<1, Int>::from_data(&values[..], device);
        let entries = |expert: usize| (0..).zip(&chosen).filter(move |it| *it.1 == expert as i32).map(|it| it.0);
        let routes: Vec<_> = (0..count)
            .filter(|expert| entries(*expert).next().is_some())
            .map(|expert| {
                (
                    expert,
                    indices(entries(expert).collect()),
                    indices(entries(expert).map(|it| it / CHOICES as i32).collect()),
                )
            })
            .collect();
        let choices = indices(chosen.clone()).reshape([tokens, CHOICES]);
        Box::new(move || {
            let looped = |sum: Tensor<2>, (expert, entries, tokens): &(usize, Tensor<1, Int>, Tensor<1, Int>)| {
                let ([gate, up, down], own) = (apart[*expert].clone(), x.clone().select(0, tokens.clone()));
                let share = shares.clone().reshape([-1, 1]).select(0, entries.clone());
                let result = (silu(own.clone().matmul(gate)) * own.matmul(up)).matmul(down) * share;
                sum.select_assign(0, tokens.clone(), result, IndexingUpdateOp::Add)
            };
            let y = match (self.experts, fused) {
                (Some(_), true) => {
                    ops::gated_experts(x.clone(), choices.clone(), shares.clone(), stacked.clone(), Activation::Silu)
                        .unwrap()
                }
                (Some(_), false) => routes.iter().fold(x.zeros_like(), looped),
                (None, _) => {
                    let [gate, up, down] = apart[0].clone();
                    ops::linear(
                        ops::gated_linear(x.clone(), (gate, None), (up, None), Activation::Silu).unwrap(),
                        down,
                        None,
                    )
                }
            };
            let gradients = (y.clone() * upstream.clone()).backward();
            vec![y.into(), x.grad(&gradients).unwrap().into(), Held::keeping(gradients)]
        })
    }
}

/// Expert `n` is drawn with a weight of `1 / (n + 1)`.
fn skewed(count: usize, experts: usize) -> Vec<i32> {
    let (weight, mut random) = (|nth: usize| 1.0 / (nth + 1) as f64, fastrand::Rng::with_seed(0));
    let draw = |_| {
        let mut left = random.f64() * (0..experts).map(weight).sum::<f64>();
        let is_drawn = |nth: &usize| {
            left -= weight(*nth);
            left < 0.0
        };
        (0..experts).find(is_drawn).unwrap_or(0) as i32
    };
    (0..count).map(draw).collect()
}

impl fmt::Display for Layer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} experts {}>{}, {} tokens", self.experts.unwrap_or(1), self.width, self.inner, self.tokens)
    }
}
