//! ResNet-18, on Burn's stock modules.

use std::f64::consts::SQRT_2;

use burn::nn::conv::{Conv2d, Conv2dConfig};
use burn::nn::loss::CrossEntropyLossConfig;
use burn::nn::pool::{MaxPool2d, MaxPool2dConfig};
use burn::nn::{BatchNorm, BatchNormConfig, Initializer, Linear, LinearConfig, PaddingConfig2d};
use burn::optim::{GradientsParams, SgdConfig};
use burn::prelude::*;
use burn::tensor::activation::relu;

use super::call::{Call, noise};

const CLASSES: usize = 10;

#[derive(Module, Debug)]
struct ResNet {
    stem: Layer,
    pool: MaxPool2d,
    blocks: Vec<Block>,
    head: Linear,
}

#[derive(Module, Debug)]
struct Block {
    first: Layer,
    second: Layer,
    shortcut: Option<Layer>,
}

#[derive(Module, Debug)]
pub struct Layer {
    convolution: Conv2d,
    norm: BatchNorm,
}

impl Layer {
    pub fn new(channels: [usize; 2], kernel: usize, stride: usize, device: &Device) -> Self {
        Self::grouped(channels, kernel, stride, 1, device)
    }

    pub fn grouped(channels: [usize; 2], kernel: usize, stride: usize, groups: usize, device: &Device) -> Self {
        let (half, config) =
            (kernel / 2, Conv2dConfig::new(channels, [kernel; 2]).with_stride([stride; 2]).with_bias(false));
        // Burn's default would fade the signal before the logits of an untrained network, which then show no fault.
        let config = config.with_initializer(Initializer::KaimingNormal { gain: SQRT_2, fan_out_only: false });
        let convolution =
            config.with_groups(groups).with_padding(PaddingConfig2d::Explicit(half, half, half, half)).init(device);
        Self { convolution, norm: BatchNormConfig::new(channels[1]).init(device) }
    }

    pub fn forward(&self, x: Tensor<4>) -> Tensor<4> {
        self.norm.forward(self.convolution.forward(x))
    }
}

impl ResNet {
    fn new(device: &Device) -> Self {
        let block = |pair: &[usize]| {
            let ([inputs, outputs], stride) = ([pair[0], pair[1]], pair[1] / pair[0]);
            Block {
                first: Layer::new([inputs, outputs], 3, stride, device),
                second: Layer::new([outputs; 2], 3, 1, device),
                shortcut: (stride > 1).then(|| Layer::new([inputs, outputs], 1, stride, device)),
            }
        };
        let blocks = [64, 64, 64, 128, 128, 256, 256, 512, 512].windows(2).map(block).collect();
        let pool = MaxPool2dConfig::new([3, 3])
            .with_strides([2, 2])
            .with_padding(PaddingConfig2d::Explicit(1, 1, 1, 1))
            .init();
        Self {
            stem: Layer::new([3, 64], 7, 2, device),
            pool,
            blocks,
            head: LinearConfig::new(512, CLASSES).init(device),
        }
    }

    fn logits(&self, images: Tensor<4>) -> Tensor<2> {
        let pooled = self.pool.forward(relu(self.stem.forward(images)));
        let features = self.blocks.iter().fold(pooled, |x, Block { first, second, shortcut }| {
            let branch = second.forward(relu(first.forward(x.clone())));
            relu(branch + shortcut.iter().fold(x, |x, it| it.forward(x)))
        });
        self.head.forward(features.mean_dims(&[2, 3]).flatten(1, 3))
    }
}

/// Steps of plain SGD on one batch of square images. Each gives its loss.
pub fn steps([batch, side]: [usize; 2], device: Device) -> Call {
    Device::flex().seed(0);
    let weights = ResNet::new(&Device::flex()).into_record();
    let (mut model, mut optimizer) = (Some(ResNet::new(&device).load_record(weights)), SgdConfig::new().init());
    let (images, labels) = (
        noise([batch, 3, side, side], 1, &device),
        Tensor::<1, Int>::arange(0..batch as i64, &device) % CLASSES as i64,
    );
    Box::new(move || {
        let learner = model.take().unwrap();
        let loss = CrossEntropyLossConfig::new().init(&device).forward(learner.logits(images.clone()), labels.clone());
        let gradients = GradientsParams::from_grads(loss.backward(), &learner);
        model = Some(optimizer.step(1e-4, learner, gradients));
        vec![loss.into()]
    })
}
