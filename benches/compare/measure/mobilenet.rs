//! A network of MobileNetV2's shape, on Burn's stock modules.

use burn::nn::{Linear, LinearConfig};
use burn::prelude::*;

use super::call::{Call, noise};
use super::resnet::Layer;

/// For each stage: how much its blocks widen, their channels, how many there are, and the first one's stride.
const STAGES: [[usize; 4]; 7] =
    [[1, 16, 1, 1], [6, 24, 2, 2], [6, 32, 3, 2], [6, 64, 4, 2], [6, 96, 3, 1], [6, 160, 3, 2], [6, 320, 1, 1]];

#[derive(Module, Debug)]
struct MobileNet {
    stem: Layer,
    blocks: Vec<Block>,
    last: Layer,
    head: Linear,
}

#[derive(Module, Debug)]
struct Block {
    widening: Option<Layer>,
    depthwise: Layer,
    narrowing: Layer,
}

fn activated(x: Tensor<4>, layer: &Layer) -> Tensor<4> {
    layer.forward(x).clamp(0.0, 6.0)
}

impl MobileNet {
    fn new(device: &Device) -> Self {
        let (mut blocks, mut inputs) = (Vec::new(), 32);
        for [factor, outputs, count, stride] in STAGES {
            for nth in 0..count {
                let wide = factor * inputs;
                blocks.push(Block {
                    widening: (factor > 1).then(|| Layer::new([inputs, wide], 1, 1, device)),
                    depthwise: Layer::grouped([wide; 2], 3, if nth == 0 { stride } else { 1 }, wide, device),
                    narrowing: Layer::new([wide, outputs], 1, 1, device),
                });
                inputs = outputs;
            }
        }
        let (stem, last) = (Layer::new([3, 32], 3, 2, device), Layer::new([inputs, 1280], 1, 1, device));
        Self { stem, blocks, last, head: LinearConfig::new(1280, 1000).init(device) }
    }

    fn logits(&self, images: Tensor<4>) -> Tensor<2> {
        let features = self.blocks.iter().fold(activated(images, &self.stem), |x, block| {
            let branch =
                block.narrowing.forward(block.widening.iter().chain([&block.depthwise]).fold(x.clone(), activated));
            if branch.dims() == x.dims() { branch + x } else { branch }
        });
        self.head
            .forward(burn::tensor::module::adaptive_avg_pool2d(activated(features, &self.last), [1, 1]).flatten(1, 3))
    }
}

/// Inference on one batch of square images.
pub fn classify([batch, side]: [usize; 2], device: &Device) -> Call {
    Device::flex().seed(0);
    let model = MobileNet::new(device).load_record(MobileNet::new(&Device::flex()).into_record());
    let images = noise([batch, 3, side, side], 1, device);
    Box::new(move || vec![model.logits(images.clone()).into()])
}
