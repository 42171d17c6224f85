//! A small image classifier made of Burn's stock modules. Nothing in this file knows of `burn-tile`.

use burn::nn::conv::{Conv2d, Conv2dConfig};
use burn::nn::loss::CrossEntropyLossConfig;
use burn::nn::{BatchNorm, BatchNormConfig, Linear, LinearConfig, PaddingConfig2d};
use burn::optim::{GradientsParams, ModuleOptimizer};
use burn::prelude::*;
use burn::tensor::activation::relu;

/// The input channels, output channels and stride of each 3×3 convolution.
const LAYERS: [[usize; 3]; 4] = [[3, 16, 1], [16, 32, 2], [32, 32, 2], [32, 64, 2]];

#[derive(Module, Debug)]
pub struct Cnn {
    convolutions: Vec<Conv2d>,
    norms: Vec<BatchNorm>,
    head: Linear,
}

impl Cnn {
    pub fn new(classes: usize, device: &Device) -> Self {
        let convolution = |[inputs, outputs, stride]: [usize; 3]| {
            let config = Conv2dConfig::new([inputs, outputs], [3, 3]).with_stride([stride; 2]).with_bias(false);
            config.with_padding(PaddingConfig2d::Explicit(1, 1, 1, 1)).init(device)
        };
        Self {
            convolutions: LAYERS.map(convolution).into(),
            norms: LAYERS.map(|[_, outputs, _]| BatchNormConfig::new(outputs).init(device)).into(),
            head: LinearConfig::new(LAYERS[LAYERS.len() - 1][1], classes).init(device),
        }
    }

    /// The cells of each convolution's output for a square image.
    pub fn cells(mut side: u32) -> [f64; LAYERS.len()] {
        LAYERS.map(|[_, outputs, stride]| {
            side = side.div_ceil(stride as u32);
            outputs as f64 * f64::from(side).powi(2)
        })
    }

    /// `[batch, 3, height, width]` to `[batch, classes]`.
    pub fn logits(&self, images: Tensor<4>) -> Tensor<2> {
        let layers = self.convolutions.iter().zip(&self.norms);
        let features = layers.fold(images, |x, (convolution, norm)| relu(norm.forward(convolution.forward(x))));
        self.head.forward(features.mean_dims(&[2, 3]).flatten(1, 3))
    }

    /// One optimiser step. Returns the loss.
    pub fn learn(
        self,
        images: Tensor<4>,
        labels: Tensor<1, Int>,
        optimizer: &mut ModuleOptimizer,
        rate: f64,
    ) -> (Self, f32) {
        let loss = CrossEntropyLossConfig::new().init(&images.device()).forward(self.logits(images), labels);
        let gradients = GradientsParams::from_grads(loss.backward(), &self);
        (optimizer.step(rate, self, gradients), loss.into_scalar())
    }
}
