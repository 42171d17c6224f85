//! Ops on a bare tuner, with no queue and no autodiff around them.

use burn::backend::DType;
use burn::backend::ops::AttentionModuleOptions;
use burn_cubecl::tensor::CubeTensor;

use super::attention::Attend;
use super::convolution::Convolve;
use super::dispatch::{Op, Saved, Spec};
use super::experts::GatedExperts;
use super::gated::Gated;
use super::linear::Linear;
use super::loss::CrossEntropy;
use super::norm::Normalise;
use super::rotary::{Pairing, Rotary};
use super::softmax::Softmax;
use crate::bridge::norm::Kind;
use crate::bridge::scatter::scatter_add;
use crate::kernels::activation::Activation;
use crate::kernels::convolution::Geometry;
use crate::tune::Tuner;

/// The op's first `count` results, and then every gradient. `upstream` gives each result's own.
pub(super) fn forward_and_backward(
    op: &dyn Op,
    tuner: &Tuner,
    inputs: Vec<CubeTensor>,
    count: usize,
    upstream: impl FnMut(&CubeTensor) -> CubeTensor,
) -> Vec<CubeTensor> {
    let mut results = op.forward(tuner, inputs.clone(), true).unwrap();
    let all = |tensors: &[CubeTensor]| tensors.iter().cloned().map(Some).collect();
    let saved = Saved {
        specs: inputs.iter().map(Spec::of).collect(),
        wanted: inputs.iter().map(|it| it.dtype.is_float()).collect(),
        inputs: all(&inputs),
        intermediates: all(&results.split_off(count)),
        results: all(&results),
        upstream: results.iter().map(upstream).map(Some).collect(),
    };
    results.extend(op.gradients(tuner, saved).unwrap().into_iter().flatten());
    results
}

/// Runs the op of this name, forward and backward, on tensors that `empty` makes.
pub fn run_named(
    name: &str,
    [m, n, k]: [usize; 3],
    dtype: DType,
    tuner: &Tuner,
    empty: impl Fn(&[usize], DType) -> CubeTensor,
) {
    let floats = |shapes: &[&[usize]]| shapes.iter().map(|shape| empty(shape, dtype)).collect::<Vec<_>>();
    let channels_last = |[outer, channels, side]: [usize; 3]| {
        burn_cubecl::ops::permute_nhwc_to_nchw(empty(&[outer, side, side, channels], dtype))
    };
    let (op, inputs): (Box<dyn Op>, _) = match name {
        "linear" => (Box::new(Linear { activation: Activation::Gelu }), floats(&[&[m, k], &[k, n], &[n]])),
        "mixed-linear" => {
            let inputs = vec![empty(&[m, k], dtype), empty(&[k, n], DType::F32), empty(&[n], DType::F32)];
            (Box::new(Linear { activation: Activation::Gelu }), inputs)
        }
        "experts" => {
            let mut inputs = floats(&[&[m, k], &[8, k, n], &[8, k, n], &[8, n, k]]);
            inputs.insert(1, empty(&[m, 2], DType::F32));
            inputs.push(empty(&[m, 2], DType::I32));
            (Box::new(GatedExperts { activation: Activation::Silu }), inputs)
        }
        "scatter-add" => {
            let (indices, values) = (empty(&[m], DType::I32), empty(&[m, k], dtype));
            return drop(scatter_add(tuner, (empty(&[n, k], dtype), true), 0, [&indices, &values]).unwrap());
        }
        "group-norm" => {
            let mut inputs = floats(&[&[k], &[k]]);
            inputs.insert(0, channels_last([m.div_ceil(32 * 32), k, 32]));
            (Box::new(Normalise::new(Kind::Groups(n), 1e-5)), inputs)
        }
        "softmax" => (Box::new(Softmax { dim: 1, log: false }), floats(&[&[m, k]])),
        "layer-norm" => (Box::new(Normalise::new(Kind::Layer, 1e-5)), floats(&[&[m, k], &[k], &[k]])),
        "rotary" => (Box::new(Rotary { pairing: Pairing::Halves }), floats(&[&[m, k], &[m, k / 2], &[m, k / 2]])),
        "gated-linear" => {
            let op = Gated { activation: Activation::Silu, has_biases: false };
            return drop(op.forward(tuner, floats(&[&[m, k], &[k, n], &[k, n]]), false).unwrap());
        }
        "cross-entropy" => {
            let op = CrossEntropy { smoothing: 0.0, ignores: false };
            (Box::new(op), vec![empty(&[m, k], dtype), empty(&[m], DType::I32)])
        }
        "attention" | "attention-causal" | "attention-decoding" => {
            let options = AttentionModuleOptions { is_causal: name == "attention-causal", ..Default::default() };
            let (batch, group) = if name == "attention-decoding" { (1, 4) } else { (4, 1) };
            let op = Attend { options, ..Attend::default() };
            let inputs = floats(&[&[batch, 8 * group, m, n], &[batch, 8, k, n], &[batch, 8, k, n]]);
            if name == "attention-decoding" {
                return drop(op.forward(tuner, inputs, false).unwrap());
            }
            (Box::new(op), inputs)
        }
        "conv" => {
            let op = Convolve { rank: 4, geometry: Geometry::new([1, 1], [(1, 1); 2], [1, 1], 1) };
            (
                Box::new(op),
                vec![channels_last([m.div_ceil(32 * 32), k, 32]), channels_last([n, k, 3]), empty(&[n], dtype)],
            )
        }
        other => panic!("no op is named {other}"),
    };
    forward_and_backward(&*op, tuner, inputs, 1, CubeTensor::clone);
}
