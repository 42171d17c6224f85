//! One function on the device and another on Burn's CPU backend, compared in value and in every gradient.

use burn::prelude::*;
use burn::tensor::DType;

use crate::reference::Host;

/// Leaves of any rank are passed flat.
pub type Function<'a> = &'a dyn Fn(&[Tensor<1>]) -> Tensor<1>;

pub fn flat<const D: usize>(tensor: Tensor<D>) -> Tensor<1> {
    let count = tensor.shape().num_elements();
    tensor.reshape([count])
}

pub fn noise(len: usize, dtype: DType, seed: u64) -> Host<1> {
    Host::noise([len], dtype, seed)
}

/// The result, then each leaf's gradient under a fixed random weighting of the result.
pub fn evaluate(function: Function<'_>, leaves: &[Host<1>], dtype: DType, device: &Device) -> Vec<Host<1>> {
    let leaves: Vec<Tensor<1>> = leaves.iter().map(|leaf| leaf.upload_as(dtype, device).require_grad()).collect();
    let result = function(&leaves);
    let weights = noise(result.dims()[0], DType::F16, 99).upload_as(dtype, device);
    let gradients = (result.clone() * weights).backward();
    let each = leaves.iter().map(|leaf| leaf.grad(&gradients).expect("every leaf has a gradient"));
    [result].into_iter().chain(each).map(Host::read).collect()
}

/// `ours` in `dtype` is within a few roundings of `stock` in f64, relative to each tensor's largest value.
#[track_caller]
pub fn assert_agree(case: &str, leaves: &[Host<1>], dtype: DType, ours: Function<'_>, stock: Function<'_>) {
    let actual = evaluate(ours, leaves, dtype, &Device::default().autodiff());
    assert_close(case, &actual, &evaluate(stock, leaves, DType::F64, &Device::flex().autodiff()), dtype);
}

#[track_caller]
pub fn assert_close(case: &str, actual: &[Host<1>], expected: &[Host<1>], dtype: DType) {
    assert_close_beside(1e-3, case, actual, expected, dtype);
}

/// A tensor whose values are all smaller than `least` may be off by as much as one of that size.
#[track_caller]
pub fn assert_close_beside(least: f64, case: &str, actual: &[Host<1>], expected: &[Host<1>], dtype: DType) {
    // The f32 bound admits devices' approximate exponentials, and where they have it, tf32.
    let rounding = match dtype {
        DType::F32 if crate::support::multiplies_in_tf32() => 2e-3,
        DType::F32 => 2e-5,
        DType::F16 => 3e-3,
        _ => 2.4e-2,
    };
    assert_eq!(actual.len(), expected.len());
    for (nth, (actual, expected)) in actual.iter().zip(expected).enumerate() {
        let largest =
            expected.values.iter().filter(|it| it.is_finite()).fold(least, |most: f64, it| most.max(it.abs()));
        let distance = expected.distance(actual);
        assert!(
            distance <= rounding * largest,
            "{case}: tensor {nth} is off by {distance} of {largest}\n{}",
            burn_tile::report()
        );
    }
}

/// f32, and the half types that the device stores.
pub fn dtypes() -> Vec<DType> {
    [DType::F32, DType::F16, DType::BF16].into_iter().filter(|it| crate::support::stores(*it)).collect()
}
