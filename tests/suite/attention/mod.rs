//! Attention through its three doors.

pub mod cache;
mod drop_in;
mod hard_cases;
mod lengths;
mod module;
mod op;
mod repeats;
mod spellings;

use burn::prelude::*;
use burn::tensor::DType;
use burn::tensor::module::attention_fallback;
use burn::tensor::ops::AttentionModuleOptions as Options;

use crate::reference::Host;

const CAUSAL: Options = Options { scale: None, softcap: None, is_causal: true };

fn noise<const D: usize>(shape: [usize; D], seed: u64, device: &Device) -> Tensor<D> {
    Host::noise(shape, DType::F16, seed).upload_as(DType::F32, device)
}

/// About a third of it is `true`.
fn random_mask<const D: usize>(shape: [usize; D], device: &Device) -> Tensor<D, Bool> {
    let flags = Host::noise(shape, DType::F32, 7).values.iter().map(|it| *it > 0.3).collect();
    Tensor::from_data(TensorData::new(flags, shape), device)
}

/// Each head `group` times, as models write it.
fn repeated(heads: Tensor<4>, group: usize) -> Tensor<4> {
    let [batch, count, length, size] = heads.dims();
    let apart = heads.unsqueeze_dim::<5>(2).expand([batch, count, group, length, size]);
    apart.reshape([batch, count * group, length, size])
}

/// Burn's own decomposition, which needs a key head for each query head.
fn decomposed(
    operands: [Tensor<4>; 3],
    mask: Option<Tensor<4, Bool>>,
    bias: Option<Tensor<4>>,
    options: Options,
) -> Tensor<4> {
    let [query, key, value] = operands;
    let [key, value] = [key, value].map(|it| repeated(it.clone(), query.dims()[1] / it.dims()[1]));
    attention_fallback(query, key, value, mask, bias, options)
}

/// `function` gives on the device what it gives on Burn's CPU backend.
#[track_caller]
fn assert_as_on_host<const D: usize>(function: impl Fn(&Device) -> Tensor<D>) {
    let tolerance = if crate::support::multiplies_in_tf32() { 1e-2 } else { 2e-5 };
    Host::read(function(&Device::flex())).assert_near(function(&Device::default()), tolerance);
}
