//! The worst cell's error against f64, for each type and merge, beside stock Burn's.

use anyhow::{Result, ensure};
use burn_tile::Merge;
use burn_tile_examples::shapes::Precision;

use crate::measure::Request;
use crate::measure::accuracy::{Case, Sum};
use crate::table::Table;
use crate::worker::Worker;

const MERGES: [(&str, Merge); 4] = [
    ("whole", Merge::Whole),
    ("atomic:16", Merge::Atomic(16)),
    ("workspace:16", Merge::Workspace(16)),
    ("stream-k:16", Merge::StreamK(16)),
];
/// The most that an error may be, as a multiple of stock Burn's.
const ALLOWED: f64 = 2.0;

#[derive(clap::Parser)]
pub struct Options {
    /// Only these types, of those that the device has
    #[arg(long, value_delimiter = ',', default_value = "f32,f16,bf16")]
    dtype: Vec<Precision>,
    /// The numbers of terms in a sum
    #[arg(long, value_delimiter = ',', default_value = "1000,30000,1000000")]
    k: Vec<std::num::NonZeroUsize>,
}

pub fn run(options: &Options, table: &mut Table) -> Result<()> {
    let mut stock = Worker::warm(&[("BURN_TILE", "off")])?;
    let tile = |mode, determinism| {
        Worker::cold(&[("BURN_TILE", mode), ("BURN_TILE_TUNE", "off"), ("BURN_TILE_DETERMINISM", determinism)])
    };
    let mut modes = [tile("auto", "off")?, tile("force", "repeatable")?, tile("force", "batch-invariant")?];
    let mut columns = vec![("sum", 7), ("dtype", 5), ("k", 7), ("terms", 9), ("stock_error", 11)];
    columns.extend(
        ["default", "repeatable", "batch-invariant"].into_iter().chain(MERGES.map(|it| it.0)).map(|it| (it, it.len())),
    );
    table.begin(&stock.identity()?.name, &columns)?;

    let mut worst: f64 = 0.0;
    for case in cases(options) {
        let Some(theirs) = stock.ask::<Option<f64>>(&Request::Accuracy(case, None))? else { continue };
        let mut errors: Vec<Option<f64>> = Vec::new();
        for worker in &mut modes {
            errors.push(worker.ask(&Request::Accuracy(case, None))?);
        }
        for (_, merge) in MERGES {
            errors.push(modes[0].ask(&Request::Accuracy(case, Some(merge)))?);
        }
        let ratios = errors.iter().map(|error| error.map(|ours| ours / theirs));
        worst = ratios.clone().flatten().fold(worst, f64::max);
        let Case { sum, precision, k, positive } = case;
        let terms = if positive { "positive" } else { "zero-mean" };
        let row =
            [format!("{sum:?}"), precision.dtype().name().into(), k.to_string(), terms.into(), format!("{theirs:.1e}")];
        table.push(
            row.into_iter().chain(ratios.map(|it| it.map(|it| format!("{it:.2}")).unwrap_or_default())).collect(),
        )?;
    }
    println!("the worst error is {worst:.2} times stock Burn's");
    ensure!(worst <= ALLOWED, "an error is more than {ALLOWED} times stock Burn's");
    Ok(())
}

fn cases(options: &Options) -> Vec<Case> {
    let mut cases = Vec::new();
    for &precision in &options.dtype {
        for sum in [Sum::Product, Sum::Rows, Sum::Columns] {
            for k in &options.k {
                cases.extend([false, true].map(|positive| Case { sum, precision, k: k.get(), positive }));
            }
        }
    }
    cases
}
