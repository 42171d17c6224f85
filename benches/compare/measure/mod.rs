//! The worker's side: it holds the device, and answers one request a line.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Instant;

use anyhow::{Context, Result, bail};
use burn::backend::DispatchDevice;
use burn::prelude::*;
use burn::tensor::activation::gelu;
use burn::tensor::{DType, Distribution};
use burn_tile::{Plan, ops};
use cubecl::MemoryScope;
use cubecl::client::Client;
use cubecl::logging::{LaunchObservation, LaunchObserver};
use serde_json::json;

use crate::worker::{Case, Identity, Loaded, Prepared, Request};
use crate::workload::{Call, Held};
use crate::{dispatch, gpt2, roofline, startup};

/// A timed batch lasts about this long, so that the wait at its end is a small part of it.
const BATCH_SECONDS: f64 = 0.03;
/// A call this long is a batch by itself.
const SLOW_SECONDS: f64 = 0.2;
/// A batch keeps its results, since fusion skips those that nobody holds.
const BATCH_BYTES: usize = 64 << 20;
/// Copies of the operands take turns until they pass any GPU's last-level cache.
const ROTATION_BYTES: usize = 128 << 20;
const MAX_COPIES: usize = 8;

pub fn serve() -> Result<()> {
    burn_tile::install()?;
    let device = Device::default();
    let DispatchDevice::Cube(cube) = device.as_dispatch() else { bail!("{device:?} is not a CubeCL device") };
    let client = cube.client();
    let mut bench: Option<Bench> = None;
    let mut loaded: Option<(Call, usize)> = None;
    let mut gpt2 = gpt2::Session::default();
    for line in std::io::stdin().lines() {
        let answer = match serde_json::from_str(&line?)? {
            Request::Identify => {
                let identity = &client.properties().identity;
                let compiler = match (client.name(), cfg!(feature = "cuda-cpp")) {
                    ("cuda", true) => "cuda, C++ compiler",
                    ("cuda", false) => "cuda, LLVM compiler",
                    (other, _) => other,
                };
                let scale = if identity.physical.is_some() { "gpu" } else { "cpu" };
                json!(Identity { name: format!("{} [{compiler}]", identity.name), scale: scale.into() })
            }
            Request::Ceilings(precision) => json!(roofline::measure(&client, precision)),
            Request::Prepare(case) => {
                drop(bench.take());
                case.precision.check(&device)?;
                json!(bench.insert(Bench::new(case, &device)).prepare(&client)?)
            }
            Request::Time(plan) => json!(bench.as_ref().context("no case is prepared")?.time(plan)?),
            Request::Load(workload, fused) => {
                drop(loaded.take());
                let mut call = workload.prepare(fused, &device);
                let (answer, result_bytes) = sample(&mut call, &client, &device)?;
                loaded = Some((call, result_bytes));
                json!(answer)
            }
            Request::TimeLoaded => {
                let (call, result_bytes) = loaded.as_mut().context("no workload is loaded")?;
                json!(time_batch(&device, *result_bytes, |_| Ok(call()))?)
            }
            Request::Gpt2(task) => json!(gpt2.perform(task, &client, &device)?),
            Request::Accuracy(case, merge) => json!(case.error(merge.as_deref(), &device)?),
            Request::Plans => {
                let (lhs, rhs) = &bench.as_ref().context("no case is prepared")?.operands[0];
                json!(ops::matmul_plans(lhs, rhs)?.iter().map(|it| it.plan).collect::<Vec<_>>())
            }
            Request::Lengths(lengths) => json!(startup::time_lengths(&lengths, &device)?),
            Request::Dispatch(calls) => json!(dispatch::time_tiny_products(calls, &device)?),
            Request::Shapes(range) => json!(dispatch::heap_after_shapes(range, &device)?),
        };
        println!("{answer}");
    }
    Ok(())
}

struct Bench {
    case: Case,
    device: Device,
    operands: Vec<(Tensor<2>, Tensor<2>)>,
    bias: Tensor<2>,
}

impl Bench {
    fn new(case: Case, device: &Device) -> Self {
        let [m, n, k] = case.problem.extents();
        let copies = ROTATION_BYTES.div_ceil((m + n) * k * case.precision.dtype().size()).min(MAX_COPIES);
        device.seed(1);
        let operands = (0..copies).map(|_| case.problem.operands(case.precision, device)).collect();
        let bias = Tensor::random([1, n], Distribution::Uniform(-1.0, 1.0), (device, case.precision.dtype()));
        Self { case, device: device.clone(), operands, bias }
    }

    fn call(&self, turn: usize, plan: Option<Plan>) -> Result<Tensor<2>> {
        let (lhs, rhs) = self.operands[turn % self.operands.len()].clone();
        let product = match plan {
            Some(plan) => ops::matmul_with(lhs, rhs, plan)?,
            None => lhs.matmul(rhs),
        };
        Ok(if self.case.epilogue { gelu(product + self.bias.clone()) } else { product })
    }

    fn result_bytes(&self) -> usize {
        let [m, n, _] = self.case.problem.extents();
        m * n * self.case.precision.dtype().size()
    }

