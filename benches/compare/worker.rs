//! A child process with its own configuration, and the questions that it answers.

use std::io::{BufRead, BufReader, Write};
use std::process::{Child, ChildStdout, Command, Stdio};

use anyhow::{Context, Result, ensure};
use burn_tile::Plan;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tempfile::TempDir;

use crate::shapes::{Precision, Problem};
use crate::table::median;
use crate::workload::Workload;

/// Timed batches of each contender. They take turns, so that a drifting clock favours none.
const ROUNDS: usize = 15;

#[derive(Clone, Serialize, Deserialize)]
pub struct Case {
    pub problem: Problem,
    pub precision: Precision,
    /// Adds a bias and applies GELU.
    pub epilogue: bool,
}

#[derive(Serialize, Deserialize)]
pub enum Request {
    /// Answered by [`Identity`].
    Identify,
    /// Answered by `roofline::Ceilings`.
    Ceilings(Precision),
    /// Makes the operands, runs the case and checks its values. Answered by [`Prepared`].
    Prepare(Case),
    /// The seconds of one call of the prepared case, with a pinned plan or as Burn's own operation.
    Time(Option<Plan>),
    /// Prepares and runs a workload, on `burn-tile`'s own functions if so told. Answered by [`Loaded`].
    Load(Workload, bool),
    /// The seconds of one call of the loaded workload.
    TimeLoaded,
    /// Answered by `gpt2::Outcome`.
    Gpt2(crate::gpt2::Task),
    /// The worst error of a sum, under a pinned merge if one is named, or nothing if it cannot run.
    Accuracy(crate::accuracy::Case, Option<String>),
    /// The prepared case's plans, in the model's order.
    Plans,
    /// The seconds that a layer takes over these sequence lengths.
    Lengths(Vec<usize>),
    /// The seconds of host time for each of this many tiny products.
    Dispatch(usize),
    /// Runs the shapes of this range of a fixed random list. Answered by the bytes on the heap.
    Shapes(std::ops::Range<u64>),
}

#[derive(Serialize, Deserialize)]
pub struct Identity {
    pub name: String,
    /// `cpu` for a software device, else `gpu`.
    pub scale: String,
}

#[derive(Serialize, Deserialize)]
pub struct Prepared {
    /// The worst sampled cell against f64, where cells are near 1.
    pub error: f64,
    /// The most device memory in use during a call, beyond the operands and the result.
    pub extra_bytes: u64,
    /// `None` where Burn's kernel ran.
    pub plan: Option<Plan>,
}

#[derive(Serialize, Deserialize)]
pub struct Loaded {
    /// Values spread over each result of the second call. JSON has no NaN, so one ends the run.
    pub samples: Vec<Vec<f64>>,
    /// The most device memory in use during that call, beyond the operands and the results.
    pub extra_bytes: u64,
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

pub struct Worker {
    child: Child,
    answers: BufReader<ChildStdout>,
    _cache: Option<TempDir>,
}

pub type Variables<'a> = &'a [(&'a str, &'a str)];

impl Worker {
    /// Shares CubeCL's usual cache, which spares stock Burn its tuning on later runs.
    pub fn warm(variables: Variables<'_>) -> Result<Self> {
        Self::spawn(variables, None)
    }

    /// Starts with no tuned choices and no compiled kernels, in CubeCL or in the driver.
    pub fn cold(variables: Variables<'_>) -> Result<Self> {
        let cache = TempDir::new()?;
        std::fs::write(cache.path().join("cubecl.toml"), "[environment]\npath = \"local\"\n")?;
        Self::spawn(variables, Some(cache))
    }

    fn spawn(variables: Variables<'_>, cache: Option<TempDir>) -> Result<Self> {
        let mut command = Command::new(std::env::current_exe()?);
        command.arg("worker").stdin(Stdio::piped()).stdout(Stdio::piped());
        if let Some(cache) = &cache {
            let no_driver_cache =
                [("MESA_SHADER_CACHE_DISABLE", "true"), ("CUDA_CACHE_DISABLE", "1"), ("__GL_SHADER_DISK_CACHE", "0")];
            command.current_dir(cache).envs(no_driver_cache);
        }
        let mut child = command.envs(variables.iter().copied()).spawn()?;
        let answers = BufReader::new(child.stdout.take().context("the worker has no output")?);
        Ok(Self { child, answers, _cache: cache })
    }

    pub fn ask<T: DeserializeOwned>(&mut self, request: &Request) -> Result<T> {
        writeln!(self.child.stdin.as_mut().context("the worker has no input")?, "{}", serde_json::to_string(request)?)?;
        let mut line = String::new();
        ensure!(self.answers.read_line(&mut line)? > 0, "a worker stopped; its error is above");
        Ok(serde_json::from_str(&line)?)
    }

    pub fn identity(&mut self) -> Result<Identity> {
        self.ask(&Request::Identify)
    }

    /// Fails on wrong values, so that no wrong kernel is ever timed. The bound admits tf32 and one
    /// rounding of each step of the epilogue.
    pub fn prepare(&mut self, case: &Case) -> Result<Prepared> {
        let prepared: Prepared = self.ask(&Request::Prepare(case.clone()))?;
        let allowed = if case.precision == Precision::Bf16 { 0.1 } else { 0.015 };
        ensure!(prepared.error <= allowed, "{} is wrong by {}", case.problem, prepared.error);
        Ok(prepared)
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        drop(self.child.stdin.take());
        let _ = self.child.wait();
    }
}

/// The median answer of each of `count` contenders, measured in turns.
pub fn interleave(count: usize, measure: impl FnMut(usize) -> Result<f64>) -> Result<Vec<f64>> {
    Ok(take_turns(count, ROUNDS, measure)?.into_iter().map(median).collect())
}

/// Each contender's answer in each round.
pub fn take_turns(count: usize, rounds: usize, mut measure: impl FnMut(usize) -> Result<f64>) -> Result<Vec<Vec<f64>>> {
    let mut samples = vec![Vec::new(); count];
    for _ in 0..rounds {
        for (contender, samples) in samples.iter_mut().enumerate() {
            samples.push(measure(contender)?);
        }
    }
    Ok(samples)
}
