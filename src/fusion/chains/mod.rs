//! Whole operations that Burn takes apart into chains of small ones, and then gets wrong.

mod recipe;

use burn::backend::DType;
use burn::backend::ops::FloatTensorOps;
use burn_cubecl::tensor::CubeTensor;
use burn_cubecl::{CubeBackend, CubeDevice};
use burn_ir::OperationIr;

use self::recipe::From::{Operand, Step};
use self::recipe::Kind::*;
use self::recipe::{Match, Recipe};
use super::context::{peek_strided, register};
use super::replay::Replays;
use super::segment::{self, Context, Fallback};
use super::variances;
use crate::bridge::norm::{Kind, Norm, Prelude, inverse_deviation};
use crate::bridge::{element, is_same_tensor, linear};
use crate::kernels::activation::Activation;
use crate::tune::Tuner;

/// Burn's gradient of `gelu`, from the input and the upstream gradient. It is that of the tanh form, which is off by
/// up to 1e-3, and it cubes the input in its own type.
const GELU_GRADIENT: Recipe = &[
    (PowScalar, &[Operand(0)], Some(3.0)),
    (MulScalar, &[Step(0)], Some(0.035_677_4)),
    (MulScalar, &[Operand(0)], Some(0.797_885)),
    (MulScalar, &[Step(0)], Some(0.053_516_1)),
    (MulScalar, &[Operand(0)], Some(0.398_942)),
    (Add, &[Step(1), Step(2)], None),
    (Add, &[Step(3), Step(4)], None),
    (Tanh, &[Step(5)], None),
    (Mul, &[Step(7), Step(7)], None),
    (MulScalar, &[Step(8)], Some(-1.0)),
    (AddScalar, &[Step(9)], Some(1.0)),
    (MulScalar, &[Step(7)], Some(0.5)),
    (Mul, &[Step(6), Step(10)], None),
    (AddScalar, &[Step(12)], Some(0.5)),
    (Add, &[Step(11), Step(13)], None),
    (Mul, &[Step(14), Operand(1)], None),
];

/// Burn's `layer_norm`, of the input, gamma and beta. It rounds the mean, and adds epsilon in the input's type.
const LAYER_NORM: Recipe = &[
    (MeanOfLast, &[Operand(0)], None),
    (Sub, &[Operand(0), Step(0)], None),
    (Mul, &[Step(1), Step(1)], None),
    (MeanOfLast, &[Step(2)], None),
    (AddScalar, &[Step(3)], None),
    (Sqrt, &[Step(4)], None),
    (Div, &[Step(1), Step(5)], None),
    (AsRow, &[Operand(1)], None),
    (Mul, &[Step(6), Step(7)], None),
    (AsRow, &[Operand(2)], None),
    (Add, &[Step(8), Step(9)], None),
];

/// How the backward pass of Burn's batch norm begins, from the [variance](variances) that the forward pass kept.
const INVERSE_DEVIATION: Recipe =
    &[(AddScalar, &[Operand(0)], None), (Sqrt, &[Step(0)], None), (Recip, &[Step(1)], None)];

#[derive(Clone, Copy)]
pub enum Chain {
    InverseDeviation,
    GeluGradient,
    LayerNorm { has_beta: bool },
}

/// A chain that the operations end with, and the first that they end in the middle of. Each comes with its start.
pub fn at_the_end(operations: &[OperationIr]) -> (Option<(usize, Chain)>, Option<usize>) {
    let (mut whole, mut begun) = (None, None);
    for start in operations.len().saturating_sub(GELU_GRADIENT.len())..operations.len() {
        let reads_a_narrow_vector = operations[start].inputs().any(|it| it.dtype == DType::F16 && it.shape.rank() == 1);
        let chains = [Chain::GeluGradient, Chain::LayerNorm { has_beta: false }, Chain::LayerNorm { has_beta: true }];
        for chain in chains.into_iter().chain(reads_a_narrow_vector.then_some(Chain::InverseDeviation)) {
            match Match::of(chain.recipe(), &operations[start..]) {
                Some(_) if operations.len() - start == chain.len() => whole = Some((start, chain)),
                Some(_) => begun = begun.or(Some(start)),
                None => {}
            }
        }
    }
    (whole, begun)
}

