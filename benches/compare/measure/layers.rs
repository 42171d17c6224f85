//! Single layers of a training step: embeddings, channel norms, and transposed and 3-D convolutions.

use std::fmt;

use burn::backend::Dispatch;
use burn::backend::ops::ModuleOps;
use burn::nn::{BatchNormConfig, GroupNormConfig};
use burn::prelude::*;
use burn::tensor::ops::{ConvOptions, ConvTransposeOptions};
use burn_tile::nn;
use serde::{Deserialize, Serialize};

use super::call::{Call, Held, noise};
use super::convolution::Pass;

/// The gradient of a table, from tokens that follow Zipf's law.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct EmbeddingGradient {
    pub tokens: usize,
    pub rows: usize,
    pub width: usize,
}

impl EmbeddingGradient {
    pub fn prepare(self, device: &Device) -> Call {
        let (Self { tokens, rows, width }, mut random) = (self, fastrand::Rng::with_seed(0));
        let drawn = (0..tokens).map(|_| (rows as f64).powf(random.f64()) as i32 - 1).collect();
        let indices = Tensor::<2, Int>::from_data(TensorData::new(drawn, [1, tokens]), device);
        let (table, upstream) = (Tensor::<2>::empty([rows, width], device), noise([1, tokens, width], 1, device));
        Box::new(move || {
            let (table, upstream) = (table.clone().into_dispatch(), upstream.clone().into_dispatch());
            vec![
                Tensor::<2>::from_dispatch(Dispatch::embedding_backward(
                    table,
                    upstream,
                    indices.clone().into_dispatch(),
                ))
                .into(),
            ]
        })
    }
}

/// A batch norm or a group norm of square images, forward and backward.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct ChannelNorm {
    groups: Option<usize>,
    /// The batch, the channels and the side.
    shape: [usize; 3],
    channels_last: bool,
}

impl ChannelNorm {
    pub fn all(scale: usize) -> Vec<Self> {
        let images = [
            ([8 * scale, 64, 56], false),
            ([8 * scale, 64, 56], true),
            ([16 * scale, 256, 14], false),
            ([16 * scale, 256, 14], true),
        ];
        [None, Some(32)]
            .into_iter()
            .flat_map(|groups| images.map(|(shape, channels_last)| Self { groups, shape, channels_last }))
            .collect()
    }

    pub fn prepare(self, fused: bool, device: &Device) -> Call {
        let [batch, channels, side] = self.shape;
        let image = |seed| match self.channels_last {
            true => noise([batch, side, side, channels], seed, device).permute([0, 3, 1, 2]),
            false => noise([batch, channels, side, side], seed, device),
        };
        let (x, upstream) = (image(1).detach().require_grad(), image(2));
        let (batch_norm, group_norm) = (
            BatchNormConfig::new(channels).init(device),
            GroupNormConfig::new(self.groups.unwrap_or(1), channels).init(device),
        );
        let ours = (nn::BatchNorm::from(batch_norm.clone()), nn::GroupNorm::from(group_norm.clone()));
        Box::new(move || {
            let y = match (self.groups, fused) {
                (None, false) => batch_norm.forward(x.clone()),
                (None, true) => ours.0.forward(x.clone()),
                (Some(_), false) => group_norm.forward(x.clone()),
                (Some(_), true) => ours.1.forward(x.clone()),
            };
            let gradients = (y.clone() * upstream.clone()).backward();
            vec![y.into(), x.grad(&gradients).unwrap().into(), Held::keeping(gradients)]
        })
    }
}

impl fmt::Display for ChannelNorm {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let ([batch, channels, side], order) = (self.shape, if self.channels_last { "NHWC" } else { "NCHW" });
        write!(
            f,
            "{} {batch}x{channels}x{side}x{side} {order}",
            if self.groups.is_some() { "GroupNorm" } else { "BatchNorm" }
        )
    }
}

