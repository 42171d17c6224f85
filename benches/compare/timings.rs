//! The device's time for each of a list of plans, which a cost model can be fitted to.

use std::collections::BTreeMap;
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::sync::Mutex;

use anyhow::{Context, Result};
use burn_tile::Plan;
use burn_tile_examples::cells::allowed_error;
use burn_tile_examples::shapes::{Precision, Problem};
use serde::Deserialize;

use crate::measure::product::Case;
use crate::measure::{CACHE_KERNELS, Request};
use crate::pool::share_out;
use crate::table::Table;
use crate::worker::{Caches, Worker};

/// The least of three batches of this length stands for a plan, since other workers' first calls may fall into one.
const BATCH_SECONDS: f64 = 0.002;

#[derive(clap::Args)]
pub struct Options {
    /// A table with the columns problem, dtype and plan. A problem is written as in the report, such as `64x64x4096 TN`
    list: PathBuf,
    /// Processes that compile at the same time. Only one is timed at once
    #[arg(long, default_value = "1")]
    jobs: NonZeroUsize,
}

#[derive(Deserialize)]
struct Listed {
    problem: String,
    dtype: Precision,
    plan: Plan,
}

pub fn run(options: &Options, table: &mut Table) -> Result<()> {
    let kernels = by_kernel(options).with_context(|| options.list.display().to_string())?;
    let caches = Caches::new()?;
    let spawn = |_| Worker::with(&caches, &[("BURN_TILE", "force"), ("BURN_TILE_TUNE", "off"), CACHE_KERNELS]);
    let mut workers = (0..options.jobs.get()).map(spawn).collect::<Result<Vec<_>>>()?;
    table.begin(&workers[0].identity()?.name, &[("problem", 22), ("dtype", 5), ("microseconds", 12), ("plan", 0)])?;

    let table = Mutex::new(table);
    share_out(&mut workers, &kernels, |worker, rows| {
        for (case, plan) in rows {
            let outcome: Result<f64, String> = worker.ask(&Request::Check(case.clone(), *plan))?;
            let (problem, dtype) = (case.problem.to_string(), case.precision.dtype());
            let mut table = table.lock().expect("no worker panics");
            let time = match outcome {
                Ok(error) if error <= allowed_error(dtype) => {
                    let seconds: f64 = worker.ask(&Request::Replay(Some(*plan), BATCH_SECONDS))?;
                    format!("{:.2}", 1e6 * seconds)
                }
                Ok(error) => anyhow::bail!("{problem} under `{plan}` is wrong by {error}"),
                Err(refusal) => {
                    eprintln!("{problem}: {refusal}");
                    continue;
                }
            };
            table.push(vec![problem, dtype.name().into(), time, plan.to_string()])?;
        }
        Ok(())
    })
    .map(drop)
}

/// The rows that share their compiled kernels, which one worker should take.
fn by_kernel(options: &Options) -> Result<Vec<Vec<(Case, Plan)>>> {
    let mut kernels = BTreeMap::<String, Vec<(Case, Plan)>>::new();
    for row in csv::Reader::from_path(&options.list)?.deserialize() {
        let Listed { problem, dtype: precision, plan } = row?;
        let (extents, layout) = problem.split_once(' ').unwrap_or((&problem, ""));
        let problem = Problem { layout: layout.parse()?, ..extents.parse()? };
        let kernel = format!("{precision:?} {layout} {}", plan.with_merge(burn_tile::Merge::Whole));
        kernels.entry(kernel).or_default().push((Case::bare(problem, precision), plan));
    }
    Ok(kernels.into_values().collect())
}
