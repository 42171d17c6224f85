//! Takes over Burn's convolutions and their gradients, each of which is a segment by itself.

use burn_cubecl::kernel::untile;
use burn_ir::{ModuleOperationIr, OperationIr, TensorIr};

use super::context::{Outcome, peek};
use super::segment::Context;
use crate::bridge::convolution::Convolving;
use crate::bridge::{bias_gradient, element};
use crate::kernels::convolution::{Geometry, Part, SIDES};
use crate::tune::Tuner;

/// One of Burn's operations that this fuser takes.
pub enum Convolution<'a> {
    Windowed { part: Part, geometry: Geometry, input: &'a TensorIr, weight: &'a TensorIr, third: Option<&'a TensorIr> },
    BiasGradient(&'a TensorIr),
}

impl<'a> Convolution<'a> {
    pub fn of(operation: &'a OperationIr) -> Option<Self> {
        use {ModuleOperationIr::*, Part::*};
        macro_rules! windowed {
            ($part:expr, $it:ident, $third:expr) => {{
                let (options, padding) = (&$it.options, $it.options.padding.map(Padding::both_ends));
                let geometry = Geometry::new(options.stride, padding, options.dilation, options.groups);
                Self::Windowed { part: $part, geometry, input: &$it.x, weight: &$it.weight, third: $third }
            }};
        }
        let dtype = operation.outputs().next()?.dtype;
        let (OperationIr::Module(operation), true) = (operation, operation.inputs().all(|it| it.dtype == dtype)) else {
            return None;
        };
        let sum =
            |gradient: &'a TensorIr| element(gradient.dtype, gradient.dtype).ok().map(|_| Self::BiasGradient(gradient));
        Some(match operation {
            Conv1d(it) => windowed!(Output, it, it.bias.as_ref()),
            Conv2d(it) => windowed!(Output, it, it.bias.as_ref()),
            Conv1dXBackward(it) => windowed!(InputGradient, it, Some(&it.output_grad)),
            Conv2dXBackward(it) => windowed!(InputGradient, it, Some(&it.output_grad)),
            Conv1dWeightBackward(it) => windowed!(WeightGradient, it, Some(&it.output_grad)),
            Conv2dWeightBackward(it) => windowed!(WeightGradient, it, Some(&it.output_grad)),
            Conv3d(it) => windowed!(Output, it, it.bias.as_ref()),
            Conv3dXBackward(it) => windowed!(InputGradient, it, Some(&it.output_grad)),
            Conv3dWeightBackward(it) => windowed!(WeightGradient, it, Some(&it.output_grad)),
            ConvTranspose1d(it) => windowed!(transposed(&it.options.padding_out), it, it.bias.as_ref()),
            ConvTranspose2d(it) => windowed!(transposed(&it.options.padding_out), it, it.bias.as_ref()),
            ConvTranspose3d(it) => windowed!(transposed(&it.options.padding_out), it, it.bias.as_ref()),
            Conv3dBiasBackward(it) => sum(&it.output_grad)?,
            Conv1dBiasBackward(it) => sum(&it.output_grad)?,
            Conv2dBiasBackward(it) => sum(&it.output_grad)?,
            _ => return None,
        })
    }

    /// `None` leaves it to Burn. An error is one that Burn would meet with an empty or an enormous result.
    fn run(&self, tuner: &Tuner, context: &Context) -> Option<Outcome> {
        let result = match *self {
            Self::BiasGradient(gradient) => bias_gradient(tuner, &untile(peek(context, gradient)?), 1, gradient.dtype),
            Self::Windowed { part, geometry, input, weight, third } => {
                let (input, weight) = (&peek(context, input)?, &peek(context, weight)?);
                let third = match third {
                    Some(third) => Some(peek(context, third)?),
                    None => None,
                };
                let convolving = Convolving::new(part, geometry, input, weight, third.as_ref());
                if let Err(cause) = convolving.check() {
                    return Some(Err(format!("{}: {cause}", part.name())));
                }
                convolving.on_tiles(tuner, true)
            }
        };
        result.ok().map(|it| Ok(vec![it]))
    }
}

/// Burn has two numbers for each side of a 1-D or 2-D convolution, and one for any other.
trait Padding {
    fn both_ends(self) -> (usize, usize);
}

impl Padding for usize {
    fn both_ends(self) -> (usize, usize) {
        (self, self)
    }
}

impl Padding for (usize, usize) {
    fn both_ends(self) -> Self {
        self
    }
}

fn transposed(padding_out: &[usize]) -> Part {
    let mut longer = [0; SIDES];
    longer[SIDES - padding_out.len()..].copy_from_slice(padding_out);
    Part::Transposed(longer)
}

pub fn compute(tuner: &Tuner, operation: &OperationIr, context: &Context) -> Option<Outcome> {
    Convolution::of(operation)?.run(tuner, context)
}
