use anyhow::Result;
use clap::Parser;

use crate::measure::Request;
use crate::measure::host::{Program, Timing};
use crate::table::Table;
use crate::worker::{Worker, interleave};

const SHAPES: u64 = 10_000;

#[derive(Parser)]
pub struct Options {
    /// The programs to time
    #[arg(default_values = ["product", "llama"])]
    programs: Vec<Program>,
}

pub fn run(options: &Options, table: &mut Table) -> Result<()> {
    let tile = || Worker::warm(&[("BURN_TILE", "force")]);
    let mut sides = [Worker::warm(&[("BURN_TILE", "off")])?, tile()?];
    table.begin(&sides[0].identity()?.name, &[("figure", 44), ("value", 9)])?;
    for &program in &options.programs {
        sides.iter_mut().try_for_each(|side| side.ask::<()>(&Request::Warm(program)))?;
        let mut launches = [0; 2];
        let times = interleave(2, |side| {
            let timing: Timing = sides[side].ask(&Request::Dispatch(1))?;
            launches[side] = timing.launches;
            Ok(timing.seconds)
        })?;
        for (nth, side) in ["stock", "tile"].into_iter().enumerate() {
            let (figure, each) = (
                format!("{program:?}: {side}, us for each of {} launches", launches[nth]),
                times[nth] / launches[nth] as f64,
            );
            table.push(vec![figure, format!("{:.2}", each * 1e6)])?;
        }
        table.push(vec![format!("{program:?}: tile over stock, in all"), format!("{:.2}", times[1] / times[0])])?;
    }

    let (mut fresh, part) = (tile()?, SHAPES / 5);
    for first in (0..SHAPES).step_by(part as usize) {
        let bytes: usize = fresh.ask(&Request::Shapes(first..first + part))?;
        table.push(vec![
            format!("heap after {} shapes, MiB", first + part),
            format!("{:.1}", bytes as f64 / f64::from(1 << 20)),
        ])?;
    }
    Ok(())
}
