//! `Replay`: a closure that is recorded once, and then replayed on new inputs.

mod captured;
mod refusals;
mod results;
mod state;
mod upkeep;

use burn::prelude::*;

/// `[n, n + 1, n + 2, n + 3]`.
fn ramp(n: usize) -> Tensor<1> {
    Tensor::from_data(&ramp_on_host(n, |it| it)[..], &Device::default())
}

fn ramp_on_host(n: usize, function: impl Fn(f32) -> f32) -> Vec<f32> {
    (n..n + 4).map(|it| function(it as f32)).collect()
}

fn values<const D: usize>(tensor: Tensor<D>) -> Vec<f32> {
    tensor.into_data().iter().collect()
}
