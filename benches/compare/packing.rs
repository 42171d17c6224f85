//! A linear layer at decoding's few rows: on stock Burn, on tile kernels, and with its weight packed.

use anyhow::{Result, ensure};
use burn::prelude::*;
use burn::tensor::module;
use burn_tile::ops::{self, Activation};
use serde::{Deserialize, Serialize};

use crate::table::{Table, geometric_mean, milliseconds};
use crate::worker::{Loaded, Request, Worker, interleave};
use crate::workload::{Call, Workload, noise};

/// Copies of the weight take turns until they pass any last-level cache, as a model's layers would.
const ROTATION_BYTES: usize = 128 << 20;

#[derive(clap::Parser)]
pub struct Options {
    /// BURN_TILE_TUNE for the plugin's sides
    #[arg(long, default_value = "lazy", value_parser = ["lazy", "full", "off"])]
    tune: String,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Layer {
    rows: usize,
    weight: [usize; 2],
    packed: bool,
}

impl Layer {
    pub fn prepare(self, fused: bool, device: &Device) -> Call {
        type Forward = Box<dyn Fn(Tensor<2>) -> Tensor<2>>;
        let (x, weight) = (noise([self.rows, self.weight[0]], 1, device), noise(self.weight, 2, device));
        let layer = |nth: usize| -> Forward {
            let weight = weight.clone() + nth as f32 / 1024.0;
            match (fused, self.packed) {
                (false, _) => Box::new(move |x| module::linear(x, weight.clone(), None)),
                (true, false) => Box::new(move |x| ops::linear(x, weight.clone(), None)),
                (true, true) => {
                    let packed = ops::pack(weight);
                    Box::new(move |x| ops::packed_linear(x, &packed, None, Activation::Identity).unwrap())
                }
            }
        };
        let layers: Vec<Forward> =
            (0..ROTATION_BYTES.div_ceil(4 * self.weight[0] * self.weight[1])).map(layer).collect();
        let mut turns = (0..layers.len()).cycle();
        Box::new(move || vec![layers[turns.next().unwrap()](x.clone()).into()])
    }
}

pub fn run(options: &Options, table: &mut Table) -> Result<()> {
    let plugin = || Worker::cold(&[("BURN_TILE", "auto"), ("BURN_TILE_TUNE", &options.tune)]);
    let mut workers = [Worker::warm(&[("BURN_TILE", "off")])?, plugin()?, plugin()?];
    let device = workers[0].identity()?;
    let columns =
        [("m", 3), ("k", 5), ("n", 5), ("stock_ms", 9), ("unpacked_ms", 11), ("packed_ms", 9), ("over_unpacked", 13)];
    table.begin(&device.name, &columns)?;
    let weights = match &device.scale[..] {
        "gpu" => [[4096, 4096], [4096, 14_336], [14_336, 4096]],
        _ => [[768, 768], [768, 3072], [3072, 768]],
    };
    let mut gains = Vec::new();
    for (weight, rows) in weights.into_iter().flat_map(|weight| [1, 2, 4, 8, 16].map(|rows| (weight, rows))) {
        let mut load = |side: usize| -> Result<Loaded> {
            workers[side].ask(&Request::Load(Workload::Linear(Layer { rows, weight, packed: side == 2 }), side > 0))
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
