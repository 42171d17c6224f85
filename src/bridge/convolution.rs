//! Convolutions of Burn's tensors.

use burn::backend::TensorMetadata;
use burn::backend::ops::{ConvOptions, ModuleOps};
use burn_cubecl::CubeBackend;
use burn_cubecl::ops::{permute_nchw_to_nhwc_shape, permute_nhwc_to_nchw};
use burn_cubecl::tensor::CubeTensor;

use super::layout::{dense, for_burns_convolution};
use super::{compute, dense_tensor, element, record_unplanned};
use crate::Reason;
use crate::kernels::convolution::{Convolution, Geometry, Image, Part};
use crate::tile::{Element, Refusal, Rows};
use crate::tune::Tuner;

/// An input's gradient takes a launch for each remainder of the strides, and no more than this many.
const MAX_PHASES: usize = 16;

/// The tensors of one part of a convolution, whose shapes [`Geometry::output`] accepts.
#[derive(derive_new::new)]
pub struct Convolving<'a> {
    part: Part,
    geometry: Geometry,
    input: &'a CubeTensor,
    weight: &'a CubeTensor,
    /// The bias for the output, and otherwise the output's gradient.
    third: Option<&'a CubeTensor>,
}

impl Convolving<'_> {
    /// On tile kernels, or else on Burn's.
    pub fn run(&self, tuner: &Tuner) -> CubeTensor {
        self.on_tiles(tuner, false).unwrap_or_else(|_| self.on_burn())
    }

    /// With `rivalled`, the tuner may prefer Burn's kernel.
    pub fn on_tiles(&self, tuner: &Tuner, rivalled: bool) -> Result<CubeTensor, Reason> {
        let Self { part, input, weight, .. } = *self;
        let (problem, element) = self.problem(tuner).inspect_err(|reason| {
            record_unplanned(&tuner.name, part.name(), input.dtype, &[&input.shape(), &weight.shape()], reason.clone());
        })?;
        let bias = self.third.filter(|_| part == Part::Output).map(|bias| {
            let columns = bias.meta.num_elements();
            Rows { buffer: dense(bias.clone()).handle, element, columns, pitch: columns }
        });
        let on_burn = |_: &Rows| {
            self.on_burn();
            Ok(())
        };
        let buffer = compute(tuner, &problem, &self.tensors(), rivalled.then_some(&on_burn), |plan, result| {
            problem.run_biased(tuner, plan, result, bias.as_ref())
        })?;
        let shape: Vec<usize> =
            (0..4).filter(|dim| *dim != 2 || input.rank() == 4).map(|dim| problem.shape[dim]).collect();
        Ok(match problem.channels_last {
            true => {
                permute_nhwc_to_nchw(dense_tensor(input, permute_nchw_to_nhwc_shape(shape.into()), buffer, input.dtype))
            }
            false => dense_tensor(input, shape, buffer, input.dtype),
        })
    }

    fn on_burn(&self) -> CubeTensor {
        type B = CubeBackend;
        let [input, weight] = [self.input, self.weight].map(|it| for_burns_convolution(it.clone()));
        let third = self.third.cloned().map(for_burns_convolution);
        let gradient = || third.clone().expect("a backward pass has a gradient");
        match (self.part, input.rank()) {
            (Part::Output, 3) => B::conv1d(input, weight, third, options(&self.geometry)),
            (Part::Output, _) => B::conv2d(input, weight, third, options(&self.geometry)),
            (Part::InputGradient, 3) => B::conv1d_x_backward(input, weight, gradient(), options(&self.geometry)),
            (Part::InputGradient, _) => B::conv2d_x_backward(input, weight, gradient(), options(&self.geometry)),
            (Part::WeightGradient, 3) => B::conv1d_weight_backward(input, weight, gradient(), options(&self.geometry)),
            (Part::WeightGradient, _) => B::conv2d_weight_backward(input, weight, gradient(), options(&self.geometry)),
        }
    }

    fn tensors(&self) -> Vec<&CubeTensor> {
        [self.input, self.weight].into_iter().chain(self.third).collect()
    }

    fn problem(&self, tuner: &Tuner) -> Result<(Convolution, Element), Reason> {
        let Self { part, geometry, input, weight, third } = self;
        let element = element(input.dtype, weight.dtype)?;
        third.map_or(Ok(element), |third| super::element(input.dtype, third.dtype))?;
        if self.tensors().iter().any(|it| it.meta.is_tiled()) {
            return Err(Reason::StorageTiled);
        }
        let output = geometry.output(input.meta.shape(), weight.meta.shape()).map_err(Reason::Invalid)?;
        let expected = if *part == Part::Output { &output[1..2] } else { &output[..] };
        if third.is_some_and(|it| it.meta.shape()[..] != *expected) {
            return Err(Reason::Invalid("the bias or the gradient is not shaped like the output".into()));
        }
        let positions = geometry.padded_extent(input.meta.shape());
        Refusal::unless_within("positions in a padded row", positions, i32::MAX as usize)?;

        let image = |it: &CubeTensor| Image::new(it.handle.clone(), element, it.meta.shape(), it.meta.strides());
        let gradient = || image(third.expect("a backward pass has a gradient"));
        let problem = match part {
            Part::Output => Convolution::output(geometry, &image(input), &image(weight), Image::lifted(&output, 1)),
            Part::InputGradient => {
                let phases = geometry.motions[0].stride * geometry.motions[1].stride;
                Refusal::unless_within("launches, one for each remainder of the strides", phases, MAX_PHASES)?;
                Convolution::input_gradient(geometry, &gradient(), &image(weight), image(input).shape)
            }
            Part::WeightGradient => {
                Convolution::weight_gradient(geometry, &image(input), &gradient(), image(weight).shape)
            }
        };
        tuner.hardware.check_space(&problem.longest().space, element)?;
        Ok((problem, element))
    }
}

pub fn options<const N: usize>(geometry: &Geometry) -> ConvOptions<N> {
    let motions: [_; N] = std::array::from_fn(|dim| geometry.motions[2 - N + dim]);
    let (stride, padding, dilation) =
        (motions.map(|it| it.stride), motions.map(|it| it.padding), motions.map(|it| it.dilation));
    ConvOptions::new_with_padding(stride, padding, dilation, geometry.groups)
}
