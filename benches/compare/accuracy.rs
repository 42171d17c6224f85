//! The worst cell's error against f64, for each type and merge, beside stock Burn's.

use anyhow::{Result, ensure};
use burn::prelude::*;
use burn_tile::{Plan, ops};
use serde::{Deserialize, Serialize};

use crate::shapes::Precision;
use crate::table::Table;
use crate::worker::{Request, Worker};

/// A product's result is this many cells a side, and a reduction's this many cells.
const SIDE: usize = 16;
const MERGES: [&str; 4] = ["whole", "atomic:16", "workspace:16", "stream-k:16"];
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

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Sum {
    Product,
    /// A reduction whose terms are neighbours in memory.
    Rows,
    Columns,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Case {
    sum: Sum,
    precision: Precision,
    k: usize,
    /// Terms of one sign, whose roundings grow with the sum, in place of zero-mean ones.
    positive: bool,
}

pub fn run(options: &Options, table: &mut Table) -> Result<()> {
    let mut stock = Worker::warm(&[("BURN_TILE", "off")])?;
    let tile = |mode, determinism| {
        Worker::cold(&[("BURN_TILE", mode), ("BURN_TILE_TUNE", "off"), ("BURN_TILE_DETERMINISM", determinism)])
    };
    let mut modes = [tile("auto", "off")?, tile("force", "repeatable")?, tile("force", "batch-invariant")?];
    let mut columns = vec![("sum", 7), ("dtype", 5), ("k", 7), ("terms", 9), ("stock_error", 11)];
    columns.extend(["default", "repeatable", "batch-invariant"].into_iter().chain(MERGES).map(|it| (it, it.len())));
    table.begin(&stock.identity()?.name, &columns)?;

    let mut worst: f64 = 0.0;
    for case in cases(options) {
        let Some(theirs) = stock.ask::<Option<f64>>(&Request::Accuracy(case, None))? else { continue };
        let mut errors: Vec<Option<f64>> = Vec::new();
        for worker in &mut modes {
            errors.push(worker.ask(&Request::Accuracy(case, None))?);
        }
        for merge in MERGES {
            errors.push(modes[0].ask(&Request::Accuracy(case, Some(merge.into())))?);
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

impl Case {
    /// The worst cell's distance from f64, over the largest cell. With a `merge`, the model's best kernel is
    /// pinned to it. `None` where the device lacks the type or the merge, or the sum takes no pinned plan.
    pub fn error(self, merge: Option<&str>, device: &Device) -> Result<Option<f64>> {
        let Self { sum, precision, k, .. } = self;
        if precision.check(device).is_err() || (merge.is_some() && sum != Sum::Product) {
            return Ok(None);
        }
        let (terms, x) = self.operand(1, device);
        // Term `at` of a cell lies at `at * along`, and the cell's first at `cell * across`.
        let line = |cell: usize| {
            let (along, across) = if sum == Sum::Columns { (SIDE, 1) } else { (1, k) };
            terms[cell * across..].iter().step_by(along).take(k)
        };
        let (exact, result): (Vec<f64>, _) = match sum {
            Sum::Rows => ((0..SIDE).map(|cell| line(cell).sum()).collect(), x.reshape([SIDE, k]).sum_dim(1)),
            Sum::Columns => ((0..SIDE).map(|cell| line(cell).sum()).collect(), x.reshape([k, SIDE]).sum_dim(0)),
            Sum::Product => {
                let (factors, y) = self.operand(2, device);
                let column = |cell: usize| factors[cell % SIDE..].iter().step_by(SIDE);
                let cell = |cell: usize| line(cell / SIDE).zip(column(cell)).map(|(a, b)| a * b).sum();
                let Some(product) = multiply(x.reshape([SIDE, k]), y.reshape([k, SIDE]), merge)? else {
                    return Ok(None);
                };
                ((0..SIDE * SIDE).map(cell).collect(), product)
            }
        };
        let actual = result.try_into_data()?;
        let distances = actual.iter::<f64>().zip(&exact).map(|(actual, exact)| (actual - exact).abs());
        let worst = distances.map(|it| if it.is_finite() { it } else { f64::from(f32::MAX) }).fold(0.0, f64::max);
        Ok(Some(worst / exact.iter().fold(0.0, |most: f64, it| most.max(it.abs()))))
    }

    /// The same values on the host and on the device, small enough for a sum of a million to fit f16.
    fn operand(self, seed: u64, device: &Device) -> (Vec<f64>, Tensor<1>) {
        let (mut random, least) = (fastrand::Rng::with_seed(seed), if self.positive { 0.0 } else { -1.0 });
        let values: Vec<f32> = (0..SIDE * self.k).map(|_| (least + (1.0 - least) * random.f32()) / 10.0).collect();
        let data = TensorData::new(values, [SIDE * self.k]).convert_dtype(self.precision.dtype());
        (data.iter().collect(), Tensor::from_data(data, (device, self.precision.dtype())))
    }
}

fn multiply(lhs: Tensor<2>, rhs: Tensor<2>, merge: Option<&str>) -> Result<Option<Tensor<2>>> {
    let Some(merge) = merge else { return Ok(Some(lhs.matmul(rhs))) };
    let plans = ops::matmul_plans(&lhs, &rhs)?;
    let texts = plans.iter().map(|it| it.plan.to_string());
    let mut kernels = texts.filter(|it| !it.contains("tma")).filter_map(|it| Some(it.rsplit_once(' ')?.0.to_string()));
    let Some(kernel) = kernels.next() else { return Ok(None) };
    match ops::matmul_with(lhs, rhs, format!("{kernel} {merge}").parse::<Plan>()?) {
        Err(burn_tile::Error::Plan { .. }) => Ok(None),
        other => Ok(Some(other?)),
    }
}
