//! Programs whose result the plugin lays out otherwise than stock Burn does.

use burn::prelude::*;
use burn::tensor::ops::{ConvOptions, MaxPoolOptions};
use burn::tensor::{DType, Slice, module};

use crate::reference::Host;

/// The first extent suits a cross product, and the channels and the rows suit vectors.
pub const SHAPE: [usize; 4] = [3, 4, 5, 8];

pub struct Producer<T> {
    pub name: &'static str,
    /// What the result must have for the test to mean anything.
    pub strides: [usize; 4],
    pub make: fn(&Device) -> T,
}

const CHANNELS_LAST: [usize; 4] = [160, 1, 32, 4];
const PADDED_WINDOWS: [usize; 4] = [80, 20, 2, 1];

pub const FLOATS: &[Producer<Tensor<4>>] = &[
    Producer { name: "a cache grown along 0", strides: [160, 40, 8, 1], make: |it| grown(0, it) },
    Producer { name: "a cache grown along 1", strides: [40, 120, 8, 1], make: |it| grown(1, it) },
    Producer { name: "a cache grown along 2", strides: [32, 8, 96, 1], make: |it| grown(2, it) },
    Producer {
        name: "a cache's filled part",
        strides: [224, 56, 8, 1],
        make: |it| values([3, 4, 7, 8], it).narrow(2, 0, 5),
    },
    Producer {
        name: "a permutation that lost a dimension of 1",
        strides: [8, 120, 24, 1],
        make: |it| values([4, 5, 1, 3, 8], it).permute([3, 0, 2, 1, 4]).squeeze_dim(2),
    },
    Producer {
        name: "a sum of single values",
        strides: [1, 3, 12, 60],
        make: |it| values([1, 8, 5, 4, 3], it).permute([4, 3, 0, 2, 1]).sum_dim(2).squeeze_dim(2),
    },
    Producer { name: "a convolution", strides: CHANNELS_LAST, make: channels_last },
    Producer { name: "a max pooling", strides: CHANNELS_LAST, make: |it| pooled(it).0 },
    Producer {
        name: "the second of two layers on one input",
        strides: [160, 40, 8, 1],
        make: |it| {
            let x = values([3, 8], it);
            let weights =
                [0.0, 0.125].map(|it| Host::from_fn([8, 160], |at| f64::from(at / 160 == at % 7) * (0.75 + it)));
            let [first, second] = weights.map(|weight| weight.upload_as(DType::F32, it));
            let [first, second] = [first, second].map(|weight| x.clone().matmul(weight));
            drop(first.into_data());
            second.reshape(SHAPE)
        },
    },
    Producer { name: "windows", strides: PADDED_WINDOWS, make: |it| values([3, 4, 17], it).unfold(2, 8, 2) },
];

pub const INTEGERS: &[Producer<Tensor<4, Int>>] = &[
    Producer { name: "a max pooling's indices", strides: CHANNELS_LAST, make: |it| pooled(it).1 },
    Producer {
        name: "windows",
        strides: PADDED_WINDOWS,
        make: |it| (values([3, 4, 17], it) * 40).int().unfold(2, 8, 2),
    },
];

pub const FLAGS: &[Producer<Tensor<4, Bool>>] = &[Producer {
    name: "windows",
    strides: PADDED_WINDOWS,
    make: |it| values([3, 4, 17], it).greater_scalar(0.5).unfold(2, 8, 2),
}];

/// All differ, and lie between 0 and 1, where every function is defined.
pub fn values<const D: usize>(shape: [usize; D], device: &Device) -> Tensor<D> {
    Host::from_fn(shape, |at| (128 + at * 389 % 769) as f64 / 1024.0).upload_as(DType::F32, device)
}

/// The last position goes into spare room, unless the cache starts with only one.
fn grown(dim: usize, device: &Device) -> Tensor<4> {
    let part = |range: std::ops::Range<usize>| {
        Host::read(values(SHAPE, &Device::flex()).slice_dim(dim, Slice::from(range))).upload_as(DType::F32, device)
    };
    (2..SHAPE[dim]).fold(part(0..2), |cache, nth| Tensor::cat(vec![cache, part(nth..nth + 1)], dim))
}

fn channels_last(device: &Device) -> Tensor<4> {
    let identity = Host::from_fn([4, 4, 1, 1], |at| f64::from(at % 5 == 0)).upload_as(DType::F32, device);
    module::conv2d(values(SHAPE, device), identity, None, ConvOptions::new([1; 2], [0; 2], [1; 2], 1))
}

fn pooled(device: &Device) -> (Tensor<4>, Tensor<4, Int>) {
    let image = values([3, 10, 8, 4], device).permute([0, 3, 1, 2]);
    module::max_pool2d_with_indices(image, MaxPoolOptions::new([2, 1]).with_stride([2, 1]))
}
