//! Every fused kernel as WGSL, which has no literal for infinity and fewer bindings.

use burn::backend::DType;
use burn_cubecl::CubeDevice;
use burn_cubecl::tensor::CubeTensor;
use cubecl::prelude::*;

use super::{Activation, Call, Geometry, Norm, Part};
use crate::testing::{client, read, wgsl_client};

fn results(client: &Client, call: Call, shapes: &[&[usize]]) -> Vec<f32> {
    let mut random = fastrand::Rng::with_seed(1);
    let tensor = |shape: &[usize], bytes: &[u8], dtype| {
        let device = CubeDevice::Wgpu(Default::default());
        CubeTensor::new_contiguous(
            client.clone(),
            device,
            shape.to_vec().into(),
            client.create_from_slice(bytes),
            dtype,
        )
    };
    let noise = |shape: &&[usize]| {
        let values: Vec<f32> = (0..shape.iter().product()).map(|_| 0.5 + random.f32()).collect();
        tensor(shape, f32::as_bytes(&values), DType::F32)
    };
    let inputs: Vec<CubeTensor> = shapes.iter().map(noise).collect();
    let labels = tensor(&[5], i32::as_bytes(&[0, 35, 7, 7, 1]), DType::I32);
    let outputs = call.run(&inputs, Some(&labels)).unwrap();
    outputs.iter().flat_map(|it| read(client, &it.handle).into_iter().take(it.meta.num_elements())).collect()
}

#[test]
fn wgsl_gives_what_the_default_compiler_does() {
    let (rows, statistics, hidden, weight) = (&[5, 36][..], &[5, 2][..], &[5, 8][..], &[8, 36][..]);
    let (image, filters) = (&[2, 4, 5, 5][..], &[4, 4, 3, 3][..]);
    let (smoothing, geometry) = (0.1, Geometry::new([1, 1], [(1, 1); 2], [1, 1], 1));
    let calls: [(Call, &[&[usize]]); 13] = [
        (Call::Softmax { dim: 1, log: false }, &[rows]),
        (Call::SoftmaxBackward { dim: 1, log: true }, &[rows, rows]),
        (Call::Norm { norm: Norm { centred: true, epsilon: 1e-5 }, residual: true }, &[rows, rows, &[36], &[36]]),
        (Call::NormBackward { centred: true }, &[rows, rows, statistics, &[36]]),
        (Call::NormParameters, &[rows, rows, statistics]),
        (Call::Linear { activation: Activation::Gelu, keep: true, packed: None }, &[hidden, weight, &[36]]),
        (Call::Deactivate(Activation::Gelu), &[rows, rows]),
        (Call::CrossEntropy { smoothing }, &[rows]),
        (Call::CrossEntropyBackward { smoothing }, &[rows, statistics, &[1], &[1]]),
        (Call::Head { smoothing }, &[hidden, weight, &[36]]),
        (
            Call::HeadBackward { smoothing, first: 0, classes: 36, wanted: [true; 3] },
            &[statistics, &[1], &[1], hidden, weight, &[36]],
        ),
        (Call::Convolve(Part::Output, geometry), &[image, filters, &[4]]),
        (Call::Convolve(Part::WeightGradient, geometry), &[image, filters, image]),
    ];
    for (call, shapes) in calls {
        let [expected, actual] = [client(), wgsl_client()].map(|client| results(&client, call, shapes));
        let largest = expected.iter().fold(0.0, |most: f32, it| most.max(it.abs()));
        // The bound admits tf32.
        let is_close = |(a, b): (&f32, &f32)| (a - b).abs() < 2e-3 * largest;
        assert!(expected.iter().zip(&actual).all(is_close), "{call:?}: {actual:?} against {expected:?}");
    }
    let report = crate::report();
    assert!(report.rows().iter().all(|row| row.reason.is_none()), "{report}");
}
