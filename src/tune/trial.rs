//! Times plans on a live problem, into a result of their own.

use std::cell::Cell;
use std::time::Duration;

use cubecl::future::block_on;

use super::Tunable;
use super::digest::{Digest, tolerance};
use super::rank::Candidate;
use crate::tile::{Executor, Merge, Partitioning, Plan, Refusal, Rows};

/// Different kernels timed for a problem.
const KERNELS: usize = 8;
/// Further merges and split counts timed with the best kernel.
const MERGES: usize = 4;
/// Kernels that are timed again beside those merges, so that one unlucky round drops no winner.
const SURVIVORS: usize = 4;
const FINALISTS: usize = 3;
/// Rounds grow as the field shrinks, since the plans that remain are harder to tell apart.
const HEAT_ROUNDS: usize = 5;
const SEMIFINAL_ROUNDS: usize = 9;
const FINAL_ROUNDS: usize = 45;
/// About what [`Trial::best`] costs.
pub const COMPILES: usize = KERNELS + MERGES;
pub const RUNS: usize =
    COMPILES + KERNELS * HEAT_ROUNDS + (SURVIVORS + MERGES) * SEMIFINAL_ROUNDS + FINALISTS * FINAL_ROUNDS;
/// NaN in f32, and twice over in f16 and bf16.
const POISON: u32 = 0x7fc0_7fc0;

/// One buffer takes every plan's result. It is gone before the caller allocates the real one.
pub struct Trial<'a> {
    executor: &'a Executor,
    problem: &'a dyn Tunable,
    result: Rows,
    lacked_memory: Cell<bool>,
}

impl<'a> Trial<'a> {
    pub fn new(executor: &'a Executor, problem: &'a dyn Tunable) -> Self {
        let ([rows, columns], element) = problem.result();
        Self { executor, problem, result: executor.rows(rows, columns, element), lacked_memory: Cell::new(false) }
    }

    /// The fastest plan whose result matches `trusted`'s, or `None` if these operands cannot tell
    /// a right result from a wrong one, or some plan found no memory. An `earlier` winner gets a place too.
    pub fn best(
        &self,
        trusted: Plan,
        earlier: Option<Plan>,
        ranked: &[Candidate],
        passes_checks: impl Fn(&Plan) -> bool,
    ) -> Option<Plan> {
        let reference = self.digest(trusted).ok().filter(Digest::can_judge)?;
        let kernel = |plan: &Plan| Plan { merge: Merge::Whole, ..*plan };
        // Two widths of the same tiles take nearly the same time, so only one gets a place.
        let tiles = |plan: &Plan| Plan { partitioning: Partitioning { width: 1, ..plan.partitioning }, ..kernel(plan) };
        let verified = |plan: &Plan| self.is_right(plan, &trusted, &reference);

        let mut entrants = Vec::new();
        for plan in ranked.iter().map(|it| &it.plan).filter(|plan| self.problem.exercises(plan)) {
            if entrants.len() < KERNELS
                && entrants.iter().all(|other| tiles(other) != tiles(plan))
                && passes_checks(plan)
            {
                entrants.push(*plan);
            }
        }
        let is_missing = |plan: &Plan| !entrants.contains(plan) && self.problem.exercises(plan) && passes_checks(plan);
        entrants.extend(earlier.filter(is_missing));
        entrants.retain(|plan| *plan != trusted && verified(plan));
        entrants.insert(0, trusted);
        let mut field = self.fastest(SURVIVORS, &entrants, HEAT_ROUNDS);

        let is_sibling = |plan: &Plan| kernel(plan) == kernel(&field[0]) && !entrants.contains(plan);
        let siblings: Vec<Plan> = ranked.iter().map(|it| it.plan).filter(is_sibling).take(MERGES).collect();
        field.extend(siblings.into_iter().filter(verified));
        let finalists = self.fastest(FINALISTS, &field, SEMIFINAL_ROUNDS);
        self.fastest(1, &finalists, FINAL_ROUNDS).pop().filter(|_| !self.lacked_memory.get())
    }

