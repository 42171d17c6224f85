//! Models of Burn's stock modules whose layers are so small that the host sets their pace.

use std::sync::Arc;
use std::time::Instant;

use anyhow::{Result, ensure};
use burn::nn::LinearConfig;
use burn::nn::transformer::{TransformerEncoderConfig, TransformerEncoderInput};
use burn::prelude::*;
use burn::tensor::activation::gelu;
use burn_tile::Replay;
use burn_tile_examples::cnn::Cnn;
use serde::{Deserialize, Serialize};

use super::call::noise;

const REQUESTS_IN_A_ROUND: u64 = 20;

/// Runs a round of requests. It gives the seconds of one, and the values of all.
pub type Round = Box<dyn FnMut() -> Result<(f64, Vec<f32>)>>;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, clap::ValueEnum)]
pub enum Model {
    /// 16 residual layers of width 64, on one row
    Mlp,
    /// Burn's encoder with 4 layers of width 64, on 16 tokens
    Transformer,
    /// The example's CNN, on one image of 32 by 32
    Cnn,
}

impl Model {
    pub fn prepare(self, is_replayed: bool, device: &Device) -> Round {
        device.seed(0);
        match self {
            Self::Mlp => {
                let layers: Vec<_> = (0..16).map(|_| LinearConfig::new(64, 64).init(device)).collect();
                let forward = move |x| layers.iter().fold(x, |x: Tensor<2>, layer| x.clone() + gelu(layer.forward(x)));
                round([1, 64], is_replayed, device, forward)
            }
            Self::Transformer => {
                let encoder = TransformerEncoderConfig::new(64, 128, 4, 4).init(device);
                round([1, 16, 64], is_replayed, device, move |x| encoder.forward(TransformerEncoderInput::new(x)))
            }
            Self::Cnn => {
                let cnn = Cnn::new(10, device);
                round([1, 3, 32, 32], is_replayed, device, move |x| cnn.logits(x))
            }
        }
    }
}

/// A request takes an input that is on the device, and reads its result on the host.
fn round<const D: usize, const E: usize>(
    shape: [usize; D],
    is_replayed: bool,
    device: &Device,
    forward: impl Fn(Tensor<D>) -> Tensor<E> + Send + Sync + 'static,
) -> Round {
    let inputs: Vec<Tensor<D>> = (0..REQUESTS_IN_A_ROUND).map(|seed| noise(shape, seed, device)).collect();
    let forward = Arc::new(forward);
    let captured = forward.clone();
    let mut replay = Replay::new(move |input| captured(input));
    Box::new(move || {
        let (start, mut values) = (Instant::now(), Vec::new());
        for input in inputs.iter().cloned() {
            let result = if is_replayed { replay.call(input)? } else { forward(input) };
            values.extend(result.try_into_data()?.iter::<f32>());
        }
        ensure!(!is_replayed || replay.replays() > 0, "the device recorded no graph");
        Ok((start.elapsed().as_secs_f64() / inputs.len() as f64, values))
    })
}
