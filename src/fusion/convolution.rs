//! Takes over Burn's convolutions and their gradients, each of which is a segment by itself.

use std::sync::Arc;

use burn::backend::ExecutionError;
use burn_cubecl::CubeDevice;
use burn_cubecl::fusion::{CubeFuser, CubeFusionHandle, CubeOptimization, FusedOperation, OptimizationProvider};
use burn_cubecl::kernel::untile;
use burn_cubecl::tensor::CubeTensor;
use burn_fusion::stream::Context;
use burn_fusion::{FuserProperties, FuserStatus, OperationFuser};
use burn_ir::{ModuleOperationIr, OperationIr, TensorError, TensorIr};

use super::context::peek;
use super::replay::Fallback;
use super::{WINNING_SCORE, watch};
use crate::bridge::convolution::Convolving;
use crate::bridge::{bias_gradient, element};
use crate::kernels::convolution::{Geometry, Part};
use crate::tune::Tuner;

/// One of Burn's operations that this fuser takes.
pub enum Convolution<'a> {
    Windowed { part: Part, geometry: Geometry, input: &'a TensorIr, weight: &'a TensorIr, third: Option<&'a TensorIr> },
    BiasGradient(&'a TensorIr),
}

impl<'a> Convolution<'a> {
    pub fn of(operation: &'a OperationIr) -> Option<Self> {
        use ModuleOperationIr::*;
        macro_rules! windowed {
            ($part:ident, $it:ident, $third:expr) => {{
                let options = &$it.options;
                let geometry = Geometry::new(options.stride, options.padding, options.dilation, options.groups);
                Self::Windowed { part: Part::$part, geometry, input: &$it.x, weight: &$it.weight, third: $third }
            }};
        }
        let OperationIr::Module(operation) = operation else { return None };
        let sum =
            |gradient: &'a TensorIr| element(gradient.dtype, gradient.dtype).ok().map(|_| Self::BiasGradient(gradient));
        Some(match operation {
            Conv1d(it) => windowed!(Output, it, it.bias.as_ref()),
            Conv2d(it) => windowed!(Output, it, it.bias.as_ref()),
            Conv1dXBackward(it) => windowed!(InputGradient, it, Some(&it.output_grad)),
            Conv2dXBackward(it) => windowed!(InputGradient, it, Some(&it.output_grad)),
            Conv1dWeightBackward(it) => windowed!(WeightGradient, it, Some(&it.output_grad)),
            Conv2dWeightBackward(it) => windowed!(WeightGradient, it, Some(&it.output_grad)),
            Conv1dBiasBackward(it) => sum(&it.output_grad)?,
            Conv2dBiasBackward(it) => sum(&it.output_grad)?,
            _ => return None,
        })
    }

    /// `None` leaves it to Burn. An error is one that Burn would meet with an empty or an enormous result.
    fn run(&self, tuner: &Tuner, context: &Context<CubeFusionHandle>) -> Option<Result<CubeTensor, String>> {
        let result = match *self {
            Self::BiasGradient(gradient) => bias_gradient(tuner, &untile(peek(context, gradient)?)),
            Self::Windowed { part, geometry, input, weight, third } => {
                let (input, weight) = (&peek(context, input)?, &peek(context, weight)?);
                let third = match third {
                    Some(third) => Some(peek(context, third)?),
                    None => None,
                };
                if let Err(cause) = geometry.output(input.meta.shape(), weight.meta.shape()) {
                    return Some(Err(format!("{}: {cause}", part.name())));
                }
                Convolving { part, geometry, input, weight, third: third.as_ref() }.on_tiles(tuner, true)
            }
        };
        result.ok().map(Ok)
    }
}

pub struct Provider;

impl OptimizationProvider for Provider {
    type Operation = Segment;

    fn fuser(&self, device: &CubeDevice) -> CubeFuser {
        CubeFuser::new(ConvolutionFuser { device: device.clone(), open: true, head: None })
    }
}

#[derive(Clone)]
struct ConvolutionFuser {
    device: CubeDevice,
    open: bool,
    head: Option<OperationIr>,
}

impl OperationFuser<CubeOptimization> for ConvolutionFuser {
    fn fuse(&mut self, operation: &OperationIr) {
        if std::mem::take(&mut self.open) {
            self.head = Convolution::of(operation).map(|_| operation.clone());
        }
    }

    fn finish(&mut self) -> CubeOptimization {
        CubeOptimization::new(Segment::from_state(
            &self.device,
            self.head.clone().expect("only a ready fuser is finished"),
        ))
    }

    fn reset(&mut self) {
        (self.open, self.head) = (true, None);
    }

    fn status(&self) -> FuserStatus {
        if self.open { FuserStatus::Open } else { FuserStatus::Closed }
    }

    fn properties(&self) -> FuserProperties {
        FuserProperties { score: if self.head.is_some() { WINNING_SCORE } else { 0 }, ready: self.head.is_some() }
    }

    fn len(&self) -> usize {
        usize::from(self.head.is_some())
    }

    fn clone_dyn(&self) -> Box<dyn OperationFuser<CubeOptimization>> {
        Box::new(self.clone())
    }
}

pub struct Segment {
    tuner: Arc<Tuner>,
    operation: OperationIr,
}

impl FusedOperation for Segment {
    const NAME: &'static str = "BurnTileConvolution";

    type State = OperationIr;

    fn num_ops_fused(&self) -> usize {
        1
    }

    fn run(&mut self, context: &mut Context<CubeFusionHandle>, fallback: Fallback<'_>) {
        watch::claim();
        let out = context.tensors[&self.operation.outputs().next().expect("a convolution has a result").id].id;
        match Convolution::of(&self.operation).and_then(|it| it.run(&self.tuner, context)) {
            Some(Ok(result)) => context.handles.register_handle(out, result.into()),
            Some(Err(cause)) => context.handles.set_error(out, TensorError::new(ExecutionError::with_context(cause))),
            None => fallback(0).run(context),
        }
    }

    fn to_state(&self) -> OperationIr {
        self.operation.clone()
    }

    fn from_state(device: &CubeDevice, operation: OperationIr) -> Self {
        Self { tuner: Tuner::of(&device.client()), operation }
    }
}
