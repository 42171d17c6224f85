use anyhow::{Result, ensure};
use clap::ValueEnum;

use crate::measure::Request;
use crate::measure::replay::Model;
use crate::table::{Table, milliseconds};
use crate::worker::{Worker, interleave};

#[derive(clap::Args)]
pub struct Options {
    /// Only this model
    #[arg(long)]
    model: Option<Model>,
}

pub fn run(options: &Options, table: &mut Table) -> Result<()> {
    // Both sides have the same plans, so that only the host's work differs.
    let variables = [("BURN_TILE", "force"), ("BURN_TILE_TUNE", "off")];
    let mut sides = [Worker::warm(&variables)?, Worker::warm(&variables)?];
    let columns = [("model", 12), ("without, ms", 11), ("replayed, ms", 12), ("speed-up", 8)];
    table.begin(&sides[0].identity()?.name, &columns)?;
    for &model in Model::value_variants().iter().filter(|it| options.model.is_none_or(|only| only == **it)) {
        let expected: Vec<f32> = sides[0].ask(&Request::LoadSmall(model, false))?;
        let replayed: Vec<f32> = sides[1].ask(&Request::LoadSmall(model, true))?;
        let is_near = |(a, b): (&f32, &f32)| (a - b).abs() <= 1e-2 * (1.0 + b.abs());
        ensure!(replayed.iter().zip(&expected).all(is_near), "the replays of {model:?} give other values");
        let times = interleave(2, |side| sides[side].ask(&Request::TimeSmall))?;
        let (name, speedup) = (format!("{model:?}").to_lowercase(), format!("{:.2}", times[0] / times[1]));
        table.push(vec![name, milliseconds(times[0]), milliseconds(times[1]), speedup])?;
    }
    Ok(())
}