    /// Whether `rival` is faster than `plan` by more than noise, or `None` if `plan` cannot run now.
    pub fn is_beaten(&self, plan: Plan, rival: &(dyn Fn(&Rows) -> Result<(), Refusal> + Sync)) -> Option<bool> {
        let Self { executor, problem, .. } = *self;
        let ours = |result: &Rows| problem.run(executor, plan, result);
        self.digest(plan).ok()?;
        // The first run is where the rival tunes itself.
        if rival(&self.result).is_err() {
            return Some(false);
        }
        let lags = race(2, FINAL_ROUNDS, |side| self.time(if side == 0 { &ours } else { rival }));
        let ratio = lags[1] / lags[0];
        log::info!("{}: Burn's kernel took {ratio:.2} times as long as `{plan}`", self.problem.signature());
        Some(ratio < 0.98)
    }

    pub fn is_right(&self, plan: &Plan, trusted: &Plan, reference: &Digest) -> bool {
        let signature = self.problem.signature();
        let allowed = tolerance(signature.element, signature.space.k, [plan, trusted]);
        let cause = match self.digest(*plan) {
            Ok(digest) if reference.matches(&digest, allowed) => return true,
            Ok(_) => format!("its result differs from that of `{trusted}`"),
            Err(refusal) => {
                self.lacked_memory.update(|so_far| so_far || matches!(refusal, Refusal::Memory(_)));
                refusal.to_string()
            }
        };
        log::warn!("{signature}: dropping `{plan}`: {cause}");
        false
    }

    /// Poison shows a cell that the plan left unwritten, which the previous plan's value would hide.
    pub fn digest(&self, plan: Plan) -> Result<Digest, Refusal> {
        self.executor.fill(&self.result.buffer, POISON)?;
        self.problem.run(self.executor, plan, &self.result)?;
        Digest::of(self.executor, &self.result, self.problem.result().0.iter().product())
    }

    fn fastest(&self, count: usize, plans: &[Plan], rounds: usize) -> Vec<Plan> {
        let Self { executor, problem, .. } = *self;
        let run = |nth: usize| self.time(&|result| problem.run(executor, plans[nth], result));
        let mut timed: Vec<(Plan, f64)> = plans.iter().copied().zip(race(plans.len(), rounds, run)).collect();
        timed.sort_by(|a, b| a.1.total_cmp(&b.1));
        for (plan, lag) in &timed {
            log::debug!("{}: `{plan}` took {lag:.3} times the fastest", self.problem.signature());
        }
        timed.into_iter().take(count).map(|(plan, _)| plan).collect()
    }

    /// A run that fails or cannot be timed takes for ever.
    fn time(&self, run: &(dyn Fn(&Rows) -> Result<(), Refusal> + Sync)) -> Duration {
        let result = &self.result;
        match self.executor.client.profile(|| run(result), "burn-tile") {
            Ok((Ok(()), profile)) => block_on(profile.resolve()).map_or(Duration::MAX, |ticks| ticks.duration()),
            _ => Duration::MAX,
        }
    }
}

/// Each contender's median time as a multiple of its round's fastest. Comparing within a round
/// cancels a clock or a neighbour's load that drifts.
pub fn race(contenders: usize, rounds: usize, mut time: impl FnMut(usize) -> Duration) -> Vec<f64> {
    let mut lags = vec![Vec::new(); contenders];
    for _ in 0..rounds {
        let times: Vec<f64> = (0..contenders).map(|nth| time(nth).as_secs_f64().max(1e-9)).collect();
        let fastest = times.iter().copied().fold(f64::INFINITY, f64::min);
        lags.iter_mut().zip(times).for_each(|(lags, time)| lags.push(time / fastest));
    }
    lags.iter_mut().map(|lags| *lags.select_nth_unstable_by(rounds / 2, f64::total_cmp).1).collect()
}