/// A convolution with equal sides and channels first. Its padding keeps the size, apart from the stride.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct OtherConvolution {
    sides: usize,
    is_transposed: bool,
    batch: usize,
    channels: [usize; 2],
    side: usize,
    kernel: usize,
    stride: usize,
}

impl OtherConvolution {
    /// The upsampling of a vocoder, of an image generator and of a 3-D U-Net, and two plain layers of that U-Net.
    pub fn all(scale: usize) -> [Self; 5] {
        let new = |sides, is_transposed, channels, side, kernel, stride| Self {
            sides,
            is_transposed,
            batch: 2 * scale,
            channels,
            side,
            kernel,
            stride,
        };
        [
            new(1, true, [128, 64], 256, 16, 8),
            new(2, true, [128, 64], 16, 4, 2),
            new(3, true, [64, 32], 12, 2, 2),
            new(3, false, [32, 32], 16, 3, 1),
            new(3, false, [32, 64], 16, 3, 2),
        ]
    }

    pub fn prepare(self, pass: Pass, device: &Device) -> Call {
        match self.sides {
            1 => self.of_rank::<3>(pass, device),
            2 => self.of_rank::<4>(pass, device),
            _ => self.of_rank::<5>(pass, device),
        }
    }

    fn of_rank<const D: usize>(self, pass: Pass, device: &Device) -> Call {
        let Self { is_transposed, batch, channels: [inputs, outputs], side, kernel, stride, .. } = self;
        let tensor = |lead: [usize; 2], side, seed| {
            noise::<D>(std::array::from_fn(|dim| if dim < 2 { lead[dim] } else { side }), seed, device)
        };
        let (lead, result, padding) = match is_transposed {
            true => ([inputs, outputs], side * stride, (kernel - stride) / 2),
            false => ([outputs, inputs], side / stride, kernel / 2),
        };
        let operands = [tensor([batch, inputs], side, 1), tensor(lead, kernel, 2), tensor([batch, outputs], result, 3)];
        Box::new(move || {
            let [x, weight, upstream] = operands.clone().map(Tensor::into_dispatch);
            macro_rules! transposed {
                ($forward:ident, $for_input:ident, $for_weight:ident) => {{
                    let options = ConvTransposeOptions::new([stride; _], [padding; _], [0; _], [1; _], 1);
                    match pass {
                        Pass::Forward => Dispatch::$forward(x, weight, None, options),
                        Pass::InputGradient => Dispatch::$for_input(weight, upstream, options),
                        Pass::WeightGradient => Dispatch::$for_weight(x, weight, upstream, options),
                    }
                }};
            }
            let options = ConvOptions::new([stride; 3], [padding; 3], [1; 3], 1);
            let result = match (is_transposed, self.sides, pass) {
                (true, 1, _) => {
                    transposed!(conv_transpose1d, conv_transpose1d_x_backward, conv_transpose1d_weight_backward)
                }
                (true, 2, _) => {
                    transposed!(conv_transpose2d, conv_transpose2d_x_backward, conv_transpose2d_weight_backward)
                }
                (true, ..) => {
                    transposed!(conv_transpose3d, conv_transpose3d_x_backward, conv_transpose3d_weight_backward)
                }
                (false, _, Pass::Forward) => Dispatch::conv3d(x, weight, None, options),
                (false, _, Pass::InputGradient) => Dispatch::conv3d_x_backward(x, weight, upstream, options),
                (false, _, Pass::WeightGradient) => Dispatch::conv3d_weight_backward(x, weight, upstream, options),
            };
            vec![Tensor::<D>::from_dispatch(result).into()]
        })
    }
}

impl fmt::Display for OtherConvolution {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { sides, is_transposed, batch, channels: [inputs, outputs], side, kernel, stride } = self;
        write!(
            f,
            "{sides}-D{} {kernel}/{stride} {inputs}>{outputs} {batch}x{side}",
            if *is_transposed { " transposed" } else { "" }
        )
    }
}
