//! A linear layer at decoding's few rows: on stock Burn, on tile kernels, and with its weight packed.

use anyhow::{Result, ensure};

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
}

pub fn run(options: &Options, table: &mut Table) -> Result<()> {
    let plugin = || Worker::cold(&[("BURN_TILE", "auto"), ("BURN_TILE_TUNE", &options.tune)]);
    let mut workers = [Worker::warm(&[("BURN_TILE", "off")])?, plugin()?, plugin()?];
    let device = workers[0].identity()?;
    let columns =
        [("m", 3), ("k", 5), ("n", 5), ("stock_ms", 9), ("unpacked_ms", 11), ("packed_ms", 9), ("over_unpacked", 13)];
    table.begin(&device.name, &columns)?;
    let weights = match device.is_gpu {
        true => [[4096, 4096], [4096, 14_336], [14_336, 4096]],
        false => [[768, 768], [768, 3072], [3072, 768]],
    };
    let mut gains = Vec::new();
    for (weight, rows) in weights.into_iter().flat_map(|weight| [1, 2, 4, 8, 16].map(|rows| (weight, rows))) {
        let mut load = |side: usize| -> Result<Loaded> {
            workers[side].ask(&Request::Load(
                Workload::Linear(Layer { rows, weight, form: if side == 2 { Form::Packed } else { Form::Plain } }),
                side > 0,
            ))
        };
        let theirs = load(0)?;
        for side in [1, 2] {
            let difference = theirs.difference(&load(side)?);
            ensure!(difference < 5e-3, "{rows} rows by {weight:?} differ from stock Burn by {difference}");
        }
        let times = interleave(3, |side| workers[side].ask(&Request::TimeLoaded))?;
        gains.push(times[1] / times[2]);
        table.plot(format!("{rows} rows by {weight:?}, packed"), times[0] / times[2])?;
        let extents = [rows, weight[0], weight[1]].map(|it| it.to_string()).into_iter();
        let gain = format!("{:.2}", times[1] / times[2]);
        table.push(extents.chain(times.into_iter().map(milliseconds)).chain([gain]).collect())?;
    }
    println!("packed: {:.2}x unpacked (geometric mean)", geometric_mean(&gains));
    Ok(())
}
