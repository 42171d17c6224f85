//! The convolutions of the benchmark, one pass at a time.

use std::fmt;

use burn::backend::Dispatch;
use burn::backend::ops::ModuleOps;
use burn::prelude::*;
use burn::tensor::module;
use burn::tensor::ops::ConvOptions;
use serde::{Deserialize, Serialize};

use super::call::{Call, noise};

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Pass {
    Forward,
    InputGradient,
    WeightGradient,
}

/// A square kernel over square images, padded by half the kernel.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Layer {
    batch: usize,
    channels: [usize; 2],
    side: usize,
    kernel: usize,
    stride: usize,
    groups: usize,
    channels_last: bool,
}

impl Layer {
    /// ResNet's first layer, and 3×3 and 1×1 layers from its stages. A CPU gets 2 images of half the size.
    pub fn resnet(on_gpu: bool) -> Vec<Self> {
        let layer = |channels, side, kernel, stride| Self::new(on_gpu, channels, side, kernel, stride);
        vec![
            Self { channels_last: false, ..layer([3, 64], 224, 7, 2) },
            layer([64, 64], 56, 3, 1),
            Self { channels_last: false, ..layer([64, 64], 56, 3, 1) },
            layer([64, 128], 56, 3, 2),
            layer([256, 256], 14, 3, 1),
            layer([256, 64], 56, 1, 1),
            layer([128, 512], 28, 1, 1),
            layer([256, 512], 56, 1, 2),
        ]
    }

    pub fn with_images(self, batch: usize) -> Self {
        Self { batch, ..self }
    }

    /// A grouped and a depthwise layer, and one layer on images of two sizes, whose memory should be the same.
    pub fn others(on_gpu: bool) -> Vec<Self> {
        let layer = |channels, side, groups| Self { groups, ..Self::new(on_gpu, [channels; 2], side, 3, 1) };
        vec![layer(128, 56, 32), layer(96, 56, 96), layer(16, 56, 1), layer(16, 224, 1)]
    }

    fn new(on_gpu: bool, channels: [usize; 2], side: usize, kernel: usize, stride: usize) -> Self {
        let (batch, side) = if on_gpu { (64, side) } else { (2, side / 2) };
        Self { batch, channels, side, kernel, stride, groups: 1, channels_last: true }
    }

    pub fn prepare(self, pass: Pass, device: &Device) -> Call {
        let Self { batch, channels: [inputs, outputs], side, kernel, stride, groups, channels_last } = self;
        let image = |channels, side, seed| match channels_last {
            true => noise([batch, side, side, channels], seed, device).permute([0, 3, 1, 2]),
            false => noise([batch, channels, side, side], seed, device),
        };
        let weight = noise([outputs, inputs / groups, kernel, kernel], 2, device);
        let operands = [image(inputs, side, 1), weight, image(outputs, side.div_ceil(stride), 3)];
        Box::new(move || {
            let options = ConvOptions::new([stride; 2], [kernel / 2; 2], [1, 1], groups);
            let [input, weight, gradient] = operands.clone();
            let result = match pass {
                Pass::Forward => module::conv2d(input, weight, None, options),
                Pass::WeightGradient => module::conv2d_weight_backward(input, weight, gradient, options),
                Pass::InputGradient => {
                    let [input, weight, gradient] = [input, weight, gradient].map(Tensor::into_dispatch);
                    Tensor::from_dispatch(Dispatch::conv2d_x_backward(input, weight, gradient, options))
                }
            };
            vec![result.into()]
        })
    }
}

impl fmt::Display for Layer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { batch, channels: [inputs, outputs], side, kernel, stride, groups, channels_last } = self;
        let order = if *channels_last { "NHWC" } else { "NCHW" };
        write!(f, "{kernel}x{kernel}/{stride} {inputs}>{outputs} g{groups} {batch}x{side}x{side} {order}")
    }
}
