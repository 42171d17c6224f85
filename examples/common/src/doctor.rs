//! One page about a device, to paste into a bug report. It fails if any value is wrong.

use std::io::Write;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use burn::prelude::*;
use burn_tile::{Config, Mode};
use clap::Parser;

use crate::cells;
use crate::shapes::{Precision, Problem};

/// Describes the device, runs its self-checks, and runs a dozen products beside stock Burn.
#[derive(Parser)]
pub struct Arguments {
    /// After this long, stock Burn is left out, since it tunes itself for each product. Ours are still checked
    #[arg(long, default_value_t = 80)]
    seconds: u64,
}

/// Long sums, few rows, ordinary sizes and ragged ones.
const ON_GPU: [&str; 6] =
    ["64x64x262144", "1x4096x14336", "4096x4096x4096", "16x4096x4096", "256x768x50257", "1023x517x2049"];
const ON_CPU: [&str; 6] = ["64x64x16384", "1x768x3072", "256x256x256", "16x512x512", "31x65x5027", "511x257x129"];

type Product = fn(Tensor<2>, Tensor<2>) -> Tensor<2>;

/// The plugin is not installed, so Burn's own product is stock, and `tile_product` runs beside it.
pub fn examine(arguments: &Arguments, page: &mut impl Write, tile_product: Product) -> Result<()> {
    ensure!(Config::from_env()?.mode != Mode::Off, "BURN_TILE=off leaves nothing to examine");
    let (start, device) = (Instant::now(), Device::default());
    let diagnosis = burn_tile::diagnose(&device)?;
    writeln!(
        page,
        "{diagnosis}\n\n{:22} {:>10} {:>8} {:>10} {:>8} {:>6}  plan",
        "product", "tile ms", "error", "stock ms", "error", "speed"
    )?;
    let mut wrong = diagnosis.checks().iter().filter(|(_, outcome)| outcome.is_err()).count();

    for shape in if crate::devices::is_gpu(&device) { ON_GPU } else { ON_CPU } {
        for precision in [Precision::F32, Precision::F16].into_iter().filter(|it| it.check(&device).is_ok()) {
            let (lhs, rhs) = shape.parse::<Problem>()?.operands(precision, &device);
            let (expected, dtype) = (cells::expected(lhs.clone(), rhs.clone()), precision.dtype());
            let mut run = |product: Product| -> Result<(f64, String)> {
                let error = cells::worst_error(product(lhs.clone(), rhs.clone()), &expected);
                let is_wrong = error > cells::allowed_error(dtype);
                wrong += usize::from(is_wrong);
                let seconds = time(&device, || product(lhs.clone(), rhs.clone()))?;
                Ok((
                    seconds,
                    format!(
                        "{:>10.3} {:>8}",
                        seconds * 1e3,
                        if is_wrong { "WRONG".into() } else { format!("{error:.0e}") }
                    ),
                ))
            };
            let (seconds, ours) = run(tile_product)?;
            let stock = match start.elapsed() < Duration::from_secs(arguments.seconds) {
                true => run(Tensor::matmul).map(|(theirs, cells)| format!("{cells} {:>5.2}x", theirs / seconds))?,
                false => format!("{:>26}", "out of time"),
            };
            let name = format!("{} {shape}", dtype.name());
            let plan = burn_tile::report()
                .rows()
                .iter()
                .filter(|row| row.problem.starts_with(&format!("matmul {name} ")))
                .find_map(|row| row.plan);
            writeln!(page, "{name:22} {ours} {stock}  {}", plan.map_or("Burn's kernel".into(), |it| it.to_string()))?;
        }
    }
    ensure!(wrong == 0, "{wrong} of these results are wrong");
    Ok(writeln!(page, "\nEvery value is right. It took {:.0} s.", start.elapsed().as_secs_f64())?)
}

/// The best of a few batches, on operands that may stay in a cache.
fn time(device: &Device, call: impl Fn() -> Tensor<2>) -> Result<f64> {
    const BATCH: usize = 5;
    let mut best = f64::INFINITY;
    for _ in 0..3 {
        let start = Instant::now();
        let _results = [(); BATCH].map(|()| call());
        device.sync()?;
        best = best.min(start.elapsed().as_secs_f64() / BATCH as f64);
    }
    Ok(best)
}
