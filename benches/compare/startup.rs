//! First calls: from empty caches, and in a second run of the program.

use anyhow::Result;
use clap::ValueEnum;

use crate::measure::first_calls::{Calls, Program};
use crate::measure::{CACHE_KERNELS, Request};
use crate::table::Table;
use crate::worker::{Caches, Variables, Worker};

#[derive(clap::Args)]
pub struct Options {
    /// Only this program
    #[arg(long, value_enum)]
    only: Option<Program>,
    /// Leave out stock Burn, whose tuning takes minutes on a CPU
    #[arg(long)]
    no_stock: bool,
}

const LAZY: (&str, &str) = ("BURN_TILE_TUNE", "lazy");
const SIDES: [(&str, Variables<'_>); 3] = [
    ("stock", &[("BURN_TILE", "off"), LAZY]),
    ("tile", &[("BURN_TILE", "auto"), LAZY]),
    ("cached", &[("BURN_TILE", "auto"), LAZY, CACHE_KERNELS]),
];

pub fn run(options: &Options, table: &mut Table) -> Result<()> {
    let columns = [
        ("program", 14),
        ("run", 6),
        ("side", 6),
        ("first_s", 8),
        ("its_launches", 12),
        ("later_s", 8),
        ("stalls", 6),
        ("sooner", 6),
    ];
    table.begin(&Worker::warm(&[])?.identity()?.name, &columns)?;
    for &program in Program::value_variants().iter().filter(|it| options.only.is_none_or(|only| only == **it)) {
        let caches = [Caches::new()?, Caches::new()?, Caches::new()?];
        for run in ["first", "second"] {
            let mut stock_seconds = None;
            for ((side, variables), caches) in SIDES.into_iter().zip(&caches).skip(options.no_stock.into()) {
                let calls: Calls = Worker::with(caches, variables)?.ask(&Request::FirstCalls(program))?;
                let (name, total) = (format!("{program:?}"), calls.seconds.iter().sum::<f64>());
                let sooner = stock_seconds.map(|theirs| theirs / total);
                stock_seconds = stock_seconds.or((side == "stock").then_some(total));
                sooner.map_or(Ok(()), |it| table.plot(format!("{name}, {run} run, {side}"), it))?;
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
