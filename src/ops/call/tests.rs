//! Every fused kernel under plans and a compiler that the suite's comparisons with Burn do not reach.

use burn::backend::DType;
use burn_cubecl::tensor::CubeTensor;
use cubecl::prelude::*;

use super::{Activation, Call, Geometry, Norm, Part};
use crate::testing::{client, device, for_each_sample, random_plan, read, upload, wgsl_client};
use crate::tile::{Element, Hardware, guards};
use crate::tune::Tuner;

const CALLS: usize = 13;

/// A call and the shapes of its inputs.
type Case = (Call, Vec<Vec<usize>>);

fn cases(tokens: usize, features: usize, classes: usize) -> [Case; CALLS] {
    let (rows, statistics, each) = (&[tokens, classes][..], &[tokens, 2][..], &[classes][..]);
    let (hidden, weight) = (&[tokens, features][..], &[features, classes][..]);
    let (image, filters) = (&[2, 4, 5, features][..], &[4, 4, 3, 3][..]);
    let (smoothing, geometry) = (0.1, Geometry::new([1, 1], [(1, 1); 2], [1, 1], 1));
    let cases: [(Call, &[&[usize]]); CALLS] = [
        (Call::Softmax { dim: 1, log: false }, &[rows]),
        (Call::SoftmaxBackward { dim: 0, log: true }, &[rows, rows]),
        (Call::Norm { norm: Norm { centred: true, epsilon: 1e-5 }, residual: true }, &[rows, rows, each, each]),
        (Call::NormBackward { centred: true }, &[rows, rows, statistics, each]),
        (Call::NormParameters, &[rows, rows, statistics]),
        (Call::Linear { activation: Activation::Gelu, keep: true, packed: None }, &[hidden, weight, each]),
        (Call::Deactivate(Activation::Gelu), &[rows, rows]),
        (Call::CrossEntropy { smoothing }, &[rows]),
        (Call::CrossEntropyBackward { smoothing }, &[rows, statistics, &[1], &[1]]),
        (Call::Head { smoothing }, &[hidden, weight, each]),
        (
            Call::HeadBackward { smoothing, first: 0, classes, wanted: [true; 3] },
            &[statistics, &[1], &[1], hidden, weight, each],
        ),
        (Call::Convolve(Part::Output, geometry), &[image, filters, &[4]]),
        (Call::Convolve(Part::WeightGradient, geometry), &[image, filters, image]),
    ];
    cases.map(|(call, shapes)| (call, shapes.iter().map(|it| it.to_vec()).collect()))
}

fn results(tuner: &Tuner, (call, shapes): &Case, labels: &[i32]) -> Vec<Vec<f32>> {
    let (client, mut random) = (&tuner.client, fastrand::Rng::with_seed(1));
    let tensor = |shape: &[usize], buffer, dtype| {
        CubeTensor::new_contiguous(client.clone(), device(), shape.to_vec().into(), buffer, dtype)
    };
    // Eighths, whose products are exact in tf32.
    let noise = |shape: &Vec<usize>| {
        let values: Vec<f32> = (0..shape.iter().product()).map(|_| f32::from(random.u8(1..12)) / 8.0).collect();
        tensor(shape, upload(client, &values, Element::F32), DType::F32)
    };
    let inputs: Vec<CubeTensor> = shapes.iter().map(noise).collect();
    let labels = tensor(&[labels.len()], guards::guarded(client, i32::as_bytes(labels)), DType::I32);
    let outputs = call.run(tuner, &inputs, Some(&labels)).unwrap();
    outputs.iter().map(|it| read(client, &it.handle)[..it.meta.num_elements()].to_vec()).collect()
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
    let [usual, wgsl] = [client(), wgsl_client()].map(|client| Tuner::new(&client, Hardware::of(client.properties())));
    for case in cases(5, 8, 36) {
        let [expected, actual] = [&usual, &wgsl].map(|tuner| results(tuner, &case, &[0, 35, 7, 7, 1]));
        assert_close(&usual, &case, &expected, &actual);
    }
    wgsl.assert_every_plan_ran();
}

/// The reference is the model's pick for the device as it is, which the suite compares with Burn.
#[test]
fn sampled_plans_agree_with_the_models_pick() {
    for_each_sample(CALLS, |client, hardware, sample, random| {
        let grain = random.choice([1, 4]).unwrap();
        let [tokens, features, classes] = [70, 20, 400].map(|most| random.usize(2..most).next_multiple_of(grain));
        let labels: Vec<i32> = (0..tokens).map(|_| random.i32(0..classes as i32)).collect();
        let case = &cases(tokens, features, classes)[sample % CALLS];
        let tuner = Tuner::new(client, Hardware { class: Hardware::of(client.properties()).class, ..hardware.clone() });
        let expected = results(&tuner, case, &labels);
        tuner.replace_plans(|bucket| random_plan(bucket, hardware, random));
        assert_close(&tuner, case, &expected, &results(&tuner, case, &labels));
    });
}
