//! Benchmarks beside stock Burn. One process cannot be both stock and plugin, so each side is a child.

mod accuracy;
mod decoding;
mod determinism;
mod dispatch;
mod finetuning;
mod gpt2;
mod lazy;
mod measure;
mod operations;
mod packing;
mod picks;
mod plot;
mod pool;
mod products;
mod quantized;
mod replay;
mod scaling;
mod startup;
mod suites;
mod table;
mod timings;
mod worker;

use std::path::PathBuf;

use anyhow::{Context, Result};
use burn_tile_examples::shapes::{self, Problem};
use clap::{Parser, Subcommand};
use table::Table;

#[derive(Parser)]
struct Arguments {
    #[command(subcommand)]
    benchmark: Option<Benchmark>,
    /// A list of products in place of benches/shapes.csv
    #[arg(long, global = true, value_name = "FILE")]
    shapes: Option<PathBuf>,
    /// Also write the table here
    #[arg(long, global = true, value_name = "FILE")]
    csv: Option<PathBuf>,
    /// Also draw the speed-ups over stock Burn here
    #[arg(long, global = true, value_name = "FILE")]
    svg: Option<PathBuf>,
    /// Cargo passes this to every benchmark.
    #[arg(long, global = true, hide = true)]
    bench: bool,
}

#[derive(Subcommand)]
enum Benchmark {
    /// Every product of the device's scale, bare and with bias and GELU (the default)
    Products(products::Options),
    /// Reductions, fused ops, convolutions and training steps
    Operations(operations::Options),
    /// GPT-2's first token, decoding and fine-tuning
    Gpt2(gpt2::Options),
    /// Decoding in each form of the example's Llama, in SmolLM2-135M's shape with random weights
    Decoding(decoding::Options),
    /// A step of the fine-tuning example on that model, beside the same in plain Burn
    Finetuning(finetuning::Options),
    /// Packed against unpacked weights, for 1 to 16 rows
    Packing(packing::Options),
    /// Quantized weights, beside floats and beside stock Burn's quantized product
    Quantized(quantized::Options),
    /// First calls, from empty caches and after a restart
    Startup(startup::Options),
    /// The default tuning against none, from empty caches, and how soon it replaces a slow pick
    Lazy(lazy::Options),
    /// The cost model's pick and the tuner's against a broad search
    Picks(picks::Options),
    /// The device's time for each of a list of plans
    Timings(timings::Options),
    /// Host time of a warm launch, and memory over 10,000 shapes
    Dispatch(dispatch::Options),
    /// Unmodified models of small layers under `Replay`, against their own speed without
    Replay(replay::Options),
    /// What each determinism mode costs
    Determinism,
    /// Errors against f64 for each type and merge, beside stock Burn's
    Accuracy(accuracy::Options),
    /// Time and memory at ten times the K, the batch or the rows
    Scaling(scaling::Options),
    #[command(hide = true)]
    Worker,
}

fn main() -> Result<()> {
    env_logger::init();
    let arguments = Arguments::parse();
    let problems = match &arguments.shapes {
        Some(path) => std::fs::File::open(path)
            .map_err(Into::into)
            .and_then(shapes::read_csv)
            .with_context(|| path.display().to_string())?,
        None => shapes::read_csv(&include_bytes!("../shapes.csv")[..])?,
    };
    let table = &mut Table::new(arguments.csv.as_deref(), arguments.svg)?;
    match arguments.benchmark.unwrap_or_else(|| Benchmark::Products(products::Options::parse_from([""]))) {
        Benchmark::Products(options) => products::run(&options, &problems, table),
        Benchmark::Operations(options) => operations::run(&options, table),
        Benchmark::Packing(options) => packing::run(&options, table),
        Benchmark::Quantized(options) => quantized::run(&options, table),
        Benchmark::Gpt2(options) => gpt2::run(&options, table),
        Benchmark::Decoding(options) => decoding::run(&options, table),
        Benchmark::Finetuning(options) => finetuning::run(&options, table),
        Benchmark::Startup(options) => startup::run(&options, table),
        Benchmark::Lazy(options) => lazy::run(&options, table),
        Benchmark::Picks(options) => picks::run(&options, &problems, table),
        Benchmark::Timings(options) => timings::run(&options, table),
        Benchmark::Dispatch(options) => dispatch::run(&options, table),
        Benchmark::Replay(options) => replay::run(&options, table),
        Benchmark::Determinism => determinism::run(&problems, table),
        Benchmark::Accuracy(options) => accuracy::run(&options, table),
        Benchmark::Scaling(options) => scaling::run(&options, table),
        Benchmark::Worker => measure::serve(),
    }
}

/// The problems meant for a device, and those that name no scale.
fn of_scale<'a>(problems: &'a [Problem], scale: &'a str) -> impl Iterator<Item = &'a Problem> {
    problems.iter().filter(move |it| it.scale.eq_ignore_ascii_case(scale) || it.scale.is_empty())
}
