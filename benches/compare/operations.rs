//! Reductions, fused ops, attention, convolutions and whole training steps, beside stock Burn.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use burn_tile_examples::shapes::Precision;

use crate::measure::Request;
use crate::measure::call::Loaded;
use crate::measure::roofline::Ceilings;
use crate::measure::workload::Workload;
use crate::suites::{Suite, suites};
use crate::table::{Table, geometric_mean, milliseconds};
use crate::worker::{Worker, interleave};

#[derive(clap::Parser)]
pub struct Options {
    /// BURN_TILE_TUNE for the plugin's side
    #[arg(long, default_value = "lazy", value_parser = ["lazy", "full", "off"])]
    tune: String,
    /// Only these suites
    #[arg(long, value_delimiter = ',', value_parser = suites(1).iter().map(|it| it.name).collect::<Vec<_>>())]
    suite: Vec<String>,
}

pub fn run(options: &Options, table: &mut Table) -> Result<()> {
    let mut stock = Worker::warm(&[("BURN_TILE", "off")])?;
    let plugin = || Worker::cold(&[("BURN_TILE", "auto"), ("BURN_TILE_TUNE", &options.tune)]);
    let (mut tile, mut second) = (plugin()?, None);
    let device = stock.identity()?;
    let ceilings: Option<Ceilings> = stock.ask(&Request::Ceilings(Precision::F32))?;
    let columns = [
        ("suite", 18),
        ("problem", 46),
        ("base_ms", 9),
        ("tile_ms", 9),
        ("speedup", 7),
        ("bandwidth_%", 11),
        ("base_extra_kib", 14),
        ("tile_extra_kib", 14),
        ("launches", 10),
        ("difference", 10),
    ];
    table.begin(&device.name, &columns)?;
    let mut speedups: BTreeMap<&str, Vec<f64>> = BTreeMap::new();
    let wanted = |suite: &Suite| options.suite.is_empty() || options.suite.iter().any(|name| name == suite.name);
    for Suite { name, fused, workloads, own_baseline } in
        suites(if device.is_gpu { 16 } else { 1 }).into_iter().filter(wanted)
    {
        let base = match (own_baseline, &mut second) {
            (None, _) => &mut stock,
            (Some(_), Some(worker)) => worker,
            (Some(_), vacant) => vacant.insert(plugin()?),
        };
        for workload in workloads {
            let baseline = own_baseline.map_or(workload, |it| it(workload));
            let theirs: Loaded = base.ask(&Request::Load(baseline, own_baseline.is_some()))?;
            let ours: Loaded = tile.ask(&Request::Load(workload, fused))?;
            // No wrong kernel is ever timed. The bound admits tf32.
            let is_dense = matches!((own_baseline, workload), (Some(_), Workload::Experts(_)));
            let difference = (!is_dense).then(|| theirs.difference(&ours));
            ensure!(difference.is_none_or(|it| it < 5e-3), "{workload} differs from its baseline by {difference:?}");

            let times = interleave(2, |side| [&mut *base, &mut tile][side].ask(&Request::TimeLoaded))?;
            speedups.entry(name).or_default().push(times[0] / times[1]);
            let floor = ceilings.as_ref().zip(workload.bytes()).map(|(it, bytes)| bytes as f64 / it.bytes_per_second);
            if own_baseline.is_none() {
                table.plot(format!("{name}: {workload}"), times[0] / times[1])?;
            }
            table.push(vec![
                name.into(),
                workload.to_string(),
                milliseconds(times[0]),
                milliseconds(times[1]),
                format!("{:.2}", times[0] / times[1]),
                floor.map(|floor| format!("{:.0}", 100.0 * floor / times[1])).unwrap_or_default(),
                (theirs.extra_bytes >> 10).to_string(),
                (ours.extra_bytes >> 10).to_string(),
                format!("{}>{}", theirs.launches, ours.launches),
                difference.map(|it| format!("{it:.0e}")).unwrap_or_default(),
            ])?;
        }
    }
    for (suite, ratios) in &speedups {
        let worst = ratios.iter().copied().fold(f64::INFINITY, f64::min);
        println!("{suite}: {:.2}x its baseline (geometric mean), worst row {worst:.2}x", geometric_mean(ratios));
    }
    Ok(())
}
