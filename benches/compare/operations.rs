//! Reductions, fused ops, attention, convolutions and whole training steps, beside stock Burn.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use burn_tile_examples::shapes::Precision;

use crate::measure::Request;
use crate::measure::call::Loaded;
use crate::measure::roofline::Ceilings;
use crate::measure::workload::Workload;
use crate::pool::{Pace, Pool};
use crate::suites::{Suite, suites};
use crate::table::{Table, geometric_mean, milliseconds};
use crate::worker::{Worker, medians};

#[derive(clap::Parser)]
pub struct Options {
    /// BURN_TILE_TUNE for the plugin's side
    #[arg(long, default_value = "lazy", value_parser = ["lazy", "full", "off"])]
    tune: String,
    /// Only these suites
    #[arg(long, value_delimiter = ',', value_parser = suites(1).iter().map(|it| it.name).collect::<Vec<_>>())]
    suite: Vec<String>,
    #[command(flatten)]
    pace: Pace,
}

pub fn run(options: &Options, table: &mut Table) -> Result<()> {
    let spawn_stock = || Worker::warm(&[("BURN_TILE", "off")]);
    let spawn_tile = || Worker::cold(&[("BURN_TILE", "auto"), ("BURN_TILE_TUNE", &options.tune)]);
    let mut probe = spawn_stock()?;
    let device = probe.identity()?;
    let ceilings: Option<Ceilings> = probe.ask(&Request::Ceilings(Precision::F32))?;

    let mut suites = suites(if device.is_gpu { 16 } else { 1 });
    suites.retain(|suite| options.suite.is_empty() || options.suite.iter().any(|name| name == suite.name));
    let rows = Vec::from_iter(suites.iter().flat_map(|suite| suite.workloads.iter().map(move |it| (suite, *it))));
    let baselines = |is_own: bool| {
        Vec::from_iter(
            rows.iter().map(|&(suite, it)| (suite.own_baseline.is_some() == is_own).then(|| baseline(suite, it))),
        )
    };
    let loads = Vec::from_iter(rows.iter().map(|&(suite, it)| Some(Request::Load(it, suite.fused))));
    let mut stock = Pool::warmed(&options.pace, spawn_stock, &baselines(false))?;
    let mut second = Pool::warmed(&options.pace, spawn_tile, &baselines(true))?;
    let mut tile = Pool::warmed(&options.pace, spawn_tile, &loads)?;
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
    for (row, &(suite @ &Suite { name, fused, own_baseline, .. }, workload)) in rows.iter().enumerate() {
        let base = if own_baseline.is_some() { &mut second } else { &mut stock };
        let mut sides = [base.of_row(row), tile.of_row(row)];
        let theirs: Loaded = sides[0].ask(&baseline(suite, workload))?;
        let ours: Loaded = sides[1].ask(&Request::Load(workload, fused))?;
        // No wrong kernel is ever timed. The bound admits tf32.
        let is_dense = matches!((own_baseline, workload), (Some(_), Workload::Experts(_)));
        let difference = (!is_dense).then(|| theirs.difference(&ours));
        ensure!(difference.is_none_or(|it| it < 5e-3), "{workload} differs from its baseline by {difference:?}");

        let times = medians(2, options.pace.rounds.get(), |side| sides[side].ask(&Request::TimeLoaded))?;
        sides.into_iter().try_for_each(|it| it.ask::<()>(&Request::Release))?;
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
    for (suite, ratios) in &speedups {
        let worst = ratios.iter().copied().fold(f64::INFINITY, f64::min);
        println!("{suite}: {:.2}x its baseline (geometric mean), worst row {worst:.2}x", geometric_mean(ratios));
    }
    Ok(())
}

fn baseline(suite: &Suite, workload: Workload) -> Request {
    Request::Load(suite.own_baseline.map_or(workload, |it| it(workload)), suite.own_baseline.is_some())
}