    fn prepare(&self, client: &Client) -> Result<Prepared> {
        self.device.sync()?;
        let error = self.worst_error(self.call(0, None)?);
        self.device.sync()?;

        let before = burn_tile::report();
        let (_result, peak) = peak_bytes(client, &self.device, || self.call(0, None))?;
        let extra_bytes = peak.saturating_sub(self.result_bytes() as u64);
        let plan = burn_tile::report().rows().iter().find(|row| !before.rows().contains(row)).and_then(|row| row.plan);
        Ok(Prepared { error, extra_bytes, plan })
    }

    /// Checks a grid of cells that takes in all four edges against f64 on the host.
    fn worst_error(&self, result: Tensor<2>) -> f64 {
        const SAMPLES: usize = 6;
        let [m, n, k] = self.case.problem.extents();
        let spread = |extent: usize| {
            let positions: [i32; SAMPLES] = std::array::from_fn(|nth| (nth * (extent - 1) / (SAMPLES - 1)) as i32);
            Tensor::<1, Int>::from_data(positions, &self.device)
        };
        let host = |tensor: Tensor<2>| tensor.cast(DType::F32).into_data().iter::<f64>().collect::<Vec<_>>();
        let (lhs, rhs) = self.operands[0].clone();
        let (rows, columns) = (host(lhs.select(0, spread(m))), host(rhs.select(1, spread(n)).transpose()));
        let sums = rows.chunks(k).flat_map(|row| {
            columns.chunks(k).map(move |column| row.iter().zip(column).map(|(a, b)| a * b).sum::<f64>())
        });
        let mut expected: Vec<f64> = sums.collect();
        if self.case.epilogue {
            let bias = host(self.bias.clone().select(1, spread(n)));
            let biased: Vec<f64> = expected.iter().zip(bias.iter().cycle()).map(|(sum, bias)| sum + bias).collect();
            let biased =
                Tensor::<2>::from_data(TensorData::new(biased, [SAMPLES, SAMPLES]), (&Device::flex(), DType::F64));
            expected = gelu(biased).into_data().iter().collect();
        }
        let actual = host(result.select(0, spread(m)).select(1, spread(n)));
        let errors = actual.iter().zip(expected).map(|(actual, expected)| (actual - expected).abs());
        errors.map(|error| if error.is_finite() { error } else { f64::MAX }).fold(0.0, f64::max)
    }

    fn time(&self, plan: Option<Plan>) -> Result<f64> {
        time_batch(&self.device, self.result_bytes(), |turn| self.call(turn, plan))
    }
}

/// The seconds of one call. A first call, which also compiles a new plan, sizes the batch that is timed.
fn time_batch<T>(device: &Device, result_bytes: usize, mut call: impl FnMut(usize) -> Result<T>) -> Result<f64> {
    let mut batch = |calls: usize| -> Result<f64> {
        let start = Instant::now();
        let results = (0..calls).map(&mut call).collect::<Result<Vec<_>>>()?;
        device.sync()?;
        Ok(start.elapsed().as_secs_f64() / results.len() as f64)
    };
    let first = batch(1)?;
    batch(((BATCH_SECONDS / first) as usize).min(BATCH_BYTES / result_bytes).max(if first < SLOW_SECONDS {
        2
    } else {
        1
    }))
}

/// Runs a workload twice, since its first call also tunes. Gives the bytes of its results too.
fn sample(call: &mut Call, client: &Client, device: &Device) -> Result<(Loaded, usize)> {
    const SAMPLES: usize = 64;
    call().into_iter().for_each(|result| drop(result.read()));
    let (results, peak) = peak_bytes(client, device, || Ok(call()))?;
    let values: Vec<Vec<f64>> = results.into_iter().map(Held::read).collect();
    let result_bytes: usize = values.iter().map(|it| 4 * it.len()).sum();
    let spread = |values: &Vec<f64>| (0..SAMPLES).map(|nth| values[nth * (values.len() - 1) / (SAMPLES - 1)]).collect();
    Ok((
        Loaded { samples: values.iter().map(spread).collect(), extra_bytes: peak.saturating_sub(result_bytes as u64) },
        result_bytes,
    ))
}

/// The result of `work`, and the most device memory that it had added at any launch.
pub fn peak_bytes<T>(client: &Client, device: &Device, work: impl FnOnce() -> Result<T>) -> Result<(T, u64)> {
    device.sync()?;
    let (before, peak) = (bytes_in_use(client), Arc::new(Peak { client: client.clone(), bytes: AtomicU64::new(0) }));
    let _watching = LaunchObservation::new(peak.clone());
    let result = work()?;
    device.sync()?;
    Ok((result, peak.bytes.load(Ordering::Relaxed).saturating_sub(before)))
}

fn bytes_in_use(client: &Client) -> u64 {
    client.memory_report(MemoryScope::Device).usage().bytes_in_use
}

/// Memory peaks at a launch, when all that the kernel uses is allocated.
struct Peak {
    client: Client,
    bytes: AtomicU64,
}

impl LaunchObserver for Peak {
    fn launched(&self, _: &'static str) {
        self.bytes.fetch_max(bytes_in_use(&self.client), Ordering::Relaxed);
    }
}
