//! Takes models through `burn-onnx`, and runs the generated code on the plugin beside stock Burn.

mod compile;
mod difference;
mod import;
mod interface;
mod measure;
mod sample;
mod worker;

use std::fs::{self, File};
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result, bail, ensure};
use burn_tile_examples::{exit_code, hub};
use clap::Parser;

use crate::interface::Interface;
use crate::measure::{Measured, measure};
use crate::sample::{Dimensions, Sample};
use crate::worker::Worker;

const DEFAULT_MODEL: [&str; 2] = ["Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"];
const DEFAULT_DIMENSIONS: [(&str, usize); 2] = [("batch_size", 1), ("sequence_length", 128)];

/// Imports ONNX files with burn-onnx, and runs the generated code on tile kernels beside stock Burn.
#[derive(Parser)]
struct Arguments {
    /// ONNX files [default: that of Xenova/all-MiniLM-L6-v2 on the Hugging Face hub, at 1 x 128 tokens]
    files: Vec<PathBuf>,
    /// The size of a dynamic dimension of the random inputs. Repeat it for several
    #[arg(long, value_name = "NAME=SIZE", value_parser = dimension)]
    dim: Vec<(String, usize)>,
    /// The seed of the random inputs
    #[arg(long, default_value = "0")]
    seed: u64,
    /// A safetensors file for each model, with its inputs and any expected outputs under their names
    #[arg(long, value_name = "FILE", num_args = 1.., conflicts_with_all = ["dim", "seed"])]
    values: Vec<PathBuf>,
    /// Fail if an output differs by more than this times its reference's largest magnitude
    #[arg(long, default_value = "1e-3", value_parser = tolerance)]
    tolerance: f64,
    /// Fail if a model launches no tile kernel
    #[arg(long)]
    require_tile_kernels: bool,
    /// Leave out stock Burn, whose first run of a model can tune for minutes
    #[arg(long)]
    no_stock: bool,
    /// Timed rounds of each side
    #[arg(long, default_value = "9")]
    rounds: NonZeroUsize,
    /// Also print what ran where, and why
    #[arg(long)]
    report: bool,
    /// Print a line of JSON for each model, in place of text
    #[arg(long, conflicts_with = "report")]
    json: bool,
}

fn dimension(text: &str) -> Result<(String, usize)> {
    let (name, size) = text.rsplit_once('=').context("it is not NAME=SIZE")?;
    Ok((name.into(), size.parse::<NonZeroUsize>()?.get()))
}

fn tolerance(text: &str) -> Result<f64> {
    let tolerance: f64 = text.parse()?;
    ensure!(tolerance.is_finite() && tolerance >= 0.0, "it is neither 0 nor a positive number");
    Ok(tolerance)
}

struct Model {
    file: PathBuf,
    interface: Interface,
    sample: Sample,
}

fn main() -> ExitCode {
    env_logger::init();
    exit_code(run(&Arguments::parse()))
}

fn run(arguments: &Arguments) -> Result<()> {
    let cache = std::env::var_os("BURN_TILE_CACHE").context("run this example through scripts/onnx.sh")?;
    let (cache, models) = (std::path::absolute(cache)?.join("onnx"), open(arguments)?);
    fs::create_dir_all(&cache)?;
    // Runs share the generated files and the worker's path.
    let lock = File::create(cache.join("lock"))?;
    if lock.try_lock().is_err() {
        eprintln!("waiting for another run of this example");
        lock.lock()?;
    }

    let imported = models.iter().map(|Model { file, interface, .. }| {
        let imported = import::import(file, &cache).with_context(|| format!("cannot use {}", file.display()))?;
        eprintln!("generated {}", imported.source.display());
        Ok((interface, imported))
    });
    let program = compile::build_worker(&imported.collect::<Result<Vec<_>>>()?, &cache)?;

    let mut faults = Vec::new();
    for (nth, Model { file, interface, sample }) in models.iter().enumerate() {
        let mut workers = vec![Worker::plugin(&program, &cache)?];
        if !arguments.no_stock {
            eprintln!("running {}. The first time, stock Burn can tune for minutes; see --no-stock", file.display());
            workers.push(Worker::stock(&program, &cache)?);
        }
        let measured = measure(&mut workers, nth, &interface.outputs, sample, arguments.rounds.get())
            .with_context(|| format!("cannot run {}", file.display()))?;
        match (arguments.json, arguments.report) {
            (true, _) => println!("{}", serde_json::to_string(&measured)?),
            (false, false) => println!("model: {}\n{measured}\n", file.display()),
            (false, true) => println!("model: {}\n{measured}\n\n{}\n", file.display(), measured.plugin.profile.report),
        }
        faults.extend(fault(arguments, &measured).map(|it| format!("{}: {it}", file.display())));
    }
    ensure!(faults.is_empty(), "{}", faults.join("; "));
    Ok(())
}

/// Checks every file and flag before anything is compiled.
fn open(arguments: &Arguments) -> Result<Vec<Model>> {
    let (mut files, mut dimensions) = (arguments.files.clone(), Dimensions::new());
    if files.is_empty() {
        files.push(hub::fetch(DEFAULT_MODEL[0], DEFAULT_MODEL[1])?);
        dimensions.extend(DEFAULT_DIMENSIONS.map(|(name, size)| (name.into(), size)));
    }
    dimensions.extend(arguments.dim.iter().cloned());
    let (given, needed) = (arguments.values.len(), files.len());
    ensure!(
        given == 0 || given == needed,
        "--values takes a file for each model, which makes {needed} and not {given}"
    );

    let refusal = |file: &PathBuf| format!("cannot use {}", file.display());
    let interfaces = files.iter().map(|file| Interface::read(file).with_context(|| refusal(file)));
    let interfaces = interfaces.collect::<Result<Vec<_>>>()?;
    if let Some((name, _)) = arguments.dim.iter().find(|dim| !interfaces.iter().any(|it| it.has_dimension(&dim.0))) {
        bail!("--dim: no input has a dynamic dimension named {name}");
    }
    let models = files.into_iter().zip(interfaces).enumerate().map(|(nth, (file, interface))| {
        let sample = match arguments.values.get(nth) {
            Some(values) => Sample::read(&interface, values).with_context(|| refusal(values))?,
            None => Sample::random(&interface, &dimensions, arguments.seed).with_context(|| refusal(&file))?,
        };
        Ok(Model { file, interface, sample })
    });
    models.collect()
}

fn fault(arguments: &Arguments, measured: &Measured) -> Option<String> {
    if let Some((reference, it)) = measured.differences().find(|it| !it.1.is_within(arguments.tolerance)) {
        return Some(format!("{} is {:.1e} from {reference}, which is past --tolerance", it.output, it.largest));
    }
    (arguments.require_tile_kernels && measured.plugin.profile.tile_launches == 0).then(|| "no tile kernel ran".into())
}
