//! Every fused op, forward and backward, under plans and a compiler that the suite's comparisons with Burn do not reach.

use burn::backend::DType;
use burn_cubecl::tensor::CubeTensor;
use cubecl::prelude::*;

use super::convolution::Convolve;
use super::dispatch::{Op, Saved, Spec};
use super::linear::Linear;
use super::loss::{CrossEntropy, LinearCrossEntropy};
use super::norm::Normalise;
use super::softmax::Softmax;
use crate::kernels::activation::Activation;
use crate::kernels::convolution::Geometry;
use crate::testing::guards;
use crate::testing::{client, device, for_each_sample, guards, random_plan, read, upload, wgsl_client};
use crate::tile::{Element, Executor, Hardware};
use crate::tune::Tuner;

const OPS: usize = 7;

/// An op, the shapes of its float inputs, and how many results it has. The losses also take labels.
#[derive(Debug)]
struct Case {
    op: Box<dyn Op>,
    shapes: Vec<Vec<usize>>,
    results: usize,
    is_loss: bool,
}

fn cases(tokens: usize, features: usize, classes: usize) -> [Case; OPS] {
    fn case(op: impl Op, shapes: &[&[usize]]) -> Case {
        Case { op: Box::new(op), shapes: shapes.iter().map(|it| it.to_vec()).collect(), results: 1, is_loss: false }
    }
    let (rows, each, hidden, weight) = (&[tokens, classes], &[classes], &[tokens, features], &[features, classes]);
    let (loss, geometry) =
        (|| CrossEntropy { smoothing: 0.1, ignores: false }, Geometry::new([1, 1], [(1, 1); 2], [1, 1], 1));
    [
        case(Softmax { dim: 1, log: false }, &[rows]),
        case(Softmax { dim: 0, log: true }, &[rows]),
        Case { results: 2, ..case(Normalise { centred: true, adds: true, epsilon: 1e-5 }, &[rows, rows, each, each]) },
        case(Linear { activation: Activation::Gelu }, &[hidden, weight, each]),
        Case { is_loss: true, ..case(loss(), &[rows]) },
        Case { is_loss: true, ..case(LinearCrossEntropy { loss: loss(), is_sharded: false }, &[hidden, weight, each]) },
        case(Convolve { rank: 4, geometry }, &[&[2, 4, 5, features], &[4, 4, 3, 3], &[4]]),
    ]
}

/// The results, and then every gradient.
fn results(tuner: &Tuner, case: &Case, labels: &[i32]) -> Vec<Vec<f32>> {
    let (client, mut random) = (&tuner.client, fastrand::Rng::with_seed(1));
    let tensor = |shape: &[usize], buffer, dtype| {
        CubeTensor::new_contiguous(client.clone(), device(), shape.to_vec().into(), buffer, dtype)
    };
    // Eighths, whose products are exact in tf32.
    let mut noise = |shape: &[usize]| {
        let values: Vec<f32> = (0..shape.iter().product()).map(|_| f32::from(random.u8(1..12)) / 8.0).collect();
        tensor(shape, upload(client, &values, Element::F32), DType::F32)
    };
    let mut inputs: Vec<CubeTensor> = case.shapes.iter().map(|it| noise(it)).collect();
    inputs.extend(
        case.is_loss.then(|| tensor(&[labels.len()], guards::guarded(client, i32::as_bytes(labels)), DType::I32)),
    );
    let mut results = case.op.forward(tuner, inputs.clone(), true).unwrap();
    let all = |tensors: &[CubeTensor]| tensors.iter().cloned().map(Some).collect();
    let saved = Saved {
        specs: inputs.iter().map(Spec::of).collect(),
        wanted: inputs.iter().map(|it| it.dtype.is_float()).collect(),
        inputs: all(&inputs),
        intermediates: all(&results.split_off(case.results)),
        results: all(&results),
        upstream: results.iter().map(|it| Some(noise(it.meta.shape()))).collect(),
    };
    results.extend(case.op.gradients(tuner, saved).unwrap().into_iter().flatten());
    assert_eq!(results.len(), case.results + case.shapes.len());
    let values = |it: CubeTensor| read(client, &it.handle)[..it.meta.num_elements()].to_vec();
    results.into_iter().map(crate::bridge::layout::dense).map(values).collect()
}

#[track_caller]
fn assert_close(tuner: &Tuner, case: &Case, expected: &[Vec<f32>], actual: &[Vec<f32>]) {
    let rounding = if tuner.hardware.fragment(Element::F32).is_some() { 2e-3 } else { 2e-5 };
    for (nth, (expected, actual)) in expected.iter().zip(actual).enumerate() {
        let largest = expected.iter().fold(1e-3, |most: f32, it| most.max(it.abs()));
        for (at, (expected, actual)) in expected.iter().zip(actual).enumerate() {
            let is_close = (expected - actual).abs() <= rounding * largest;
            assert!(is_close, "{case:?}: cell {at} of result {nth} is {actual}, not {expected}");
        }
    }
    tuner.assert_every_plan_ran();
}

/// WGSL has no literal for infinity, and fewer bindings.
#[test]
fn wgsl_gives_what_the_default_compiler_does() {
    let [usual, wgsl] = [client(), wgsl_client()].map(|client| Tuner::new(Executor::of(&client)));
    for case in cases(5, 8, 36) {
        let [expected, actual] = [&usual, &wgsl].map(|tuner| results(tuner, &case, &[0, 35, 7, 7, 1]));
        assert_close(&usual, &case, &expected, &actual);
    }
    wgsl.assert_every_plan_ran();
}

/// The reference is the model's pick for the device as it is, which the suite compares with Burn.
#[test]
fn sampled_plans_agree_with_the_models_pick() {
    for_each_sample(OPS, |executor @ Executor { client, hardware, .. }, sample, random| {
        let grain = random.choice([1, 4]).unwrap();
        let [tokens, features, classes] = [70, 20, 400].map(|most| random.usize(2..most).next_multiple_of(grain));
        let labels: Vec<i32> = (0..tokens).map(|_| random.i32(0..classes as i32)).collect();
        let case = &cases(tokens, features, classes)[sample % OPS];
        let tuner = Tuner::new(Executor {
            hardware: Hardware { class: Hardware::of(client.properties()).class, ..hardware.clone() },
            ..executor.clone()
        });
        let expected = results(&tuner, case, &labels);
        tuner.replace_plans(|family, bucket| random_plan(family, bucket, hardware, random));
        assert_close(&tuner, case, &expected, &results(&tuner, case, &labels));
    });
}
