//! Every fused op, forward and backward, under plans and a compiler that the suite's comparisons with Burn do not reach.

use std::sync::Arc;

use burn::backend::ops::FloatTensorOps;
use burn::backend::{DType, Dispatch, DispatchTensor, TensorMetadata};
use burn::tensor::{Device, Int, Tensor, TensorData};
use burn_cubecl::tensor::CubeTensor;
use cubecl::prelude::*;

use super::convolution::Convolve;
use super::dispatch::Op;
use super::linear::Linear;
use super::loss::{CrossEntropy, LinearCrossEntropy};
use super::norm::Normalise;
use super::softmax::Softmax;
use super::table::bare::forward_and_backward;
use crate::bridge::norm::Kind;
use crate::kernels::activation::Activation;
use crate::kernels::convolution::Geometry;
use crate::testing::{device, for_each_sample, guards, random_plan, read, upload, wgsl_client};
use crate::tile::{Element, Executor, Hardware};
use crate::tune::Tuner;

const OPS: usize = 7;

/// An op, the shapes of its float inputs, and how many results it has. The losses also take labels.
struct Case {
    op: Arc<dyn Op>,
    /// The same from Burn's operations.
    compose: Box<dyn Fn(Vec<DispatchTensor>) -> Vec<DispatchTensor>>,
    shapes: Vec<Vec<usize>>,
    results: usize,
    is_loss: bool,
}

fn cases(tokens: usize, features: usize, classes: usize) -> [Case; OPS] {
    fn case(op: impl Op, shapes: &[&[usize]]) -> Case {
        let (op, shapes) = (Arc::new(op), shapes.iter().map(|it| it.to_vec()).collect());
        let compose = |op: Arc<_>| {
            move |inputs: Vec<DispatchTensor>| match inputs[0].rank() {
                2 => Op::compose::<2>(&*op, inputs),
                _ => Op::compose::<4>(&*op, inputs),
            }
        };
        Case { compose: Box::new(compose(op.clone())), op, shapes, results: 1, is_loss: false }
    }
    let (rows, each, hidden, weight) = (&[tokens, classes], &[classes], &[tokens, features], &[features, classes]);
    let (loss, geometry) =
        (|| CrossEntropy { smoothing: 0.1, ignores: false }, Geometry::new([1, 1], [(1, 1); 2], [1, 1], 1));
    [
        case(Softmax { dim: 1, log: false }, &[rows]),
        case(Softmax { dim: 0, log: true }, &[rows]),
        Case {
            results: 2,
            ..case(Normalise { adds: true, ..Normalise::new(Kind::Layer, 1e-5) }, &[rows, rows, each, each])
        },
        case(Linear { activation: Activation::Gelu }, &[hidden, weight, each]),
        Case { is_loss: true, ..case(loss(), &[rows]) },
        Case { is_loss: true, ..case(LinearCrossEntropy { loss: loss(), is_sharded: false }, &[hidden, weight, each]) },
        case(Convolve { rank: 4, geometry }, &[&[2, 4, 5, features], &[4, 4, 3, 3], &[4]]),
    ]
}

/// Their products are exact in tf32.
fn eighths(shape: &[usize], random: &mut fastrand::Rng) -> Vec<f32> {
    (0..shape.iter().product()).map(|_| f32::from(random.u8(1..12)) / 8.0).collect()
}

/// What [`results`] should be, from Burn's autodiff on its CPU backend in f64.
fn expected(case: &Case, labels: &[i32]) -> Vec<Vec<f32>> {
    let (device, mut random) = (Device::flex().autodiff(), fastrand::Rng::with_seed(1));
    let mut noise = |shape: &[usize]| Tensor::<1>::from_data(&eighths(shape, &mut random)[..], (&device, DType::F64));
    let reshaped = |tensor, shape: &[usize]| Dispatch::float_reshape(tensor, shape.to_vec().into());
    let leaves: Vec<Tensor<1>> = case.shapes.iter().map(|it| noise(it).require_grad()).collect();
    let inputs = leaves.iter().zip(&case.shapes).map(|(leaf, shape)| reshaped(leaf.clone().into_dispatch(), shape));
    let labels = Tensor::<1, Int>::from_data(TensorData::from(labels), &device).into_dispatch();
    let flat = |it: DispatchTensor| Tensor::<1>::from_dispatch(reshaped(it.clone(), &[it.shape().num_elements()]));
    let results: Vec<_> =
        (case.compose)(inputs.chain(case.is_loss.then_some(labels)).collect()).into_iter().map(flat).collect();
    let gradients =
        results.iter().map(|it| (it.clone() * noise(&it.dims())).sum()).reduce(Tensor::add).unwrap().backward();
    let all = results.into_iter().chain(leaves.iter().map(|leaf| leaf.grad(&gradients).unwrap()));
    all.map(|it| it.into_data().iter().collect()).collect()
}

