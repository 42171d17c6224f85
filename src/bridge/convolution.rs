//! Convolutions of Burn's tensors.

mod on_burn;

use burn::backend::{DType, TensorMetadata};
use burn_cubecl::ops::{permute_nchw_to_nhwc_shape, permute_nhwc_to_nchw};
use burn_cubecl::tensor::CubeTensor;
pub use on_burn::options;

use super::formula::RowFormula;
use super::{bias_row, checked_element, compute, dense_tensor, element, mixed_element, record_unplanned};
use crate::kernels::convolution::{Convolution, Geometry, Image, Part, SIDES};
use crate::tile::{Refusal, Rows};
use crate::tune::{self, Tuner};
use crate::{Config, Reason};

/// An input's gradient takes a launch for each remainder of the strides, and no more than this many.
const MAX_PHASES: usize = 16;

/// The tensors of one part of a convolution, whose shapes pass its [check](Self::check).
#[derive(derive_new::new)]
pub struct Convolving<'a> {
    part: Part,
    geometry: Geometry,
    input: &'a CubeTensor,
    weight: &'a CubeTensor,
    /// The bias for an output, and otherwise the output's gradient.
    third: Option<&'a CubeTensor>,
}

impl Convolving<'_> {
    /// On tile kernels, or else on Burn's.
    pub fn run(&self, tuner: &Tuner) -> CubeTensor {
        self.on_tiles(tuner, false).unwrap_or_else(|_| self.on_burn())
    }

    /// With `rivalled`, the tuner may prefer Burn's kernel.
    pub fn on_tiles(&self, tuner: &Tuner, rivalled: bool) -> Result<CubeTensor, Reason> {
        let (&Self { part, input, .. }, problem) = (self, self.reported_problem(tuner)?);
        let bias = self.third.filter(|_| matches!(part, Part::Output | Part::Transposed(_))).map(bias_row);
        let on_burn = |_: &Rows| self.as_rival();
        let inputs: Vec<_> = self.tensors().map(|it| &it.handle).collect();
        let buffer = compute(tuner, &problem, &inputs, tune::rival(&on_burn).filter(|_| rivalled), |plan, result| {
            problem.run_biased(tuner, plan, result, bias.as_ref())
        })?;
        let shape = [&problem.shape[..2], &problem.shape[4 + SIDES - input.rank()..]].concat();
        Ok(match problem.channels_last {
            true => permute_nhwc_to_nchw(dense_tensor(
                input,
                permute_nchw_to_nhwc_shape(shape.into()),
                buffer,
                self.dtype(),
            )),
            false => dense_tensor(input, shape, buffer, self.dtype()),
        })
    }

    /// The results of a formula whose total is this output without its bias. Its rows are the pixels, and its terms the
    /// channels. The tuner may prefer Burn's kernel.
    pub fn followed_by(&self, tuner: &Tuner, formula: &RowFormula) -> Result<Vec<CubeTensor>, Reason> {
        let (problem, program, on_burn) = (self.reported_problem(tuner)?, &formula.program, |_: &Rows| self.as_rival());
        let [pixels, channels] = problem.extents();
        let buffers = tuner.run(&problem, Config::active()?, tune::rival(&on_burn), |attempt| {
            attempt.reads(self.tensors().map(|it| &it.handle).chain(&program.buffers));
            let results = Vec::from_iter(program.outputs.iter().map(|it| tuner.rows(pixels, channels, it.element)));
            let buffers = Vec::from_iter(results.iter().map(|it| it.buffer.clone()));
            let sink = |most| program.sink(&buffers, [channels, most], &tuner.hardware);
            problem.run_into(tuner, attempt.plan, &results[0], sink)?;
            attempt.wrote(&buffers).map(|()| buffers)
        })?;
        Ok(formula.tensors(tuner, &self.input.device, buffers))
    }

    fn as_rival(&self) -> Result<(), Refusal> {
        self.on_burn();
        Ok(())
    }

    fn reported_problem(&self, tuner: &Tuner) -> Result<Convolution, Reason> {
        let Self { part, input, weight, .. } = *self;
        self.problem(tuner).inspect_err(|reason| {
            record_unplanned(&tuner.name, part.name(), input.dtype, &[&input.shape(), &weight.shape()], reason.clone());
        })
    }

    /// The result's.
    fn dtype(&self) -> DType {
        if self.part == Part::WeightGradient { self.weight.dtype } else { self.input.dtype }
    }

    fn tensors(&self) -> impl Iterator<Item = &CubeTensor> {
        [self.input, self.weight].into_iter().chain(self.third)
    }

    /// The shapes of the plain convolution's input and output. A transposed one goes from the second to the first.
    fn images(&self) -> Result<[Vec<usize>; 2], String> {
        let (given, weight) = (self.input.meta.shape().to_vec(), self.weight.meta.shape());
        match self.part {
            Part::Transposed(longer) => Ok([self.geometry.transposed_output(&given, weight, longer)?, given]),
            _ => Ok([given.clone(), self.geometry.output(&given, weight)?]),
        }
    }

    /// What is wrong with the shapes, if anything is.
    pub fn check(&self) -> Result<(), String> {
        self.images().map(drop)
    }

    fn problem(&self, tuner: &Tuner) -> Result<Convolution, Reason> {
        let Self { part, geometry, input, weight, third } = self;
        self.tensors().try_for_each(|it| mixed_element(input.dtype, it.dtype).map(drop))?;
        if self.tensors().any(|it| it.meta.is_tiled()) {
            return Err(Reason::StorageTiled);
        }
        let [source, target] = self.images().map_err(Reason::Invalid)?;
        let expected = match part {
            Part::Output => &target[1..2],
            Part::Transposed(_) => &source[1..2],
            Part::InputGradient | Part::WeightGradient => &target,
        };
        if third.is_some_and(|it| it.meta.shape()[..] != *expected) {
            return Err(Reason::Invalid("the bias or the gradient is not shaped like the output".into()));
        }
        Refusal::unless_within("positions in a padded row", geometry.padded_extent(&source), i32::MAX as usize)?;

        let image =
            |it: &CubeTensor| Image::new(it.handle.clone(), checked_element(it), it.meta.shape(), it.meta.strides());
        let gradient = || image(third.expect("a backward pass has a gradient"));
        let problem = match part {
            Part::Output => Convolution::output(geometry, &image(input), &image(weight), Image::lifted(&target, 1)),
            Part::InputGradient | Part::Transposed(_) => {
                let phases = geometry.motions.iter().fold(1, |all: usize, it| all.saturating_mul(it.stride));
                Refusal::unless_within("launches, one for each remainder of the strides", phases, MAX_PHASES)?;
                let spread = if *part == Part::InputGradient { gradient() } else { image(input) };
                Convolution::input_gradient(*part, geometry, &spread, &image(weight), Image::lifted(&source, 1))
            }
            Part::WeightGradient => {
                Convolution::weight_gradient(geometry, &image(input), &gradient(), image(weight).shape)
            }
        };
        let problem = problem.giving(element(self.dtype(), self.dtype())?);
        tuner.hardware.check_space(&problem.longest().space, problem.longest().result)?;
        Ok(problem)
    }
}
