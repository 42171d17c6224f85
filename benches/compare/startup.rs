//! First calls: from empty caches, and in a second run of the program.

use anyhow::Result;
use clap::ValueEnum;

use crate::measure::Request;
use crate::measure::first_calls::{Calls, Program};
use crate::table::Table;
use crate::worker::{Caches, Worker};

#[derive(clap::Args)]
pub struct Options {
    /// Only this program
    #[arg(long, value_enum)]
    only: Option<Program>,
    /// Leave out stock Burn, whose tuning takes minutes on a CPU
    #[arg(long)]
    no_stock: bool,
}

pub fn run(options: &Options, table: &mut Table) -> Result<()> {
    let columns = [
        ("program", 14),
        ("run", 6),
        ("side", 5),
        ("first_s", 8),
        ("its_launches", 12),
        ("later_s", 8),
        ("stalls", 6),
        ("sooner", 6),
    ];
    table.begin(&Worker::warm(&[])?.identity()?.name, &columns)?;
    for &program in Program::value_variants().iter().filter(|it| options.only.is_none_or(|only| only == **it)) {
        let caches = [Caches::new()?, Caches::new()?];
        for run in ["first", "second"] {
            let mut stock_seconds = None;
            for ((side, mode), caches) in
                [("stock", "off"), ("tile", "auto")].into_iter().zip(&caches).skip(options.no_stock.into())
            {
                let calls: Calls = Worker::with(caches, &[("BURN_TILE", mode), ("BURN_TILE_TUNE", "lazy")])?
                    .ask(&Request::FirstCalls(program))?;
                let (name, total) = (format!("{program:?}"), calls.seconds.iter().sum::<f64>());
                let sooner = stock_seconds.replace(total).map(|theirs| theirs / total);
                sooner.map_or(Ok(()), |it| table.plot(format!("{name}, {run} run"), it))?;
                table.push(vec![
                    name,
                    run.into(),
                    side.into(),
                    format!("{:.2}", calls.seconds[0]),
                    calls.first_launches.to_string(),
                    format!("{:.2}", total - calls.seconds[0]),
                    calls.stalls.to_string(),
                    sooner.map(|it| format!("{it:.2}")).unwrap_or_default(),
                ])?;
            }
        }
    }
    Ok(())
}
