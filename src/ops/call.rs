//! The fused kernels as plain values, so that one path through dispatch, autodiff and the queue serves all.

use burn::backend::{DType, Shape};
use burn_cubecl::tensor::CubeTensor;
use serde::{Deserialize, Serialize};

use crate::bridge::convolution::Convolving;
use crate::bridge::loss::{Head, Loss};
use crate::bridge::norm::Norm;
use crate::bridge::{Choice, Matmul, bias_gradient, linear, norm, packing, softmax};
use crate::kernels::activation::Activation;
use crate::kernels::convolution::{Geometry, Part};
use crate::tune::{Declined, Tuner};

/// Each variant lists its float inputs and its outputs. The losses also take labels.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Call {
    /// input → output
    Softmax { dim: usize, log: bool },
    /// output, gradient → gradient
    SoftmaxBackward { dim: usize, log: bool },
    /// input, residual?, gamma, beta? → output, statistics, sum?
    Norm { norm: Norm, residual: bool },
    /// input, gradient, statistics, gamma → gradient
    NormBackward { centred: bool },
    /// input, gradient, statistics → the gradients of gamma and beta, stacked
    NormParameters,
    /// input, weight, bias? → output, and with `keep` the value before the activation.
    /// A `packed` weight comes with its shape before padding.
    Linear { activation: Activation, keep: bool, packed: Option<[usize; 2]> },
    /// gradient, packed weight → the gradient of a layer's input, which has this many features
    PackedBackward(usize),
    /// weight → the weight in tiles of this shape
    Pack([usize; 2]),
    /// packed weight → the weight of this shape
    Unpack([usize; 2]),
    /// input, weight, and any bias or the output's gradient → that part of the convolution
    Convolve(Part, Geometry),
    /// value before the activation, gradient → the bias's gradient, gradient
    Deactivate(Activation),
    /// gradient → the gradient of a bias along dimension 1
    BiasGradient,
    /// logits → loss, statistics, share
    CrossEntropy { smoothing: f32 },
    /// logits, statistics, share, gradient → gradient
    CrossEntropyBackward { smoothing: f32 },
    /// hidden, weight, bias? → loss, statistics, share
    Head { smoothing: f32 },
    /// hidden, each shard of the weight → loss, statistics, share
    ShardedHead { smoothing: f32 },
    /// statistics, share, gradient, hidden, weight, bias? → those `wanted` of the last three's gradients.
    /// The weight has those of the `classes` from `first` on.
    HeadBackward { smoothing: f32, first: usize, classes: usize, wanted: [bool; 3] },
}

impl Call {
    pub fn outputs(self, inputs: &[(Shape, DType)]) -> Vec<(Shape, DType)> {
        let first = inputs[0].clone();
        let (shape, dtype) = (&first.0, first.1);
        let (tokens, features) = (shape[..shape.rank() - 1].iter().product(), shape[shape.rank() - 1]);
        let statistics = (Shape::new([tokens, 2]), DType::F32);
        match self {
            Self::Softmax { .. }
            | Self::SoftmaxBackward { .. }
            | Self::NormBackward { .. }
            | Self::CrossEntropyBackward { .. } => vec![first],
            Self::Norm { residual, .. } => {
                [first.clone(), statistics].into_iter().chain(residual.then_some(first)).collect()
            }
            Self::NormParameters => vec![([2, features].into(), dtype)],
            Self::Linear { keep, packed, .. } => {
                vec![([tokens, packed.map_or(inputs[1].0[1], |it| it[1])].into(), dtype); 1 + usize::from(keep)]
            }
            Self::PackedBackward(features) => vec![([tokens, features].into(), dtype)],
            Self::Pack(tile) => vec![(packing::padded(shape.dims(), tile).into(), dtype)],
            Self::Unpack(shape) => vec![(shape.into(), dtype)],
            Self::Convolve(Part::Output, geometry) => {
                vec![(geometry.output(shape, &inputs[1].0).expect("callers check the shapes").into(), dtype)]
            }
            Self::Convolve(Part::InputGradient, _) => vec![first],
            Self::Convolve(Part::WeightGradient, _) => vec![inputs[1].clone()],
            Self::Deactivate(_) => vec![([features].into(), dtype), first],
            Self::BiasGradient => vec![([shape[1]].into(), dtype)],
            Self::CrossEntropy { .. } | Self::Head { .. } | Self::ShardedHead { .. } => {
                vec![([1].into(), dtype), statistics, ([1].into(), DType::F32)]
            }
            Self::HeadBackward { wanted, .. } => {
                inputs[3..].iter().zip(wanted).filter(|(_, wanted)| *wanted).map(|(input, _)| input.clone()).collect()
            }
        }
    }

