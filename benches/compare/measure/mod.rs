//! The worker's side: it holds the device, and answers one request a line.

pub mod accuracy;
pub mod adapters;
pub mod attention;
pub mod call;
mod callgrind;
pub mod convolution;
pub mod decoding;
mod encoder;
pub mod experts;
pub mod finetuning;
pub mod first_calls;
pub mod gpt2;
pub mod host;
pub mod layers;
pub mod linear;
mod llama;
mod memory;
mod mobilenet;
pub mod planted;
pub mod product;
pub mod recurrent;
pub mod replay;
mod resnet;
pub mod roofline;
pub mod serving;
mod translator;
pub mod workload;

use anyhow::{Context, Result, bail};
use burn::backend::DispatchDevice;
use burn::prelude::*;
use burn_tile::{Merge, Plan, ops};
use burn_tile_examples::devices;
use burn_tile_examples::shapes::Precision;
use serde::{Deserialize, Serialize};
use serde_json::json;

use self::call::{Call, sample, time_batch};
use self::product::{Bench, Case};
use self::workload::Workload;

#[derive(Serialize, Deserialize)]
pub enum Request {
    /// Answered by [`Identity`].
    Identify,
    /// Answered by `roofline::Ceilings`.
    Ceilings(Precision),
    /// Makes the operands, runs the case and checks its values. Answered by `product::Prepared`.
    Prepare(Case),
    /// The seconds of one call of the prepared case, with a pinned plan or as Burn's own operation.
    Time(Option<Plan>),
    /// The same in a replayed graph, over batches of this many seconds.
    Replay(Option<Plan>, f64),
    /// Makes the operands unless they are there, and runs the case under a plan. Answered by its error, or by a refusal.
    Check(Case, Plan),
    /// Gives back the memory of the case or the workload.
    Release,
    /// Prepares and runs a workload, on `burn-tile`'s own functions if so told. Answered by `call::Loaded`.
    Load(Workload, bool),
    /// The seconds of one call of the loaded workload.
    TimeLoaded,
    /// Answered by `gpt2::Outcome`.
    Gpt2(gpt2::Task),
    /// The worst error of a sum, under a pinned merge if one is named, or nothing if it cannot run.
    Accuracy(accuracy::Case, Option<Merge>),
    /// The prepared case's plans, in the model's order, each with whether it may run untimed.
    Plans,
    /// Prepares a model, under `Replay` if so told. Answered by the values of a first round of requests.
    LoadSmall(replay::Model, bool),
    /// The seconds of one request to that model.
    TimeSmall,
    /// Loads a Llama and decodes a text. Answered by the last logits.
    LoadDecoder(decoding::Case),
    /// The seconds of one token of that text.
    Decode,
    /// Loads a Llama and takes a fine-tuning step. Answered by its loss, and the bytes that it added.
    LoadStep(finetuning::Case),
    /// The seconds of another such step.
    TimeStep,
    /// Answered by `first_calls::Calls`.
    FirstCalls(first_calls::Program),
    /// Generates tokens for this many seconds. Answered by `serving::Served`.
    Serve(serving::Model, f64),
    /// Finds a slow plan for a product of these extents. Answered by `planted::Seed`.
    FindSlowPlan([usize; 3]),
    /// Runs on that plan until it is replaced, for at most this many seconds. Answered by `planted::Outcome`.
    Plant(planted::Seed, f64),
    /// Warms a program up for `Dispatch`.
    Warm(host::Program),
    /// Runs this many batches of the warm program on the host alone. Answered by `host::Timing`.
    Dispatch(usize),
    /// Runs the shapes of this range of a fixed random list. Answered by the bytes on the heap.
    Shapes(std::ops::Range<u64>),
}

#[derive(Serialize, Deserialize)]
pub struct Identity {
    pub name: String,
    /// False for a software device.
    pub is_gpu: bool,
}