impl Chain {
    fn recipe(self) -> Recipe {
        match self {
            Self::InverseDeviation => INVERSE_DEVIATION,
            Self::GeluGradient => GELU_GRADIENT,
            Self::LayerNorm { has_beta: true } => LAYER_NORM,
            Self::LayerNorm { has_beta: false } => &LAYER_NORM[..LAYER_NORM.len() - 2],
        }
    }

    pub fn len(self) -> usize {
        self.recipe().len()
    }

    /// The queue begins with this chain.
    pub fn segment(self, device: &CubeDevice, queue: &[OperationIr]) -> Segment {
        let operations = queue[..self.len()].to_vec();
        let found = Match::of(self.recipe(), &operations).expect("the chain was found");
        Segment { chain: self, found, device: device.clone(), operations, replays: Replays::default() }
    }
}

pub struct Segment {
    chain: Chain,
    found: Match,
    device: CubeDevice,
    operations: Vec<OperationIr>,
    replays: Replays,
}

impl Segment {
    /// The result, unless the scalars or the operands show that these operations are something else.
    fn compute(&self, context: &Context) -> Option<CubeTensor> {
        let mut epsilon = 0.0;
        for (scalar, constant) in &self.found.scalars {
            let value = super::context::scalar(context, *scalar)?;
            match constant {
                Some(constant) => (value == *constant).then_some(())?,
                None => epsilon = value as f32,
            }
        }
        let mut operands: Vec<CubeTensor> = Vec::new();
        for (nth, read) in &self.found.reads {
            let tensor = peek_strided(context, read)?;
            match operands.get(*nth) {
                Some(first) => is_same_tensor(first, &tensor).then_some(())?,
                None => operands.push(tensor),
            }
        }
        let (tuner, input) = (Tuner::of(&self.device.client()), &operands[0]);
        let is_served = element(input.dtype, input.dtype).is_ok();
        match (self.chain, &operands[1..]) {
            (Chain::InverseDeviation, []) => {
                inverse_deviation(&tuner, &variances::in_f32(input)?, epsilon, input.dtype).ok()
            }
            (Chain::GeluGradient, [upstream]) if upstream.meta.shape() == input.meta.shape() => {
                let on_tiles =
                    is_served.then(|| linear::activation_gradient(&tuner, [input, upstream], Activation::Gelu));
                Some(on_tiles.and_then(Result::ok).unwrap_or_else(|| gelu_gradient_on_burn(input, upstream)))
            }
            (Chain::LayerNorm { .. }, [gamma, beta @ ..]) if is_served => {
                let features = input.meta.shape().last().filter(|_| input.meta.num_elements() > 0)?;
                operands[1..].iter().all(|it| it.meta.shape()[0] == *features).then_some(())?;
                let norm = Norm::new(&tuner, Kind::Layer, input, Some(gamma));
                Some(norm.forward(Prelude::default(), beta.first(), epsilon, false).ok()?.remove(0))
            }
            _ => None,
        }
    }
}

impl segment::Segment for Segment {
    fn len(&self) -> usize {
        self.operations.len()
    }

    fn run(&mut self, context: &mut Context, fallback: Fallback<'_>) {
        if self.compute(context).and_then(|it| register(context, [(&self.found.result, it)])).is_none() {
            self.replays.run(&self.device, &self.operations, (0..self.len()).collect(), context, fallback);
        }
    }
}

/// For a type that tile kernels lack.
fn gelu_gradient_on_burn(input: &CubeTensor, upstream: &CubeTensor) -> CubeTensor {
    use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI};
    type B = CubeBackend;
    let scaled = B::float_mul_scalar(input.clone(), FRAC_1_SQRT_2.into());
    let bell = B::float_exp(B::float_neg(B::float_mul(scaled.clone(), scaled.clone())));
    let slope = B::float_mul_scalar(B::float_mul(scaled.clone(), bell), FRAC_2_SQRT_PI.into());
    let twice = B::float_add_scalar(B::float_add(B::float_erf(scaled), slope), 1.0.into());
    B::float_mul(B::float_mul_scalar(twice, 0.5.into()), upstream.clone())
}
