//! Reductions, fused ops, attention, convolutions and whole training steps, beside stock Burn.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};

use crate::measure::Request;
use crate::measure::attention::Problem;
use crate::measure::call::Loaded;
use crate::measure::convolution::{Layer, Pass};
use crate::measure::roofline::Ceilings;
use crate::measure::workload::{Reduction, RowOp, Workload};
use crate::shapes::Precision;
use crate::table::{Table, geometric_mean, milliseconds};
use crate::worker::{Worker, interleave};

#[derive(clap::Parser)]
pub struct Options {
    /// BURN_TILE_TUNE for the plugin's side
    #[arg(long, default_value = "lazy", value_parser = ["lazy", "full", "off"])]
    tune: String,
    /// Only these suites
    #[arg(long, value_delimiter = ',', value_parser = suites(1).map(|it| it.name))]
    suite: Vec<String>,
}

struct Suite {
    name: &'static str,
    /// Whether the plugin's side calls `burn-tile`'s own functions, or runs the stock code under `install`.
    fused: bool,
    workloads: Vec<Workload>,
}

/// A GPU gets `scale` times the rows.
fn suites(scale: usize) -> [Suite; 15] {
    use Reduction::*;
    let reduce = |reduction, rows: usize, columns, dim| Workload::Reduce(reduction, [scale * rows, columns], dim);
    let tall = vec![
        reduce(Sum, 65_536, 64, Some(0)),
        reduce(Sum, 500_000, 8, Some(0)),
        reduce(Mean, 8192, 768, Some(0)),
        reduce(Max, 100_003, 30, Some(0)),
        reduce(Argmax, 65_536, 64, Some(0)),
        reduce(Sum, 2048, 2048, None),
        reduce(Max, 2048, 2048, None),
        reduce(Argmax, 2048, 2048, None),
        reduce(Norm, 2048, 2048, None),
    ];
    let other = vec![
        reduce(Sum, 4096, 1024, Some(1)),
        reduce(Max, 65_536, 64, Some(1)),
        reduce(Argmax, 64, 50_257, Some(1)),
        reduce(Norm, 4096, 768, Some(1)),
        Workload::Reduce(Sum, [4, scale << 20], Some(0)),
    ];
    let rows: Vec<Workload> = [
        (RowOp::Softmax, 16_384, 64),
        (RowOp::Softmax, 1024, 1024),
        (RowOp::Softmax, 4, 250_001),
        (RowOp::LogSoftmax, 1024, 1024),
        (RowOp::LayerNorm, 16_384, 64),
        (RowOp::LayerNorm, 2048, 768),
        (RowOp::RmsNorm, 2048, 768),
        (RowOp::CrossEntropy, 32, 50_257),
    ]
    .map(|(operation, rows, columns)| Workload::Rows(operation, [scale * rows, columns]))
    .into();
    let heads = [64, 640].map(|tokens| Workload::Head([scale * tokens, if scale == 1 { 64 } else { 768 }, 50_257]));
    let (resnet, others) = (Layer::resnet(scale > 1), Layer::others(scale > 1));
    let passes = |layers: &[Layer], passes: &[Pass]| {
        passes.iter().flat_map(|pass| layers.iter().map(|layer| Workload::Convolve(*layer, *pass))).collect()
    };
    let attending =
        |problems: fn(bool) -> Vec<Problem>| problems(scale > 1).into_iter().map(Workload::Attend).collect();
    let suite = |name, fused, workloads| Suite { name, fused, workloads };
    [
        suite("tall", false, tall),
        suite("short", false, other),
        suite("rows-drop-in", false, rows.clone()),
        suite("rows-fused", true, rows),
        suite("head", true, heads.into()),
        suite("attn-decode", false, attending(Problem::decoding)),
        suite("attn-prompt", false, attending(Problem::prompts)),
        suite("attn-train", true, attending(Problem::training)),
        suite("step-drop-in", false, vec![Workload::GptStep]),
        suite("step-fused", true, vec![Workload::GptStep]),
        suite("conv-weight", false, passes(&resnet, &[Pass::WeightGradient])),
        suite("conv-forward", false, passes(&resnet, &[Pass::Forward])),
        suite("conv-input", false, passes(&resnet, &[Pass::InputGradient])),
        suite("conv-others", false, passes(&others, &[Pass::WeightGradient, Pass::Forward, Pass::InputGradient])),
        suite("step-cnn", false, vec![Workload::CnnStep]),
    ]
}

pub fn run(options: &Options, table: &mut Table) -> Result<()> {
    let mut stock = Worker::warm(&[("BURN_TILE", "off")])?;
    let mut tile = Worker::cold(&[("BURN_TILE", "auto"), ("BURN_TILE_TUNE", &options.tune)])?;
    let device = stock.identity()?;
    let ceilings: Option<Ceilings> = stock.ask(&Request::Ceilings(Precision::F32))?;
    let columns = [
        ("suite", 12),
        ("problem", 46),
        ("stock_ms", 9),
        ("tile_ms", 9),
        ("speedup", 7),
        ("bandwidth_%", 11),
        ("stock_extra_kib", 15),
        ("tile_extra_kib", 14),
        ("difference", 10),
    ];
    table.begin(&device.name, &columns)?;
    let mut speedups: BTreeMap<&str, Vec<f64>> = BTreeMap::new();
    let wanted = |suite: &Suite| options.suite.is_empty() || options.suite.iter().any(|name| name == suite.name);
    for Suite { name, fused, workloads } in suites(if device.is_gpu { 16 } else { 1 }).into_iter().filter(wanted) {
        for workload in workloads {
            let theirs: Loaded = stock.ask(&Request::Load(workload, false))?;
            let ours: Loaded = tile.ask(&Request::Load(workload, fused))?;
            // No wrong kernel is ever timed. The bound admits tf32.
            let difference = theirs.difference(&ours);
            ensure!(difference < 5e-3, "{workload} differs from stock Burn by {difference}");

            let times = interleave(2, |side| [&mut stock, &mut tile][side].ask(&Request::TimeLoaded))?;
            speedups.entry(name).or_default().push(times[0] / times[1]);
            let floor = ceilings.as_ref().zip(workload.bytes()).map(|(it, bytes)| bytes as f64 / it.bytes_per_second);
            table.plot(format!("{name}: {workload}"), times[0] / times[1])?;
            table.push(vec![
                name.into(),
                workload.to_string(),
                milliseconds(times[0]),
                milliseconds(times[1]),
                format!("{:.2}", times[0] / times[1]),
                floor.map(|floor| format!("{:.0}", 100.0 * floor / times[1])).unwrap_or_default(),
                (theirs.extra_bytes >> 10).to_string(),
                (ours.extra_bytes >> 10).to_string(),
                format!("{difference:.0e}"),
            ])?;
        }
    }
    for (suite, ratios) in &speedups {
        let worst = ratios.iter().copied().fold(f64::INFINITY, f64::min);
        println!("{suite}: {:.2}x stock Burn (geometric mean), worst row {worst:.2}x", geometric_mean(ratios));
    }
    Ok(())
}
