use std::collections::BTreeMap;

use anyhow::Result;
use burn_tile_examples::shapes::{Precision, Problem};

use crate::measure::Request;
use crate::measure::product::{Case, Scaling};
use crate::measure::roofline::Ceilings;
use crate::pool::{Pace, Pool};
use crate::table::{Table, geometric_mean, milliseconds};
use crate::worker::{Worker, medians};

#[derive(clap::Parser)]
pub struct Options {
    /// The operands' types
    #[arg(long, value_enum, value_delimiter = ',', default_value = "f32")]
    dtype: Vec<Precision>,
    /// Quantize both operands to E4M3, and give the result in --dtype
    #[arg(long, value_enum, value_name = "SCALES")]
    fp8: Option<Scaling>,
    /// BURN_TILE for the plugin's side
    #[arg(long, default_value = "auto", value_parser = ["auto", "force"])]
    mode: String,
    /// BURN_TILE_TUNE for the plugin's side
    #[arg(long, default_value = "full", value_parser = ["lazy", "full", "off"])]
    tune: String,
    /// Only the rows of this suite
    #[arg(long)]
    suite: Option<String>,
    /// Leave out the runs with bias and GELU
    #[arg(long)]
    bare: bool,
    /// Time replayed graphs, which leaves the host out
    #[arg(long)]
    replay: bool,
    /// Leave out stock Burn, and its long tuning
    #[arg(long)]
    no_stock: bool,
    #[command(flatten)]
    pace: Pace,
}

const REPLAY_SECONDS: f64 = 0.01;

impl Options {
    fn cases(&self, problems: &[Problem], scale: &str) -> Vec<Case> {
        let wanted = |it: &&Problem| self.suite.as_ref().is_none_or(|suite| *suite == it.suite);
        let mut cases = Vec::new();
        for &precision in &self.dtype {
            for problem in crate::of_scale(problems, scale).filter(wanted) {
                let epilogues = [false, true].into_iter().take(if self.bare { 1 } else { 2 });
                cases.extend(epilogues.map(|epilogue| Case {
                    problem: problem.clone(),
                    precision,
                    epilogue,
                    fp8: self.fp8,
                }));
            }
        }
        cases
    }
}

pub fn run(options: &Options, problems: &[Problem], table: &mut Table) -> Result<()> {
    let spawn_stock = || Worker::warm(&[("BURN_TILE", "off")]);
    // Stored choices from an earlier run would stand in for the model's picks.
    let spawn = if options.tune == "full" { Worker::warm } else { Worker::cold };
    let spawn_tile = || spawn(&[("BURN_TILE", &options.mode), ("BURN_TILE_TUNE", &options.tune)]);
    let mut probe = spawn_stock()?;
    let device = probe.identity()?;
    let ceilings = options.dtype.iter().map(|it| probe.ask(&Request::Ceilings(*it)));
    let ceilings: Vec<Option<Ceilings>> = ceilings.collect::<Result<_>>()?;

    let cases = options.cases(problems, device.scale());
    let first_calls = |runs: bool| Vec::from_iter(cases.iter().map(|it| runs.then(|| Request::Prepare(it.clone()))));
    let mut stock = Pool::warmed(&options.pace, spawn_stock, &first_calls(!options.no_stock))?;
    let mut tile = Pool::warmed(&options.pace, spawn_tile, &first_calls(true))?;
    let columns = [
        ("suite", 7),
        ("problem", 20),
        ("dtype", 5),
        ("epilogue", 9),
        ("stock_ms", 9),
        ("tile_ms", 9),
        ("speedup", 7),
        ("roofline_%", 10),
        ("stock_extra_kib", 15),
        ("tile_extra_kib", 14),
        ("stock_error", 11),
        ("tile_error", 10),
        ("plan", 0),
    ];
    table.begin(&device.name, &columns)?;
    let time = if options.replay { Request::Replay(None, REPLAY_SECONDS) } else { Request::Time(None) };
    let mut speedups: BTreeMap<String, Vec<f64>> = BTreeMap::new();

    for (row, case @ Case { problem, precision, epilogue, .. }) in cases.iter().enumerate() {
        let (dtype, name) = (precision.dtype().name(), if *epilogue { "bias+gelu" } else { "none" });
        let mut sides =
            Vec::from_iter([tile.of_row(row)].into_iter().chain((!options.no_stock).then(|| stock.of_row(row))));
        let prepared = sides.iter_mut().map(|it| it.prepare(case)).collect::<Result<Vec<_>>>()?;
        let times = medians(sides.len(), options.pace.rounds.get(), |side| sides[side].ask(&time))?;
        sides.into_iter().try_for_each(|it| it.ask::<()>(&Request::Release))?;

        let (ours, theirs, speedup) = (&prepared[0], prepared.get(1), times.get(1).map(|theirs| theirs / times[0]));
        if let Some(speedup) = speedup {
            speedups.entry(format!("{} {dtype}, epilogue {name}", problem.suite)).or_default().push(speedup);
            table.plot(format!("{problem} {dtype}{}", if *epilogue { ", with GELU" } else { "" }), speedup)?;
        }
        let ceilings = options.dtype.iter().zip(&ceilings).find(|it| it.0 == precision).and_then(|it| it.1.as_ref());
        table.push(vec![
            problem.suite.clone(),
            problem.to_string(),
            dtype.into(),
            name.into(),
            times.get(1).copied().map(milliseconds).unwrap_or_default(),
            milliseconds(times[0]),
            speedup.map(|it| format!("{it:.2}")).unwrap_or_default(),
            ceilings.map(|it| format!("{:.0}", 100.0 * it.floor_seconds(case) / times[0])).unwrap_or_default(),
            theirs.map(|it| (it.extra_bytes >> 10).to_string()).unwrap_or_default(),
            (ours.extra_bytes >> 10).to_string(),
            theirs.map(|it| format!("{:.1e}", it.error)).unwrap_or_default(),
            format!("{:.1e}", ours.error),
            ours.plan.map_or("Burn's kernel".into(), |plan| plan.to_string()),
        ])?;
    }
    for (group, ratios) in &speedups {
        let worst = ratios.iter().copied().fold(f64::INFINITY, f64::min);
        println!("{group}: {:.2}x stock Burn (geometric mean), worst row {worst:.2}x", geometric_mean(ratios));
    }
    for (precision, it) in options.dtype.iter().zip(&ceilings).filter_map(|(dtype, it)| Some((dtype, it.as_ref()?))) {
        let (dtype, bandwidth, rate) = (precision.dtype().name(), it.bytes_per_second / 1e9, it.flops / 1e9);
        println!("{dtype} ceilings: {bandwidth:.1} GB/s, {rate:.1} GFLOP/s");
    }
    Ok(())
}
