//! Runs a sample on noise, forward and backward. Reads are async, because a browser has no others.

use burn::backend::ops::FloatTensorOps;
use burn::backend::{Dispatch, DispatchTensor, TensorMetadata};
use burn::prelude::*;
use burn::tensor::quantization::{QuantScheme, QuantValue, ScaleDtype};
use burn::tensor::{DType, f16};

use super::sample::{LargeSample, Operands, Supplier};
use crate::Error;

impl LargeSample {
    pub async fn values(&self, device: &Device) -> Result<Vec<Vec<f32>>, String> {
        let mut values = Vec::new();
        for tensor in Noise::run(device, self.call).map_err(|error| error.to_string())? {
            values.push(tensor.into_data_async().await.map_err(|error| error.to_string())?.iter().collect());
        }
        Ok(values)
    }

    /// Like [`Self::values`], but fails unless the sample's tile kernel ran and nothing was left to Burn's.
    pub async fn on_tiles(&self, device: &Device) -> Result<Vec<Vec<f32>>, String> {
        let on_burn = || {
            calls(|row| {
                row.reason.as_ref().is_some_and(|it| *it != crate::Reason::NoTileKernel)
                    && row.problem != crate::report::SELF_CHECK
            })
        };
        let counts = || (calls_on_tiles(self.kernel), on_burn());
        let (before, values, after) = (counts(), self.values(device).await?, counts());
        let is_served = self.kernel.is_empty() || (after.0 > before.0 && after.1 == before.1);
        is_served.then_some(values).ok_or_else(|| format!("it was left to Burn: {}", crate::report()))
    }
}

pub fn calls_on_tiles(kernel: &str) -> u64 {
    calls(|row| row.reason.is_none() && row.problem.split(' ').next() == Some(kernel))
}

fn calls(is_counted: impl Fn(&crate::Row) -> bool) -> u64 {
    crate::report().rows().iter().filter(|row| is_counted(row)).map(|row| row.calls).sum()
}

/// Each tensor may be off by the drift of a long f32 sum, and a device's approximate exponential.
pub fn compare(actual: &[Vec<f32>], expected: &[Vec<f32>]) -> Result<(), String> {
    if !actual.iter().map(Vec::len).eq(expected.iter().map(Vec::len)) {
        return Err("its tensors have other sizes than the host's".into());
    }
    for (nth, (actual, expected)) in actual.iter().zip(expected).enumerate() {
        let allowed = 1e-4 * expected.iter().fold(0.0, |most: f32, it| most.max(it.abs()));
        if let Some(at) = actual.iter().zip(expected).position(|(a, b)| a.is_nan() || (a - b).abs() > allowed) {
            return Err(format!("cell {at} of tensor {nth} is {}, and the host has {}", actual[at], expected[at]));
        }
    }
    Ok(())
}

/// Supplies dense operands, which hold the same numbers on every device.
pub struct Noise {
    pub(super) device: Device,
    random: fastrand::Rng,
    leaves: Vec<Tensor<1>>,
}

impl Noise {
    /// Gives the result of `call`, and then the gradient of each operand that learns.
    pub fn run(
        device: &Device,
        call: impl FnOnce(&mut Self) -> Result<DispatchTensor, Error>,
    ) -> Result<Vec<Tensor<1>>, Error> {
        let mut noise = Self { device: device.clone().autodiff(), random: fastrand::Rng::with_seed(1), leaves: vec![] };
        let result = call(&mut noise)?;
        let count = result.shape().num_elements();
        let result = Tensor::<1>::from_dispatch(Dispatch::float_reshape(result, [count].into()));
        let gradients = (!noise.leaves.is_empty()).then(|| (result.clone() * noise.fixed([count])).sum().backward());
        // Burn gives no gradient to an operand that the result does not depend on, where a custom op gives zeros.
        let gradient = |leaf: &Tensor<1>| Some(leaf.grad(gradients.as_ref()?).unwrap_or_else(|| leaf.zeros_like()));
        let each = noise.leaves.iter().filter_map(gradient);
        Ok([result].into_iter().chain(each).collect())
    }

    fn numbers(&mut self, count: usize) -> Vec<f32> {
        (0..count).map(|_| 2.0 * self.random.f32() - 1.0).collect()
    }

    /// Each row of the mask is true from its own length on.
    pub(super) fn padding<const B: usize>(&self, lengths: [usize; B], longest: usize) -> Tensor<2, Bool> {
        let flags: Vec<bool> = lengths.iter().flat_map(|length| (0..longest).map(move |at| at >= *length)).collect();
        Tensor::from_data(TensorData::new(flags, [B, longest]), &self.device)
    }

    /// Any bits are valid codes. Each block of 32 has its own scale.
    pub(super) fn quantized(&mut self, shape: [usize; 2], value: QuantValue, scale: ScaleDtype) -> Tensor<2> {
        let (scheme, cells) = (QuantScheme::default().with_value(value).per_block([32], scale), shape[0] * shape[1]);
        let mut bytes: Vec<u8> = (0..cells * scheme.size_bits_value() / 8).map(|_| self.random.u8(..)).collect();
        for size in self.numbers(cells / 32).into_iter().map(f32::abs) {
            match scale {
                ScaleDtype::F16 => bytes.extend(f16::from_f32(size).to_le_bytes()),
                _ => bytes.extend(size.to_le_bytes()),
            }
        }
        let dtype = DType::QFloat(scheme);
        Tensor::from_data(TensorData::from_bytes_vec(bytes, shape, dtype), (&self.device, dtype))
    }
}

impl Supplier for Noise {
    fn floats(&mut self, shape: &[usize], learns: bool) -> DispatchTensor {
        let count = shape.iter().product();
        if !learns {
            let data = TensorData::new(self.numbers(count), shape.to_vec());
            return Dispatch::float_from_data(data, self.device.as_dispatch());
        }
        let leaf = self.fixed([count]).require_grad();
        self.leaves.push(leaf.clone());
        Dispatch::float_reshape(leaf.into_dispatch(), shape.to_vec().into())
    }

    fn indices(&mut self, count: usize, below: usize) -> Tensor<1, Int> {
        let indices: Vec<i32> = (0..count).map(|_| self.random.i32(0..below as i32)).collect();
        Tensor::from_data(TensorData::new(indices, [count]), &self.device)
    }
}