    /// The position of the input that stays in its stored tiles.
    pub fn packed_input(self) -> Option<usize> {
        match self {
            Self::Linear { packed: Some(_), .. } | Self::PackedBackward(_) => Some(1),
            Self::Unpack(_) => Some(0),
            _ => None,
        }
    }

    pub fn run(
        self,
        tuner: &Tuner,
        inputs: &[CubeTensor],
        labels: Option<&CubeTensor>,
    ) -> Result<Vec<CubeTensor>, Declined> {
        let loss = |classes, smoothing| Loss::new(tuner, labels.expect("a loss has labels"), classes, smoothing);
        let columns = |matrix: &CubeTensor| matrix.meta.shape()[1];
        let alone = |tensor| vec![tensor];
        match (self, inputs) {
            (Self::Softmax { dim, log }, [input]) => softmax::forward(tuner, input, dim, log).map(alone),
            (Self::SoftmaxBackward { dim, log }, [output, gradient]) => {
                softmax::backward(tuner, output, gradient, dim, log).map(alone)
            }
            (Self::Norm { norm, residual: false }, [input, gamma, beta @ ..]) => {
                norm::forward(tuner, norm, (input, None), (gamma, beta.first()))
            }
            (Self::Norm { norm, residual: true }, [input, residual, gamma, beta @ ..]) => {
                norm::forward(tuner, norm, (input, Some(residual)), (gamma, beta.first()))
            }
            (Self::NormBackward { centred }, [input, gradient, statistics, gamma]) => {
                norm::input_gradient(tuner, centred, [input, gradient, statistics, gamma]).map(alone)
            }
            (Self::NormParameters, [input, gradient, statistics]) => {
                norm::parameter_gradients(tuner, [input, gradient, statistics]).map(alone)
            }
            (Self::Linear { activation, keep, packed }, [input, weight, bias @ ..]) => {
                linear::forward(tuner, [input, weight], packed, bias.first(), activation, keep)
            }
            (Self::PackedBackward(features), [gradient, weight]) => {
                Matmul::packed(tuner, gradient, weight, true, features).compute(Choice::Tile).map(alone)
            }
            (Self::Pack(tile), [weight]) => Ok(vec![packing::pack(weight.clone(), tile)]),
            (Self::Unpack(shape), [packed]) => Ok(vec![packing::unpack(packed.clone(), shape)]),
            (Self::Convolve(part, geometry), [input, weight, third @ ..]) => {
                let convolving = Convolving { part, geometry, input, weight, third: third.first() };
                Ok(vec![convolving.on_tiles(tuner, false).unwrap_or_else(|_| convolving.on_burn())])
            }
            (Self::Deactivate(activation), [before, gradient]) => {
                linear::deactivate(tuner, [before, gradient], activation)
            }
            (Self::BiasGradient, [gradient]) => bias_gradient(tuner, gradient).map(alone),
            (Self::CrossEntropy { smoothing }, [logits]) => loss(columns(logits), smoothing).of_logits(logits),
            (Self::CrossEntropyBackward { smoothing }, [logits, statistics, share, gradient]) => {
                loss(columns(logits), smoothing).logit_gradient([logits, statistics, share, gradient]).map(alone)
            }
            (Self::Head { smoothing }, [hidden, weight, bias @ ..]) => {
                loss(columns(weight), smoothing).of_heads(&[Head::new(hidden, weight, bias.first(), 0)])
            }
            (Self::ShardedHead { smoothing }, [hidden, shards @ ..]) => {
                let mut classes = 0;
                let head = |shard| {
                    classes += columns(shard);
                    Head::new(hidden, shard, None, classes - columns(shard))
                };
                let heads: Vec<Head<'_>> = shards.iter().map(head).collect();
                loss(classes, smoothing).of_heads(&heads)
            }
            (
                Self::HeadBackward { smoothing, first, classes, wanted },
                [statistics, share, gradient, hidden, weight, bias @ ..],
            ) => {
                let head = Head::new(hidden, weight, bias.first(), first);
                loss(classes, smoothing).head_gradients(&head, [statistics, share, gradient], wanted)
            }
            _ => unreachable!("{self:?} was given {} inputs", inputs.len()),
        }
    }
}

#[cfg(all(test, feature = "wgpu"))]
mod tests;
