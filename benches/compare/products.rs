use std::collections::BTreeMap;

use anyhow::Result;
use burn_tile_examples::shapes::{Precision, Problem};

use crate::measure::Request;
use crate::measure::product::Case;
use crate::measure::roofline::Ceilings;
use crate::table::{Table, geometric_mean, milliseconds};
use crate::worker::{Worker, interleave};

#[derive(clap::Parser)]
pub struct Options {
    /// The operands' types
    #[arg(long, value_enum, value_delimiter = ',', default_value = "f32")]
    dtype: Vec<Precision>,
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
}

pub fn run(options: &Options, problems: &[Problem], table: &mut Table) -> Result<()> {
    let mut stock = Worker::warm(&[("BURN_TILE", "off")])?;
    // Stored choices from an earlier run would stand in for the model's picks.
    let spawn = if options.tune == "full" { Worker::warm } else { Worker::cold };
    let mut tile = spawn(&[("BURN_TILE", &options.mode), ("BURN_TILE_TUNE", &options.tune)])?;
    let device = stock.identity()?;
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
    let mut speedups: BTreeMap<String, Vec<f64>> = BTreeMap::new();
    let mut notes = Vec::new();

    for &precision in &options.dtype {
        let dtype = precision.dtype().name();
        let ceilings: Option<Ceilings> = stock.ask(&Request::Ceilings(precision))?;
        notes.extend(ceilings.as_ref().map(|it| {
            format!("{dtype} ceilings: {:.1} GB/s, {:.1} GFLOP/s", it.bytes_per_second / 1e9, it.flops / 1e9)
        }));
        let wanted = |it: &&Problem| options.suite.as_ref().is_none_or(|suite| *suite == it.suite);
        for problem in crate::of_scale(problems, device.scale()).filter(wanted) {
            for (epilogue, name) in
                [(false, "none"), (true, "bias+gelu")].into_iter().take(if options.bare { 1 } else { 2 })
            {
                let case = Case { problem: problem.clone(), precision, epilogue };
                let (theirs, ours) = (stock.prepare(&case)?, tile.prepare(&case)?);
                let times = interleave(2, |side| [&mut stock, &mut tile][side].ask(&Request::Time(None)))?;
                let speedup = times[0] / times[1];
                speedups.entry(format!("{} {dtype}, epilogue {name}", problem.suite)).or_default().push(speedup);
                table.plot(format!("{problem} {dtype}{}", if epilogue { ", with GELU" } else { "" }), speedup)?;
                table.push(vec![
                    problem.suite.clone(),
                    problem.to_string(),
                    dtype.into(),
                    name.into(),
                    milliseconds(times[0]),
                    milliseconds(times[1]),
                    format!("{speedup:.2}"),
                    ceilings
                        .as_ref()
                        .map(|it| format!("{:.0}", 100.0 * it.floor_seconds(&case) / times[1]))
                        .unwrap_or_default(),
                    (theirs.extra_bytes >> 10).to_string(),
                    (ours.extra_bytes >> 10).to_string(),
                    format!("{:.1e}", theirs.error),
                    format!("{:.1e}", ours.error),
                    ours.plan.map_or("Burn's kernel".into(), |plan| plan.to_string()),
                ])?;
            }
        }
    }
    for (group, ratios) in &speedups {
        let worst = ratios.iter().copied().fold(f64::INFINITY, f64::min);
        println!("{group}: {:.2}x stock Burn (geometric mean), worst row {worst:.2}x", geometric_mean(ratios));
    }
    notes.iter().for_each(|note| println!("{note}"));
    Ok(())
}