impl Identity {
    /// As a list of shapes names it.
    pub fn scale(&self) -> &'static str {
        if self.is_gpu { "gpu" } else { "cpu" }
    }
}

/// Has a worker keep its compiled kernels, which is not the default.
pub const CACHE_KERNELS: (&str, &str) = ("BURN_TILE_BENCH_CACHE_KERNELS", "1");

pub fn serve() -> Result<()> {
    if std::env::var_os(CACHE_KERNELS.0).is_some() {
        burn_tile::cache_kernels();
    }
    burn_tile::install()?;
    let device = Device::default();
    let DispatchDevice::Cube(cube) = device.as_dispatch() else { bail!("{device:?} is not a CubeCL device") };
    let client = cube.client();
    let mut bench: Option<Bench> = None;
    let mut loaded: Option<(Call, usize)> = None;
    let mut warm: Option<host::Warm> = None;
    let mut small: Option<replay::Round> = None;
    let mut decoder: Option<decoding::Decoder> = None;
    let mut step: Option<finetuning::Step> = None;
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
                json!(Identity { name: format!("{} [{compiler}]", identity.name), is_gpu: devices::is_gpu(&device) })
            }
            Request::Ceilings(precision) => json!(roofline::measure(&client, precision)),
            Request::Prepare(case) => {
                drop(bench.take());
                case.precision.check(&device)?;
                json!(bench.insert(Bench::new(case, &device)).prepare(&client)?)
            }
            Request::Time(plan) => json!(bench.as_ref().context("no case is prepared")?.time(plan)?),
            Request::Replay(plan, seconds) => {
                json!(bench.as_ref().context("no case is prepared")?.replay(plan, seconds)?)
            }
            Request::Check(case, plan) => {
                if bench.take_if(|it| it.case != case).is_some() {
                    device.memory_cleanup();
                }
                json!(bench.get_or_insert_with(|| Bench::new(case, &device)).check(plan).map_err(|it| it.to_string()))
            }
            Request::Release => {
                (bench, loaded) = (None, None);
                device.sync()?;
                device.memory_cleanup();
                json!(())
            }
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
            Request::Accuracy(case, merge) => json!(case.error(merge, &device)?),
            Request::Plans => {
                let (lhs, rhs) = &bench.as_ref().context("no case is prepared")?.operands[0];
                json!(ops::matmul_plans(lhs, rhs)?.iter().map(|it| (it.plan, it.runs_untimed)).collect::<Vec<_>>())
            }
            Request::LoadSmall(model, is_replayed) => json!(small.insert(model.prepare(is_replayed, &device))()?.1),
            Request::TimeSmall => json!(small.as_mut().context("no small model is loaded")?()?.0),
            Request::LoadDecoder(case) => json!(decoder.insert(decoding::Decoder::load(&case, &device)?).decode()?.1),
            Request::Decode => json!(decoder.as_mut().context("no decoder is loaded")?.decode()?.0),
            Request::LoadStep(case) => {
                drop(step.take());
                json!(step.insert(finetuning::Step::load(&case, &device)?).weigh(&client, &device)?)
            }
            Request::TimeStep => json!(step.as_mut().context("no step is loaded")?.seconds(&device)?),
            Request::FirstCalls(program) => json!(program.run(&device)?),
            Request::Serve(model, seconds) => json!(model.serve(seconds, &device)?),
            Request::FindSlowPlan(extents) => json!(planted::Seed::find(extents, &device)?),
            Request::Plant(seed, seconds) => json!(seed.plant(seconds, &device)?),
            Request::Warm(program) => {
                warm = Some(host::Warm::new(program, &device)?);
                json!(())
            }
            Request::Dispatch(batches) => json!(warm.as_mut().context("no program is warm")?.time(batches)?),
            Request::Shapes(range) => json!(host::heap_after_shapes(range, &device)?),
        };
        println!("{answer}");
    }
    Ok(())
}
