use anyhow::Result;
use burn_tile_examples::shapes::{Precision, Problem};

use crate::measure::Request;
use crate::measure::product::Case;
use crate::table::{Table, geometric_mean, milliseconds};
use crate::worker::{Worker, interleave};

const MODES: [&str; 3] = ["off", "repeatable", "batch-invariant"];

/// Each mode's time over that of tuned plans with no guarantee.
pub fn run(problems: &[Problem], table: &mut Table) -> Result<()> {
    let spawn =
        |mode| Worker::warm(&[("BURN_TILE", "force"), ("BURN_TILE_TUNE", "full"), ("BURN_TILE_DETERMINISM", mode)]);
    let mut workers = MODES.into_iter().map(spawn).collect::<Result<Vec<_>>>()?;
    let device = workers[0].identity()?;
    table.begin(&device.name, &[("problem", 20), ("off_ms", 9), (MODES[1], 10), (MODES[2], 15)])?;
    let mut costs = [Vec::new(), Vec::new()];
    for problem in crate::of_scale(problems, device.scale()) {
        let case = Case::bare(problem.clone(), Precision::F32);
        for worker in &mut workers {
            worker.prepare(&case)?;
        }
        let times = interleave(MODES.len(), |mode| workers[mode].ask(&Request::Time(None)))?;
        let ratios = [times[1] / times[0], times[2] / times[0]];
        costs.iter_mut().zip(ratios).for_each(|(all, ratio)| all.push(ratio));
        table.push(vec![
            problem.to_string(),
            milliseconds(times[0]),
            format!("{:.2}", ratios[0]),
            format!("{:.2}", ratios[1]),
        ])?;
    }
    for (mode, ratios) in MODES[1..].iter().zip(costs) {
        println!("{mode}: {:.2}x the time (geometric mean)", geometric_mean(&ratios));
    }
    Ok(())
}
