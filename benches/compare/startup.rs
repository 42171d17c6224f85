use std::time::Instant;

use anyhow::Result;
use burn::nn::LinearConfig;
use burn::prelude::*;
use burn::tensor::activation::gelu;

use crate::table::Table;
use crate::worker::{Request, Worker};

const LENGTHS: [usize; 12] = [7, 13, 22, 31, 45, 64, 90, 128, 171, 250, 333, 500];
const WIDTH: usize = 128;

pub fn run(table: &mut Table) -> Result<()> {
    let time = |mode| {
        Worker::cold(&[("BURN_TILE", mode), ("BURN_TILE_TUNE", "lazy")])?
            .ask::<f64>(&Request::Lengths(LENGTHS.to_vec()))
    };
    let device = Worker::warm(&[])?.identity()?;
    table.begin(&device.name, &[("stock_s", 9), ("tile_s", 9), ("sooner", 7)])?;
    let (stock, tile) = (time("off")?, time("auto")?);
    table.plot("first calls", stock / tile)?;
    table.push(vec![format!("{stock:.2}"), format!("{tile:.2}"), format!("{:.1}", stock / tile)])?;
    Ok(())
}

/// A linear layer and its activation, once for each length.
pub fn time_lengths(lengths: &[usize], device: &Device) -> Result<f64> {
    let layer = LinearConfig::new(WIDTH, 2 * WIDTH).init(device);
    let inputs: Vec<Tensor<2>> = lengths.iter().map(|length| Tensor::ones([*length, WIDTH], device)).collect();
    device.sync()?;
    let start = Instant::now();
    for input in inputs {
        gelu(layer.forward(input)).try_into_data()?;
    }
    Ok(start.elapsed().as_secs_f64())
}
