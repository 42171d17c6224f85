//! The same convolutions on Burn's kernels.

use std::array::from_fn;

use burn::backend::ops::{ConvOptions, ConvTransposeOptions, FloatTensorOps, ModuleOps};
use burn::backend::{DType, TensorMetadata};
use burn_cubecl::CubeBackend;
use burn_cubecl::tensor::CubeTensor;

use super::Convolving;
use crate::bridge::layout::for_burns_convolution;
use crate::kernels::convolution::{Geometry, Part, SIDES};

impl Convolving<'_> {
    /// Mixed precision runs in f32.
    pub(super) fn on_burn(&self) -> CubeTensor {
        type B = CubeBackend;
        let common = if self.tensors().all(|it| it.dtype == self.input.dtype) { self.input.dtype } else { DType::F32 };
        let prepare = |it: &CubeTensor| B::float_cast(for_burns_convolution(it.clone()), common.into());
        let (input, weight, third, it) =
            (prepare(self.input), prepare(self.weight), self.third.map(prepare), &self.geometry);
        let gradient = || third.clone().expect("a backward pass has a gradient");
        let result = match (self.part, input.rank()) {
            (Part::Output, 3) => B::conv1d(input, weight, third, options(it)),
            (Part::Output, 4) => B::conv2d(input, weight, third, options(it)),
            (Part::Output, _) => B::conv3d(input, weight, third, options(it)),
            (Part::InputGradient, 3) => B::conv1d_x_backward(input, weight, gradient(), options(it)),
            (Part::InputGradient, 4) => B::conv2d_x_backward(input, weight, gradient(), options(it)),
            (Part::InputGradient, _) => B::conv3d_x_backward(input, weight, gradient(), options(it)),
            (Part::WeightGradient, 3) => B::conv1d_weight_backward(input, weight, gradient(), options(it)),
            (Part::WeightGradient, 4) => B::conv2d_weight_backward(input, weight, gradient(), options(it)),
            (Part::WeightGradient, _) => B::conv3d_weight_backward(input, weight, gradient(), options(it)),
            (Part::Transposed(longer), 3) => B::conv_transpose1d(input, weight, third, transposed(it, longer)),
            (Part::Transposed(longer), 4) => B::conv_transpose2d(input, weight, third, transposed(it, longer)),
            (Part::Transposed(longer), _) => B::conv_transpose3d(input, weight, third, transposed(it, longer)),
        };
        B::float_cast(result, self.dtype().into())
    }
}

pub fn options<const N: usize>(geometry: &Geometry) -> ConvOptions<N> {
    let motions: [_; N] = from_fn(|dim| geometry.motions[SIDES - N + dim]);
    let (stride, padding, dilation) =
        (motions.map(|it| it.stride), motions.map(|it| it.padding), motions.map(|it| it.dilation));
    ConvOptions::new_with_padding(stride, padding, dilation, geometry.groups)
}

fn transposed<const N: usize>(geometry: &Geometry, longer: [usize; SIDES]) -> ConvTransposeOptions<N> {
    let ConvOptions { stride, padding, dilation, groups } = options(geometry);
    ConvTransposeOptions::new(stride, padding.map(|it| it.0), from_fn(|dim| longer[SIDES - N + dim]), dilation, groups)
}
