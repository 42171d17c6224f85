//! A child process that runs one model, on the plugin or on stock Burn.

use std::io::{BufRead, BufReader, Write};
use std::path::Path;
use std::process::{Child, ChildStdout, Command, Stdio};
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use burn_tile_examples::onnx::Request;
use serde::de::DeserializeOwned;

pub struct Worker {
    child: Child,
    answers: BufReader<ChildStdout>,
    side: &'static str,
}

impl Worker {
    pub fn plugin(program: &Path, cache: &Path) -> Result<Self> {
        Self::spawn(&mut Command::new(program), cache, "the plugin")
    }

    pub fn stock(program: &Path, cache: &Path) -> Result<Self> {
        Self::spawn(Command::new(program).env("BURN_TILE", "off"), cache, "stock Burn")
    }

    /// CubeCL's store lies in `cache`, so stock Burn tunes a model once, wherever the example is started.
    fn spawn(command: &mut Command, cache: &Path, side: &'static str) -> Result<Self> {
        let settings = cache.join("cubecl.toml");
        if !settings.exists() {
            fs::write(settings, "[environment]\npath = \"local\"\n")?;
        }
        // The scripts keep the toolkit's path from Cargo under another name.
        command.envs(env::var_os("BURN_TILE_CUDA_PATH").map(|path| ("CUDA_PATH", path)));
        let mut child = command.current_dir(cache).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
        let answers = BufReader::new(child.stdout.take().context("the worker has no output")?);
        Ok(Self { child, answers, side })
    }

    pub fn ask<T: DeserializeOwned>(&mut self, request: &Request) -> Result<T> {
        let (requests, mut line) = (self.child.stdin.as_mut().context("the worker has no input")?, String::new());
        let is_sent = writeln!(requests, "{}", serde_json::to_string(request)?).is_ok();
        ensure!(
            is_sent && self.answers.read_line(&mut line)? > 0,
            "it stopped on {}, with {}; any error is above",
            self.side,
            self.child.wait()?
        );
        Ok(serde_json::from_str(&line)?)
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        // This closes the worker's input first, which ends it.
        let _ = self.child.wait();
    }
}
