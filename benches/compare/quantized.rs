//! An unmodified linear layer on quantized weights: beside stock Burn's, and beside our own on floats.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use burn_tile_examples::quantization::Bits;

use crate::measure::Request;
use crate::measure::call::Loaded;
use crate::measure::linear::{Form, Layer};
use crate::measure::workload::Workload;
use crate::table::{Table, geometric_mean, milliseconds};
use crate::worker::{Worker, interleave};

#[derive(clap::Parser)]
pub struct Options {
    /// BURN_TILE_TUNE for the plugin's sides
    #[arg(long, default_value = "lazy", value_parser = ["lazy", "full", "off"])]
    tune: String,
    /// Leave out stock Burn, whose tuning takes minutes a row on a CPU
    #[arg(long)]
    no_stock: bool,
}

pub fn run(options: &Options, table: &mut Table) -> Result<()> {
    let plugin = || Worker::cold(&[("BURN_TILE", "auto"), ("BURN_TILE_TUNE", &options.tune)]);
    let mut workers = [plugin()?, plugin()?, Worker::warm(&[("BURN_TILE", "off")])?];
    let device = workers[0].identity()?;
    let columns = [
        ("weights", 16),
        ("m", 4),
        ("k", 5),
        ("n", 5),
        ("quantized_ms", 12),
        ("f32_ms", 9),
        ("stock_ms", 9),
        ("over_f32", 8),
        ("over_stock", 10),
        ("extra_kib", 9),
        ("f32_extra_kib", 13),
    ];
    table.begin(&device.name, &columns)?;
    // Those of Llama 3 8B, or of SmolLM2-360M.
    let (width, inner) = if device.is_gpu { (4096, 14_336) } else { (960, 2560) };
    let [square, up, down] = [[width, width], [width, inner], [inner, width]];
    let problems = [(1, up), (1, down), (4, square), (16, up), (if device.is_gpu { 4096 } else { 256 }, square)];
    let mut gains: BTreeMap<(bool, &str), Vec<f64>> = BTreeMap::new();
    for (rows, weight) in problems {
        let load = |worker: &mut Worker, form| {
            worker.ask::<Loaded>(&Request::Load(Workload::Linear(Layer { rows, weight, form }), false))
        };
        let float = load(&mut workers[1], Form::Plain)?;
        for (bits, along_inputs) in [(Bits::Q4, true), (Bits::Q4, false), (Bits::Q8, true), (Bits::Q8, false)] {
            let (form, name) = (
                Form::Quantized { bits, along_inputs },
                format!("{bits} along {}", if along_inputs { "inputs" } else { "outputs" }),
            );
            let (ours, has_stock) = (load(&mut workers[0], form)?, !options.no_stock && rows <= 16);
            // No wrong kernel is ever timed. Against floats, the bound admits the rounding to codes.
            let (reference, allowed) = if has_stock { (&load(&mut workers[2], form)?, 5e-3) } else { (&float, 0.2) };
            ensure!(
                reference.difference(&ours) < allowed,
                "{rows} rows by {weight:?}, {name}, differ by {}",
                reference.difference(&ours)
            );
            let times = interleave(2 + usize::from(has_stock), |side| workers[side].ask(&Request::TimeLoaded))?;
            let ratios: Vec<f64> = times[1..].iter().map(|other| other / times[0]).collect();
            ["our f32 product", "stock Burn's"]
                .into_iter()
                .zip(&ratios)
                .for_each(|(other, ratio)| gains.entry((rows > 16, other)).or_default().push(*ratio));
            if has_stock {
                table.plot(format!("{rows} rows by {weight:?}, {name}"), ratios[1])?;
            }
            let mut row = vec![name, rows.to_string(), weight[0].to_string(), weight[1].to_string()];
            row.extend((0..3).map(|side| times.get(side).copied().map(milliseconds).unwrap_or_default()));
            row.extend((0..2).map(|side| ratios.get(side).map(|it| format!("{it:.2}")).unwrap_or_default()));
            row.extend([&ours, &float].map(|it| (it.extra_bytes >> 10).to_string()));
            table.push(row)?;
        }
    }
    for ((is_many, other), ratios) in &gains {
        println!(
            "{} rows: {:.2}x {other} (geometric mean)",
            if *is_many { "many" } else { "1 to 16" },
            geometric_mean(ratios)
        );
    }
    Ok(())
}
