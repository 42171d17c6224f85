use anyhow::Result;

use crate::measure::Request;
use crate::table::Table;
use crate::worker::{Worker, interleave};

const CALLS: usize = 2000;
const SHAPES: u64 = 10_000;

pub fn run(table: &mut Table) -> Result<()> {
    let mut sides = [Worker::warm(&[("BURN_TILE", "off")])?, Worker::warm(&[("BURN_TILE", "force")])?];
    table.begin(&sides[0].identity()?.name, &[("figure", 40), ("value", 9)])?;
    let times = interleave(2, |side| sides[side].ask(&Request::Dispatch(CALLS)))?;
    table.push(vec!["stock host time of a 4x4x4 product, us".into(), format!("{:.2}", times[0] * 1e6)])?;
    table.push(vec!["tile host time, us".into(), format!("{:.2}", times[1] * 1e6)])?;
    table.push(vec!["tile over stock".into(), format!("{:.2}", times[1] / times[0])])?;

    let part = SHAPES / 5;
    for first in (0..SHAPES).step_by(part as usize) {
        let bytes: usize = sides[1].ask(&Request::Shapes(first..first + part))?;
        table.push(vec![
            format!("heap after {} shapes, MiB", first + part),
            format!("{:.1}", bytes as f64 / f64::from(1 << 20)),
        ])?;
    }
    Ok(())
}
