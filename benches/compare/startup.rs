use anyhow::Result;

use crate::measure::Request;
use crate::table::Table;
use crate::worker::Worker;

const LENGTHS: [usize; 12] = [7, 13, 22, 31, 45, 64, 90, 128, 171, 250, 333, 500];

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
