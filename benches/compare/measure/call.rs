//! One call of any workload: its operands, its results and its time.

use std::time::Instant;

use anyhow::{Result, ensure};
use burn::backend::DispatchDevice;
use burn::prelude::*;
use cubecl::client::Client;
use serde::{Deserialize, Serialize};

use super::memory::peak_bytes;

/// A timed batch lasts about this long, so that the wait at its end is a small part of it.
const BATCH_SECONDS: f64 = 0.03;
/// A call this long is a batch by itself.
const SLOW_SECONDS: f64 = 0.2;
/// A batch keeps its results, since fusion skips those that nobody holds. They take at most this much, and at most half of
/// the device's largest buffer.
const BATCH_BYTES: usize = 1 << 30;

/// A result of any rank. Flattening it instead would time a copy of one that has its channels last.
pub struct Held(Box<dyn FnOnce() -> TensorData>);

impl<const D: usize> From<Tensor<D>> for Held {
    fn from(tensor: Tensor<D>) -> Self {
        Self(Box::new(|| tensor.into_data()))
    }
}

impl Held {
    /// Has all of them computed, where the two sides hold them in different shapes. It reads as one zero.
    pub fn keeping(gradients: burn::tensor::Gradients) -> Self {
        Self(Box::new(move || {
            drop(gradients);
            TensorData::from([0.0])
        }))
    }

    pub fn read(self) -> Vec<f64> {
        self.0().iter().collect()
    }
}

/// One call. It returns every result, since fusion skips those that nobody holds.
pub type Call = Box<dyn FnMut() -> Vec<Held>>;

#[derive(Serialize, Deserialize)]
pub struct Loaded {
    /// Values spread over each result of the second call. JSON has no NaN, so one ends the run.
    pub samples: Vec<Vec<f64>>,
    /// The most device memory in use during that call, beyond the operands and the results.
    pub extra_bytes: u64,
    pub launches: usize,
}

impl Loaded {
    /// The worst sample's distance, relative to the largest of its tensor.
    pub fn difference(&self, other: &Self) -> f64 {
        let each = self.samples.iter().zip(&other.samples).flat_map(|(own, others)| {
            let largest = own.iter().fold(f64::MIN_POSITIVE, |most, it| most.max(it.abs()));
            own.iter().zip(others).map(move |(a, b)| (a - b).abs() / largest)
        });
        each.fold(0.0, f64::max)
    }
}

/// Drawn on the host, so that both sides of a comparison get the same values.
pub fn noise<const D: usize>(shape: [usize; D], seed: u64, device: &Device) -> Tensor<D> {
    let mut random = fastrand::Rng::with_seed(seed);
    let values: Vec<f32> = (0..shape.iter().product()).map(|_| 2.0 * random.f32() - 1.0).collect();
    Tensor::from_data(TensorData::new(values, shape), device)
}

/// The seconds of one call. A first call, which also compiles a new plan, sizes the batch that is timed.
pub fn time_batch<T>(device: &Device, result_bytes: usize, mut call: impl FnMut(usize) -> Result<T>) -> Result<f64> {
    let mut batch = |calls: usize| -> Result<f64> {
        let start = Instant::now();
        let results = (0..calls).map(&mut call).collect::<Result<Vec<_>>>()?;
        device.sync()?;
        Ok(start.elapsed().as_secs_f64() / results.len() as f64)
    };
    let first = batch(1)?;
    let calls = ((BATCH_SECONDS / first) as usize).min(most_calls(device, result_bytes));
    batch(calls.max(if first < SLOW_SECONDS { 2 } else { 1 }))
}

fn most_calls(device: &Device, result_bytes: usize) -> usize {
    let DispatchDevice::Cube(device) = device.as_dispatch() else { return BATCH_BYTES / result_bytes };
    BATCH_BYTES.min(device.client().properties().memory.max_page_size as usize / 2) / result_bytes
}

/// The seconds of one call in a replayed graph, which leaves the host out. It is the least of three batches of about
/// `seconds` each.
pub fn time_replays<T>(device: &Device, result_bytes: usize, seconds: f64, call: impl Fn(usize) -> T) -> Result<f64> {
    const CALLS: usize = 16;
    let calls = CALLS.min(most_calls(device, 4 * result_bytes)).max(2);
    let mut graph = burn::tensor::capture(device, || Vec::from_iter((0..calls).map(&call)));
    ensure!(graph.is_hardware(), "this device records no graphs");
    let mut batch = |replays: usize| -> Result<f64> {
        let start = Instant::now();
        for _ in 0..replays {
            // SAFETY: the operands outlive the graph, and nothing writes to them.
            unsafe { graph.replay() };
        }
        device.sync()?;
        Ok(start.elapsed().as_secs_f64() / replays as f64)
    };
    let replays = (seconds / batch(1)?).ceil() as usize;
    Ok(batch(replays)?.min(batch(replays)?).min(batch(replays)?) / calls as f64)
}

/// Runs a workload three times: to tune, for its values and its memory, and to count its launches. Gives the bytes of its results too.
pub fn sample(call: &mut Call, client: &Client, device: &Device) -> Result<(Loaded, usize)> {
    const SAMPLES: usize = 64;
    call().into_iter().for_each(|result| drop(result.read()));
    let (results, peak) = peak_bytes(client, device, || Ok(call()))?;
    let values: Vec<Vec<f64>> = results.into_iter().map(Held::read).collect();
    let result_bytes: usize = values.iter().map(|it| 4 * it.len()).sum();
    let spread = |values: &Vec<f64>| (0..SAMPLES).map(|nth| values[nth * (values.len() - 1) / (SAMPLES - 1)]).collect();
    let (samples, extra_bytes) = (values.iter().map(spread).collect(), peak.saturating_sub(result_bytes as u64));
    Ok((Loaded { samples, extra_bytes, launches: burn_tile::profile(device, call).1.launches().len() }, result_bytes))
}
