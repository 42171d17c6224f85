//! What the default tuning costs a program that starts from empty caches, and how soon it replaces a slow pick.

use anyhow::Result;

use crate::measure::Request;
use crate::measure::planted::{Outcome, Seed};
use crate::measure::serving::{Model, Moment, Served};
use crate::table::{Table, milliseconds};
use crate::worker::Worker;

const INTERVALS: usize = 5;
/// The planted pick gets at least this many seconds.
const PLANTED_LIMIT: f64 = 150.0;

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Part {
    Llama,
    /// An encoder-decoder with many buckets
    Translator,
    /// A steady loop that starts on a plan about three times too slow
    Planted,
}

#[derive(clap::Args)]
pub struct Options {
    /// How long each model runs with tuning, and again without, after its first requests
    #[arg(long, default_value_t = 300, value_parser = clap::value_parser!(u32).range(1..))]
    seconds: u32,
    /// Only these parts
    #[arg(long, value_enum, value_delimiter = ',')]
    only: Vec<Part>,
}

pub fn run(options: &Options, table: &mut Table) -> Result<()> {
    let (identity, seconds) = (Worker::warm(&[])?.identity()?, f64::from(options.seconds));
    let columns = [
        ("model", 10),
        ("until_s", 7),
        ("tokens_s", 9),
        ("off_tokens_s", 12),
        ("ratio", 6),
        ("longest_s", 9),
        ("off_longest_s", 13),
        ("tuning_s", 8),
        ("pauses", 6),
        ("winners", 7),
    ];
    table.begin(&identity.name, &columns)?;
    let is_wanted = |part| options.only.is_empty() || options.only.contains(&part);
    let worker = |tune| Worker::cold(&[("BURN_TILE", "auto"), ("BURN_TILE_TUNE", tune)]);
    for (part, model) in [(Part::Llama, Model::Llama), (Part::Translator, Model::Translator)] {
        if is_wanted(part) {
            // The budget follows the clock, so the two sides cannot take turns.
            let serve = |tune| worker(tune)?.ask::<Served>(&Request::Serve(model, seconds));
            compare(model, seconds, &serve("lazy")?, &serve("off")?, table)?;
        }
    }
    if is_wanted(Part::Planted) {
        let extents = if identity.is_gpu { [4096; 3] } else { [256, 512, 512] };
        let seed: Seed = worker("lazy")?.ask(&Request::FindSlowPlan(extents))?;
        let slowness = seed.slowness;
        let Outcome { is_replaced, end, calls } =
            worker("lazy")?.ask(&Request::Plant(seed, seconds.max(PLANTED_LIMIT)))?;
        let (verdict, [before, after]) =
            (if is_replaced { "replaced" } else { "NOT replaced" }, calls.map(milliseconds));
        println!("Planted: a pick {slowness:.1}x too slow was {verdict} after {:.0} s, {}", end.seconds, pauses(&end));
        println!("Planted: a call took {before} ms at the start, and {after} ms at the end");
    }
    Ok(())
}

fn compare(model: Model, seconds: f64, tuned: &Served, untuned: &Served, table: &mut Table) -> Result<()> {
    let (length, mut before) = (seconds / INTERVALS as f64, tuned.first_pass);
    for nth in 0..INTERVALS {
        let (from, until) = (nth as f64 * length, (nth + 1) as f64 * length);
        let [(ours, longest), (theirs, their_longest)] = [tuned, untuned].map(|it| pace(&it.tokens, from, until));
        let after =
            tuned.tokens.iter().rfind(|it| it.seconds <= until || nth + 1 == INTERVALS).map_or(before, |it| *it);
        table.push(vec![
            format!("{model:?}"),
            format!("{until:.0}"),
            format!("{ours:.2}"),
            format!("{theirs:.2}"),
            format!("{:.3}", ours / theirs),
            format!("{longest:.2}"),
            format!("{their_longest:.2}"),
            format!("{:.2}", after.tuning_seconds - before.tuning_seconds),
            (after.pauses - before.pauses).to_string(),
            (after.winners - before.winners).to_string(),
        ])?;
        before = after;
    }
    let [ours, theirs] = [tuned, untuned].map(|it| it.first_pass.seconds);
    println!("{model:?}: {} buckets, {}", tuned.buckets, pauses(&before));
    println!("{model:?}: the first requests took {ours:.1} s, and {theirs:.1} s with tuning off");
    Ok(())
}

/// The tokens a second within an interval, and the longest wait for one. A token that spans its edge counts in part.
fn pace(tokens: &[Moment], from: f64, until: f64) -> (f64, f64) {
    let (mut count, mut longest, mut start) = (0.0, 0.0_f64, 0.0_f64);
    for &Moment { seconds: end, .. } in tokens {
        let within = end.min(until) - start.max(from);
        if within > 0.0 {
            (count, longest) = (count + within / (end - start), longest.max(end - start));
        }
        start = end;
    }
    (count / (until - from), longest)
}

fn pauses(Moment { pauses, fruitless_pauses, .. }: &Moment) -> String {
    format!("with {pauses} pauses of which {fruitless_pauses} gained nothing")
}
