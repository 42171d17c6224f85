//! Work that padding or ignored targets could spare.

use burn::prelude::*;
use burn_tile::ops::{self, LossOptions};
use burn_tile_examples::bert::config::BertConfig;
use burn_tile_examples::bert::model::{Embedder, Form, Pooling};
use burn_tile_examples::pretrained::Architecture;
use serde_json::json;

use super::call::{Call, Held, noise};

/// The longest is 40, and 60% of their padded batch is padding.
const LENGTHS: [usize; 8] = [40, 6, 9, 22, 12, 14, 8, 17];

/// A model of all-MiniLM-L6-v2's shape, with random weights, on `scale` times those sentences.
pub fn minilm(form: Form, scale: usize, device: &Device) -> Call {
    let config = BertConfig::parse(json!({
        "model_type": "bert", "vocab_size": 30_522, "hidden_size": 384, "intermediate_size": 1536,
        "num_attention_heads": 12, "num_hidden_layers": 6, "max_position_embeddings": 512,
    }));
    let (config, host, mut random) = (config.unwrap(), Device::flex(), fastrand::Rng::with_seed(0));
    host.seed(0);
    let embedder =
        Embedder::new(config.init(device).load_record(config.init(&host).into_record()), Pooling::Mean, device);
    let sentence = |length: &usize| (0..*length).map(|_| random.u32(..30_522)).collect();
    let sentences: Vec<Vec<u32>> = LENGTHS.repeat(scale).iter().map(sentence).collect();
    Box::new(move || {
        vec![embedder.embed(&sentences.iter().map(Vec::as_slice).collect::<Vec<_>>(), form).unwrap().into()]
    })
}

/// A masked language model's head, forward and backward. It is given all `tokens`, of which 15% count, or just those.
pub fn sparse_head([tokens, features, classes]: [usize; 3], only_live: bool, device: &Device) -> Call {
    let live: Vec<i32> = (0..tokens as i32).filter(|it| it * 7 % 20 < 3).collect();
    let kept = if only_live { live.clone() } else { (0..tokens as i32).collect() };
    let targets: Vec<i32> =
        kept.iter().map(|it| if live.contains(it) { it * 7919 % classes as i32 } else { -100 }).collect();
    let [kept, targets] = [kept, targets].map(|it| Tensor::<1, Int>::from_data(&it[..], device));
    let hidden = noise([tokens, features], 1, device).select(0, kept).require_grad();
    let weight = (noise([features, classes], 2, device) / (features as f32).sqrt()).require_grad();
    let options = if only_live { LossOptions::default() } else { LossOptions::default().with_ignored(-100) };
    Box::new(move || {
        let loss =
            ops::linear_cross_entropy_with(hidden.clone(), weight.clone(), None, targets.clone(), &options).unwrap();
        let gradients = loss.backward();
        vec![loss.into(), weight.grad(&gradients).unwrap().into(), Held::keeping(gradients)]
    })
}
