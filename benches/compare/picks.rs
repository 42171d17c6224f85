use anyhow::{Context, Result};
use burn_tile::Plan;
use burn_tile_examples::shapes::{Precision, Problem};

use crate::measure::Request;
use crate::measure::product::Case;
use crate::table::{Table, geometric_mean, median, milliseconds};
use crate::worker::{Worker, interleave, take_turns};

/// The search's leaders are timed again, and their winner afresh beside the two picks, so that the
/// luck that crowned it does not count against them.
const LEADERS: usize = 4;
const FINAL_ROUNDS: usize = 45;

#[derive(clap::Args)]
pub struct Options {
    /// Plans in the search: half are the model's best, and half lie at ever wider steps through the rest
    #[arg(long, default_value_t = 80)]
    breadth: usize,
}

pub fn run(options: &Options, problems: &[Problem], table: &mut Table) -> Result<()> {
    let mut worker = Worker::cold(&[("BURN_TILE", "force"), ("BURN_TILE_TUNE", "full")])?;
    let device = worker.identity()?;
    let columns = [
        ("problem", 20),
        ("space", 6),
        ("best_ms", 9),
        ("model_%", 7),
        ("tuned_%", 7),
        ("best_rank", 9),
        ("best_plan", 0),
    ];
    table.begin(&device.name, &columns)?;
    let (mut model, mut tuned) = (Vec::new(), Vec::new());
    for problem in crate::of_scale(problems, device.scale()) {
        let case = Case::bare(problem.clone(), Precision::F32);
        let tuned_pick = worker.prepare(&case)?.plan.context("no tile kernel ran")?;
        let candidates: Vec<(Plan, bool)> = worker.ask(&Request::Plans)?;
        let (model_pick, _) = *candidates.iter().find(|(_, runs_untimed)| *runs_untimed).context("no plan")?;
        let ranked: Vec<Plan> = candidates.into_iter().map(|(plan, _)| plan).collect();

        let mut searched = Vec::new();
        for rank in search_ranks(ranked.len(), options.breadth) {
            let mut time = || worker.ask::<f64>(&Request::Time(Some(ranked[rank])));
            searched.push((time()?.min(time()?), ranked[rank]));
            log::info!("{problem} rank {rank}: {:?} {}", searched[searched.len() - 1].0, ranked[rank]);
        }
        searched.sort_by(|a, b| a.0.total_cmp(&b.0));
        let leaders: Vec<Plan> = searched.iter().take(LEADERS).map(|(_, plan)| *plan).collect();
        let times = interleave(leaders.len(), |nth| worker.ask(&Request::Time(Some(leaders[nth]))))?;
        let (winner, _) = leaders.iter().zip(times).min_by(|a, b| a.1.total_cmp(&b.1)).context("no leader")?;

        let mut finalists = Vec::new();
        for plan in [model_pick, tuned_pick, *winner] {
            if !finalists.contains(&plan) {
                finalists.push(plan);
            }
        }
        let rounds = take_turns(finalists.len(), FINAL_ROUNDS, |nth| worker.ask(&Request::Time(Some(finalists[nth]))))?;
        let shares: Vec<f64> = rounds.iter().map(|times| share_of_best(times, &rounds)).collect();
        let best = (0..shares.len()).max_by(|a, b| shares[*a].total_cmp(&shares[*b])).context("no finalist")?;
        let share = |pick: Plan| finalists.iter().position(|plan| *plan == pick).map_or(0.0, |nth| shares[nth]);
        model.push(share(model_pick));
        tuned.push(share(tuned_pick));
        table.push(vec![
            problem.to_string(),
            ranked.len().to_string(),
            milliseconds(median(rounds[best].clone())),
            format!("{:.0}", 100.0 * share(model_pick)),
            format!("{:.0}", 100.0 * share(tuned_pick)),
            ranked.iter().position(|plan| *plan == finalists[best]).map_or(0, |rank| rank + 1).to_string(),
            finalists[best].to_string(),
        ])?;
    }
    let [model, tuned] = [model, tuned].map(|shares| 100.0 * geometric_mean(&shares));
    println!(
        "of the best plan found: the model's pick reaches {model:.1}%, the tuned pick {tuned:.1}% (geometric means)"
    );
    Ok(())
}

/// A plan's speed over that of the finalist which beats it by most, compared round by round. It is
/// a finalist itself, so this is at most 1.
fn share_of_best(times: &[f64], finalists: &[Vec<f64>]) -> f64 {
    let against = |rival: &Vec<f64>| median(rival.iter().zip(times).map(|(theirs, ours)| theirs / ours).collect());
    finalists.iter().map(against).fold(1.0, f64::min)
}

fn search_ranks(plans: usize, breadth: usize) -> Vec<usize> {
    let half = (breadth / 2).clamp(1, plans);
    let ratio = plans as f64 / half as f64;
    let mut ranks: Vec<usize> =
        (0..half).chain((0..half).map(|nth| (half as f64 * ratio.powf(nth as f64 / half as f64)) as usize)).collect();
    ranks.retain(|rank| *rank < plans);
    ranks.dedup();
    ranks
}
