//! Time and memory at ten times a problem's K, batch or row count.

use anyhow::Result;

use crate::measure::Request;
use crate::measure::call::Loaded;
use crate::measure::convolution::{Layer, Pass};
use crate::measure::workload::{Reduction, RowOp, Workload};
use crate::table::{Table, milliseconds};
use crate::worker::{Worker, interleave};

/// What grows, and the workload at a multiple of its usual size.
type Growth = (&'static str, fn(usize) -> Workload);

const GROWTHS: [Growth; 10] = [
    ("K", |times| Workload::Product([1, 64, 64, times * 16_384])),
    ("rows", |times| Workload::Product([1, times * 1024, 256, 256])),
    ("batch", |times| Workload::Product([times * 64, 64, 64, 64])),
    ("K", |times| Workload::Reduce(Reduction::Sum, [times * 32_768, 64], Some(0))),
    ("rows", |times| Workload::Reduce(Reduction::Sum, [times * 2048, 1024], Some(1))),
    ("K", |times| Workload::Rows(RowOp::Softmax, [16, times * 50_000])),
    ("rows", |times| Workload::Rows(RowOp::LayerNorm, [times * 1024, 768])),
    ("rows", |times| Workload::Head([times * 64, 64, 50_257])),
    ("batch", |times| Workload::Convolve(Layer::resnet(false)[1].with_images(times * 2), Pass::Forward)),
    ("batch", |times| Workload::Convolve(Layer::resnet(false)[1].with_images(times * 2), Pass::WeightGradient)),
];

#[derive(clap::Parser)]
pub struct Options {
    /// Time the plans of each size first, in place of the model's picks
    #[arg(long)]
    tuned: bool,
    /// Only problems whose names start with this
    #[arg(long, default_value = "")]
    only: String,
}

pub fn run(options: &Options, table: &mut Table) -> Result<()> {
    let (mode, tune) = if options.tuned { ("force", "full") } else { ("auto", "off") };
    let spawn = || Worker::cold(&[("BURN_TILE", mode), ("BURN_TILE_TUNE", tune)]);
    let mut workers = [spawn()?, spawn()?];
    let columns = [
        ("usual problem", 46),
        ("grows", 5),
        ("usual_ms", 9),
        ("time_ratio", 10),
        ("extra_kib", 9),
        ("tenfold_extra_kib", 17),
    ];
    table.begin(&workers[0].identity()?.name, &columns)?;
    for (grows, workload) in GROWTHS.into_iter().filter(|it| it.1(1).to_string().starts_with(&options.only)) {
        let usual: Loaded = workers[0].ask(&Request::Load(workload(1), true))?;
        let tenfold: Loaded = workers[1].ask(&Request::Load(workload(10), true))?;
        let times = interleave(2, |side| workers[side].ask(&Request::TimeLoaded))?;
        table.push(vec![
            workload(1).to_string(),
            grows.into(),
            milliseconds(times[0]),
            format!("{:.1}", times[1] / times[0]),
            (usual.extra_bytes >> 10).to_string(),
            (tenfold.extra_bytes >> 10).to_string(),
        ])?;
    }
    Ok(())
}
