//! What the ops with dropout share. Its seed is their last input.

use burn::backend::DispatchTensor;
use burn::tensor::{DType, Device, Distribution, Int, Tensor};
use burn_cubecl::tensor::CubeTensor;

use super::dispatch::Check;
use crate::Error;
use crate::kernels::dropout::Dropout;

/// From Burn's generator, so that `Device::seed` decides it.
pub fn seed(device: &Device) -> DispatchTensor {
    Tensor::<1, Int>::random([1], Distribution::Uniform(0.0, 2e9), (device, DType::I32)).into_dispatch()
}

/// Takes the seed, if there is a `probability`.
pub fn check(inputs: &mut Check<'_>, probability: Option<f64>) -> Result<(), Error> {
    let Some(probability) = probability else { return Ok(()) };
    let seed = inputs.indices("seed")?;
    inputs.shape(seed.shape == [1], || format!("seed is {:?}, not [1]", seed.shape))?;
    inputs.option((0.0..1.0).contains(&(probability as f32)), || {
        format!("the dropout is {probability}, and must be from 0 to below 1")
    })
}

pub fn on_tiles(probability: Option<f64>, seed: Option<&CubeTensor>) -> Option<Dropout> {
    Some(Dropout { probability: probability? as f32, seed: seed?.handle.clone() })
}

pub fn on_burn<const D: usize>(input: Tensor<D>, probability: Option<f64>) -> Tensor<D> {
    let drop = |it: Tensor<D>, rate: f64| it.random_like(Distribution::Bernoulli(1.0 - rate)) * it / (1.0 - rate);
    probability.into_iter().fold(input, drop)
}
