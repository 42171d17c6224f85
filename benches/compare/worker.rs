//! A child process with its own configuration, which answers requests.

use std::io::{BufRead, BufReader, Write};
use std::process::{Child, ChildStdout, Command, Stdio};

use anyhow::{Context, Result, ensure};
use burn_tile_examples::cells::allowed_error;
use serde::de::DeserializeOwned;
use tempfile::TempDir;

use crate::measure::product::{Case, Prepared};
use crate::measure::{Identity, Request};
use crate::table::median;

/// Timed batches of each contender. They take turns, so that a drifting clock favours none.
const ROUNDS: usize = 15;

pub struct Worker {
    child: Child,
    answers: BufReader<ChildStdout>,
    _caches: Option<Caches>,
}

/// A folder for CubeCL's store and the driver's compiled kernels, which starts empty.
pub struct Caches(TempDir);

impl Caches {
    pub fn new() -> Result<Self> {
        let folder = TempDir::new()?;
        std::fs::write(folder.path().join("cubecl.toml"), "[environment]\npath = \"local\"\n")?;
        Ok(Self(folder))
    }
}

pub type Variables<'a> = &'a [(&'a str, &'a str)];

impl Worker {
    /// Shares CubeCL's usual cache, which spares stock Burn its tuning on later runs.
    pub fn warm(variables: Variables<'_>) -> Result<Self> {
        Self::spawn(variables, None)
    }

    /// Starts with no tuned choices and no compiled kernels, in CubeCL or in the driver.
    pub fn cold(variables: Variables<'_>) -> Result<Self> {
        let caches = Caches::new()?;
        let mut worker = Self::with(&caches, variables)?;
        worker._caches = Some(caches);
        Ok(worker)
    }

    pub fn with(caches: &Caches, variables: Variables<'_>) -> Result<Self> {
        Self::spawn(variables, Some(caches))
    }

    fn spawn(variables: Variables<'_>, caches: Option<&Caches>) -> Result<Self> {
        let mut command = Command::new(std::env::current_exe()?);
        command.arg("worker").stdin(Stdio::piped()).stdout(Stdio::piped());
        if let Some(Caches(folder)) = caches {
            let drivers = ["MESA_SHADER_CACHE_DIR", "CUDA_CACHE_PATH", "__GL_SHADER_DISK_CACHE_PATH"];
            command.current_dir(folder).envs(drivers.map(|variable| (variable, folder.path())));
        }
        let mut child = command.envs(variables.iter().copied()).spawn()?;
        let answers = BufReader::new(child.stdout.take().context("the worker has no output")?);
        Ok(Self { child, answers, _caches: None })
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

    /// Fails on wrong values, so that no wrong kernel is ever timed.
    pub fn prepare(&mut self, case: &Case) -> Result<Prepared> {
        let prepared: Prepared = self.ask(&Request::Prepare(case.clone()))?;
        let allowed = allowed_error(case.precision.dtype());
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
    medians(count, ROUNDS, measure)
}

/// The same over any number of rounds.
pub fn medians(count: usize, rounds: usize, measure: impl FnMut(usize) -> Result<f64>) -> Result<Vec<f64>> {
    Ok(take_turns(count, rounds, measure)?.into_iter().map(median).collect())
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
