//! Times plans on a live problem, into a result of their own.

use std::time::Duration;

use cubecl::client::Client;
use cubecl::future::block_on;

use super::digest::{Digest, tolerance};
use super::{Candidate, Tunable};
use crate::tile::{Hardware, Merge, Plan, Refusal, Rows, fill};

/// Different kernels timed for a problem; each costs a compile.
pub const KERNELS: usize = 8;
/// Further merges and split counts timed with the best kernel.
pub const MERGES: usize = 4;
/// Kernels that are timed again beside those merges, so that one unlucky round drops no winner.
const SURVIVORS: usize = 3;
/// Timed runs of each plan; the fastest counts, since noise only adds time.
pub const RUNS: usize = 5;
/// NaN in f32, and twice over in f16 and bf16.
const POISON: u32 = 0x7fc0_7fc0;

/// One buffer takes every plan's result. It is gone before the caller allocates the real one.
pub struct Trial<'a, T> {
    client: &'a Client,
    hardware: &'a Hardware,
    problem: &'a T,
    result: Rows,
}

impl<'a, T: Tunable> Trial<'a, T> {
    pub fn new(client: &'a Client, hardware: &'a Hardware, problem: &'a T) -> Self {
        let signature = problem.signature();
        let space = signature.space;
        Self {
            client,
            hardware,
            problem,
            result: Rows::dense(client, space.batch * space.m, space.n, signature.element),
        }
    }

    /// The fastest plan whose result matches `trusted`'s, or `None` if these operands cannot tell
    /// a right result from a wrong one.
    pub fn best(&self, trusted: Plan, ranked: &[Candidate]) -> Option<Plan> {
        let reference = self.digest(trusted).ok().filter(Digest::can_judge)?;
        let kernel = |plan: &Plan| Plan { merge: Merge::Whole, ..*plan };
        let verified = |plan: &Plan| self.is_right(plan, &trusted, &reference);

        let mut entrants = Vec::new();
        for plan in ranked.iter().map(|it| &it.plan).filter(|plan| self.problem.exercises(plan)) {
            if entrants.len() < KERNELS && entrants.iter().all(|other| kernel(other) != kernel(plan)) {
                entrants.push(*plan);
            }
        }
        entrants.retain(|plan| *plan != trusted && verified(plan));
        entrants.insert(0, trusted);
        let mut finalists = self.fastest_first(&entrants);
        finalists.truncate(SURVIVORS);

        let is_sibling = |plan: &Plan| kernel(plan) == kernel(&finalists[0]) && !entrants.contains(plan);
        let siblings: Vec<Plan> = ranked.iter().map(|it| it.plan).filter(is_sibling).take(MERGES).collect();
        finalists.extend(siblings.into_iter().filter(verified));
        self.fastest_first(&finalists).first().copied()
    }

    /// Whether `rival` is faster than `plan` by more than noise.
    pub fn is_beaten(&self, plan: Plan, rival: &(dyn Fn(&Rows) -> Result<(), Refusal> + Sync)) -> bool {
        let ours = |result: &Rows| self.problem.run(self.client, self.hardware, plan, result);
        // The first run is where the rival tunes itself.
        if rival(&self.result).is_err() {
            return false;
        }
        let (mut tile, mut other) = (Duration::MAX, Duration::MAX);
        for _ in 0..RUNS {
            tile = tile.min(self.time(&ours));
            other = other.min(self.time(rival));
        }
        log::info!("{}: `{plan}` took {tile:?}, and Burn's kernel {other:?}", self.problem.signature());
        other.as_secs_f64() < 0.98 * tile.as_secs_f64()
    }

    pub fn is_right(&self, plan: &Plan, trusted: &Plan, reference: &Digest) -> bool {
        let signature = self.problem.signature();
        let allowed = tolerance(signature.element, signature.space.k, [plan, trusted]);
        let cause = match self.digest(*plan) {
            Ok(digest) if reference.matches(&digest, allowed) => return true,
            Ok(_) => format!("its result differs from that of `{trusted}`"),
            Err(refusal) => refusal.to_string(),
        };
        log::warn!("{signature}: dropping `{plan}`: {cause}");
        false
    }

    /// Poison shows a cell that the plan left unwritten, which the previous plan's value would hide.
    pub fn digest(&self, plan: Plan) -> Result<Digest, Refusal> {
        fill(self.client, self.hardware, &self.result.buffer, POISON)?;
        self.problem.run(self.client, self.hardware, plan, &self.result)?;
        Digest::of(self.client, self.hardware, &self.result, self.problem.signature().space.cells())
    }

    /// Plans take turns, so that a drifting clock favours none.
    fn fastest_first(&self, plans: &[Plan]) -> Vec<Plan> {
        let mut timed: Vec<(Plan, Duration)> = plans.iter().map(|plan| (*plan, Duration::MAX)).collect();
        for _ in 0..RUNS {
            for (plan, time) in &mut timed {
                *time = (*time).min(self.time(&|result| self.problem.run(self.client, self.hardware, *plan, result)));
            }
        }
        timed.sort_by_key(|(_, time)| *time);
        for (plan, time) in &timed {
            log::debug!("{}: `{plan}` took {time:?}", self.problem.signature());
        }
        timed.into_iter().map(|(plan, _)| plan).collect()
    }

    /// A run that fails or cannot be timed takes for ever.
    fn time(&self, run: &(dyn Fn(&Rows) -> Result<(), Refusal> + Sync)) -> Duration {
        let result = &self.result;
        match self.client.profile(|| run(result), "burn-tile") {
            Ok((Ok(()), profile)) => block_on(profile.resolve()).map_or(Duration::MAX, |ticks| ticks.duration()),
            _ => Duration::MAX,
        }
    }
}