/// The results, and then every gradient.
fn results(tuner: &Tuner, case: &Case, labels: &[i32]) -> Vec<Vec<f32>> {
    let (client, mut random) = (&tuner.client, fastrand::Rng::with_seed(1));
    let tensor = |shape: &[usize], buffer, dtype| {
        CubeTensor::new_contiguous(client.clone(), device(), shape.to_vec().into(), buffer, dtype)
    };
    let mut noise =
        |shape: &[usize]| tensor(shape, upload(client, &eighths(shape, &mut random), Element::F32), DType::F32);
    let mut inputs: Vec<CubeTensor> = case.shapes.iter().map(|it| noise(it)).collect();
    inputs.extend(
        case.is_loss.then(|| tensor(&[labels.len()], guards::guarded(client, i32::as_bytes(labels)), DType::I32)),
    );
    let results = forward_and_backward(&*case.op, tuner, inputs, case.results, |it| noise(it.meta.shape()));
    assert_eq!(results.len(), case.results + case.shapes.len());
    let values = |it: CubeTensor| read(client, &it.handle)[..it.meta.num_elements()].to_vec();
    results.into_iter().map(crate::bridge::layout::dense).map(values).collect()
}

#[track_caller]
fn assert_close(tuner: &Tuner, case: &Case, expected: &[Vec<f32>], actual: &[Vec<f32>]) {
    let rounding = if tuner.hardware.matrix_instruction(Element::F32).is_some() { 2e-3 } else { 2e-5 };
    for (nth, (expected, actual)) in expected.iter().zip(actual).enumerate() {
        let largest = expected.iter().fold(1e-3, |most: f32, it| most.max(it.abs()));
        for (at, (expected, actual)) in expected.iter().zip(actual).enumerate() {
            let is_close = (expected - actual).abs() <= rounding * largest;
            assert!(is_close, "{:?}: cell {at} of result {nth} is {actual}, not {expected}", case.op);
        }
    }
    tuner.assert_every_plan_ran();
}

/// WGSL has no literal for infinity, and fewer bindings.
#[test]
fn wgsl_gives_what_burns_cpu_backend_does() {
    let (tuner, labels) = (Tuner::new(Executor::of(&wgsl_client())), [0, 35, 7, 7, 1]);
    for case in cases(5, 8, 36) {
        assert_close(&tuner, &case, &expected(&case, &labels), &results(&tuner, &case, &labels));
    }
}

#[test]
fn sampled_plans_agree_with_burns_cpu_backend() {
    for_each_sample(OPS, |executor, sample, random| {
        let grain = random.choice([1, 4]).unwrap();
        let [tokens, features, classes] = [70, 20, 400].map(|most| random.usize(2..most).next_multiple_of(grain));
        let labels: Vec<i32> = (0..tokens).map(|_| random.i32(0..classes as i32)).collect();
        let case = &cases(tokens, features, classes)[sample % OPS];
        let class = Hardware::of(executor.client.properties()).class;
        let tuner =
            Tuner::new(Executor { hardware: Hardware { class, ..executor.hardware.clone() }, ..executor.clone() });
        // A first run shows the tuner which buckets there are.
        results(&tuner, case, &labels);
        tuner.replace_plans(|family, bucket| random_plan(family, bucket, &executor.hardware, random));
        assert_close(&tuner, case, &expected(case, &labels), &results(&tuner, case, &labels));
    });
}
