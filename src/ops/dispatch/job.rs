use std::sync::Arc;

use burn::backend::ops::FloatTensorOps;
use burn_cubecl::CubeBackend;
use burn_cubecl::kernel::untile;
use burn_cubecl::tensor::CubeTensor;
use serde::{Deserialize, Serialize};

use super::check::{Outline, Spec};
use super::op::{Op, Saved};
use crate::Reason;
use crate::bridge::quantized::{is_quantized, readable_weight};
use crate::tune::Tuner;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Pass {
    Forward {
        training: bool,
    },
    /// Its inputs are the saved tensors, in the order that [`Saved::map`] visits them.
    Backward(Saved<Spec>),
}

/// One pass of an op whose inputs have been checked.
#[derive(Clone, Debug)]
pub struct Job {
    pub op: Arc<dyn Op>,
    pub outline: Outline,
    pub pass: Pass,
}

impl Job {
    pub fn outputs(&self) -> Vec<Spec> {
        match &self.pass {
            Pass::Forward { training } => self
                .outline
                .results
                .iter()
                .chain(self.outline.intermediates.iter().filter(|_| *training))
                .cloned()
                .collect(),
            Pass::Backward(saved) => {
                saved.specs.iter().zip(&saved.wanted).filter(|it| *it.1).map(|it| it.0.clone()).collect()
            }
        }
    }

    /// A fuser that knows an op by its name would take any job under that name for the forward pass.
    pub fn queue_name(&self) -> String {
        match self.pass {
            Pass::Forward { .. } => self.op.queue_name(),
            Pass::Backward(_) => "burn_tile::backward".into(),
        }
    }

    /// Gives at least the [outputs](Self::outputs).
    pub fn run(&self, tuner: &Tuner, tensors: Vec<CubeTensor>) -> Result<Vec<CubeTensor>, Reason> {
        if self.op.is_trivial(&self.outline) {
            let zeros = |it: Spec| CubeBackend::float_zeros(it.shape.into(), &tensors[0].device, it.dtype.into());
            return Ok(self.outputs().into_iter().map(zeros).collect());
        }
        let readable = |nth: usize, tensor| match tensor {
            _ if is_quantized(&tensor) => readable_weight(tuner, tensor, self.outline.results[0].dtype),
            _ if self.op.reads_tiles(nth) => tensor,
            _ => untile(tensor),
        };
        let mut tensors = tensors.into_iter();
        match &self.pass {
            Pass::Forward { training } => {
                self.op.forward(tuner, tensors.enumerate().map(|(nth, it)| readable(nth, it)).collect(), *training)
            }
            Pass::Backward(specs) => {
                let mut saved = specs.clone().map(|_| tensors.next().expect("each saved tensor is an input"));
                saved.inputs = saved.inputs.into_iter().enumerate().map(|(nth, it)| Some(readable(nth, it?))).collect();
                let mut gradients = self.op.gradients(tuner, saved)?.into_iter();
                let wanted = specs.wanted.iter().map(|wanted| (wanted, gradients.next().flatten())).filter(|it| *it.0);
                wanted.map(|(_, gradient)| gradient.ok_or(Reason::MissingTensor)).collect()
            }
        }
    }
}
