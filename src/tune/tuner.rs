//! Each device's memory of its problems, and the policy of when to time them.

use std::collections::HashMap;
use std::ops::Deref;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use cubecl::client::Client;
use derive_new::new;

use super::bucket::bucket;
use super::checks::{Checks, Verdict};
use super::rank::{Candidate, rank};
use super::store::{Choices, Kept};
use super::trial::{self, Trial};
use super::{Attempt, Family, Tunable, pick};
use crate::report::{Route, Source, Subject, record};
use crate::signature::Signature;
use crate::tile::{Element, Executor, Hardware, Path, Plan, Refusal, Rows};
use crate::{Config, Determinism, Reason, Tune};

/// Under `lazy`, timing our plans may cost this share of the time that a problem has used.
const TUNING_SHARE: f64 = 0.25;
/// Likewise for timing Burn's kernel, which first tunes itself with about this many compiles and runs.
const RIVAL_SHARE: f64 = 0.1;
const RIVAL_COMPILES: usize = 30;
const RIVAL_RUNS: usize = 450;
/// A launch that found its kernel compiled says nothing of what a compile costs.
const LEAST_COMPILE: Duration = Duration::from_millis(100);
/// Plans that may fail to launch before a bucket is left to Burn.
const MAX_FAILURES: usize = 3;
/// Past this many buckets, the less recently used half is forgotten.
const MAX_BUCKETS: usize = 2048;

/// Runs Burn's own kernel into a result.
pub type Rival<'a> = &'a (dyn Fn(&Rows) -> Result<(), Refusal> + Sync);

#[derive(Clone, new)]
struct Entry {
    family: Arc<dyn Family>,
    choice: Result<(Plan, Source), Reason>,
    /// The winner of a timing of earlier kernels.
    #[new(default)]
    earlier: Option<Plan>,
    /// A better plan was passed over, because its self-check could not run.
    #[new(default)]
    is_provisional: bool,
    #[new(default)]
    confirmed: bool,
    #[new(default)]
    failed: Vec<Plan>,
    /// Plans that all failed are tried again from this many calls on.
    #[new(default)]
    retry_at: u64,
    burn_wins: Option<bool>,
    /// The model's seconds for one call. Their sum stands for the time used, since measuring it
    /// would make the host wait for the device.
    estimate: f64,
    #[new(default)]
    calls: u64,
    /// Timing waits for this many calls, after operands that could not verify a plan, or a lack of memory.
    #[new(default)]
    not_before: u64,
    #[new(default)]
    last_used: u64,
}

struct Memory {
    entries: HashMap<Signature, Entry>,
    choices: Choices,
    compile: Duration,
    clock: u64,
}

/// An [`Executor`] that remembers how to run each problem.
pub struct Tuner {
    executor: Executor,
    pub name: Arc<str>,
    memory: Mutex<Memory>,
    checks: Mutex<Checks>,
}

impl Deref for Tuner {
    type Target = Executor;

    fn deref(&self) -> &Executor {
        &self.executor
    }
}

impl Tuner {
    pub fn of(client: &Client) -> Arc<Self> {
        static TUNERS: Mutex<Vec<Arc<Tuner>>> = Mutex::new(Vec::new());
        let mut tuners = TUNERS.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(tuner) = tuners.iter().find(|it| it.client.service_id() == client.service_id()) {
            return tuner.clone();
        }
        let mut executor = Executor::of(client);
        if let Some(compiler) =
            Config::active().ok().and_then(|it| it.emulate).filter(|_| executor.hardware.mma.is_empty())
        {
            executor.hardware = executor.hardware.emulating_h100(compiler);
        }
        let tuner = Arc::new(Self::new(executor));
        tuners.push(tuner.clone());
        tuner
    }

    pub fn new(executor: Executor) -> Self {
        let choices = Choices::open(&executor);
        let memory = Mutex::new(Memory { entries: HashMap::new(), choices, compile: LEAST_COMPILE, clock: 0 });
        let checks = Mutex::new(Checks::new(&executor));
        Self { name: executor.hardware.name.as_str().into(), executor, memory, checks }
    }

    /// Under a determinism mode, runs the self-checks of all of `family`'s paths, unless that has been done.
    pub fn settle_checks(&self, family: &dyn Family, config: &Config) {
        if config.determinism != Determinism::Off {
            self.checks().settle(self, family);
        }
    }

    /// Refuses a plan that takes a path whose self-check fails.
    pub fn vet(&self, family: &dyn Family, plan: &Plan, element: Element) -> Result<(), Refusal> {
        match self.first_unproven(family, plan, element) {
            Some((_, Verdict::Failed(refusal))) => Err(refusal),
            _ => Ok(()),
        }
    }

    fn first_unproven(&self, family: &dyn Family, plan: &Plan, element: Element) -> Option<(Path, Verdict)> {
        let mut verdicts = plan.paths(element).map(|path| (path, self.checks().verdict(self, family, path)));
        verdicts.find(|(_, verdict)| *verdict != Verdict::Passed)
    }

    pub fn candidates(&self, problem: &dyn Tunable, config: &Config) -> Vec<Candidate> {
        rank(&*problem.family(), &bucket(&problem.signature()), &self.hardware, config.determinism)
    }

    /// Chooses a plan, has `execute` run it, and reports the outcome. With a `rival`, the answer
    /// may be that Burn's kernel is the faster.
    pub fn run<R>(
        &self,
        problem: &dyn Tunable,
        config: &Config,
        rival: Option<Rival<'_>>,
        mut execute: impl FnMut(&mut Attempt<'_>) -> Result<R, Refusal>,
    ) -> Result<R, Reason> {
        let signature = problem.signature();
        let mut entry = self.recall(problem, config);
        // What failed may have been another caller's epilogue, and this one has no kernel of Burn's to turn to.
        if rival.is_none() && entry.choice.is_err() && !entry.failed.is_empty() && entry.calls >= entry.retry_at {
            entry.failed.clear();
            entry.retry_at = 2 * entry.calls;
            entry.choice =
                self.model_pick(&*entry.family, &signature, config, &[]).0.map(|it| (it.plan, Source::Model));
        }
        let rival = rival.filter(|_| config.admits_burn());
        entry.calls += 1;
        self.time_if_due(problem, config, rival, &mut entry);

        let outcome = loop {
            let (plan, source) = match &entry.choice {
                Ok(choice) => *choice,
                Err(reason) => break Err(reason.clone()),
            };
            if let Some(reason) = rival.and_then(|_| self.burn_is_better(problem, &entry)) {
                break Err(reason);
            }
            let start = Instant::now();
            let mut attempt = Attempt { plan, client: &self.client, confirms: !entry.confirmed };
            match execute(&mut attempt) {
                Ok(result) => {
                    if attempt.confirms {
                        entry.confirmed = true;
                        let compile = &mut self.memory().compile;
                        *compile = (*compile + start.elapsed().max(LEAST_COMPILE)) / 2;
                    }
                    break Ok((result, plan, source));
                }
                // No fault of the plan's: the bucket's next call may be within reach, or find memory.
                Err(refusal @ (Refusal::Limit { .. } | Refusal::Memory(_))) => break Err(refusal.into()),
                Err(refusal) => {
                    log::warn!("{signature}: `{plan}` did not run: {refusal}");
                    entry.failed.push(plan);
                    entry.confirmed = false;
                    let next = (entry.failed.len() < MAX_FAILURES)
                        .then(|| self.model_pick(&*entry.family, &signature, config, &entry.failed).0);
                    let next = next.and_then(Result::ok).map(|it| (it.plan, Source::Model));
                    entry.choice = next.ok_or(refusal.into());
                }
            }
        };
        self.remember(&signature, entry);

        match outcome {
            Ok((result, plan, source)) => {
                self.note(signature, plan, source);
                Ok(result)
            }
            Err(reason) => {
                record(&self.name, Subject::Planned(signature), Route::Burn(reason.clone()));
                Err(reason)
            }
        }
    }

    /// Reports a run on tile kernels.
    pub fn note(&self, signature: Signature, plan: Plan, source: Source) {
        record(&self.name, Subject::Planned(signature), Route::Tile(Some((plan, source))));
    }

    fn memory(&self) -> MutexGuard<'_, Memory> {
        self.memory.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn checks(&self) -> MutexGuard<'_, Checks> {
        self.checks.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn recall(&self, problem: &dyn Tunable, config: &Config) -> Entry {
        let bucket = bucket(&problem.signature());
        if let Some(entry) =
            self.memory().entries.get(&bucket).filter(|it| !it.is_provisional || self.client.is_capturing())
        {
            return entry.clone();
        }
        let family = problem.family();
        let (stored, burn_wins) = match config.determinism {
            Determinism::Off => {
                let choices = &mut self.memory().choices;
                (choices.plan(&*family, &bucket, &self.hardware), choices.burn_wins(&bucket))
            }
            _ => (None, None),
        };
        let (stored, earlier) = match stored {
            Some(Kept::Current(plan)) if self.first_unproven(&*family, &plan, bucket.element).is_none() => {
                (Some(plan), None)
            }
            Some(Kept::Current(plan) | Kept::Stale(plan)) => (None, Some(plan)),
            None => (None, None),
        };
        let (pick, is_provisional) = self.model_pick(&*family, &bucket, config, &[]);
        let estimate = pick.as_ref().map_or(0.0, |it| it.estimate.as_secs_f64());
        let choice = stored.map_or(pick.map(|it| (it.plan, Source::Model)), |plan| Ok((plan, Source::Stored)));
        match &choice {
            Ok((plan, source)) => log::info!("{bucket}: `{plan}` ({source:?})"),
            Err(reason) => log::info!("{bucket}: left to Burn: {reason}"),
        }
        Entry {
            earlier,
            is_provisional: is_provisional && stored.is_none(),
            ..Entry::new(family, choice, burn_wins, estimate)
        }
    }

    fn remember(&self, signature: &Signature, entry: Entry) {
        let mut memory = self.memory();
        memory.clock += 1;
        let last_used = memory.clock;
        memory.entries.insert(bucket(signature), Entry { last_used, ..entry });
        if memory.entries.len() > MAX_BUCKETS {
            let mut ages: Vec<u64> = memory.entries.values().map(|it| it.last_used).collect();
            let median = *ages.select_nth_unstable(MAX_BUCKETS / 2).1;
            memory.entries.retain(|_, it| it.last_used > median);
        }
    }

    /// The best plan whose self-checks pass, and whether a better one is waiting for its own.
    fn model_pick(
        &self,
        family: &dyn Family,
        signature: &Signature,
        config: &Config,
        failed: &[Plan],
    ) -> (Result<Candidate, Reason>, bool) {
        let bucket = bucket(signature);
        let memory = self.memory();
        let related = memory.entries.iter().filter(|(other, it)| it.confirmed && pick::may_drift_to(other, &bucket));
        let compiled: Vec<Plan> = related.filter_map(|(_, it)| Some(it.choice.as_ref().ok()?.0)).collect();
        drop(memory);
        let mut is_provisional = false;
        let mut best_on = |hardware: &Hardware| {
            let mut ranked = rank(family, &bucket, hardware, config.determinism);
            loop {
                let pick = pick::untimed(&ranked, &bucket, config, failed, &compiled)?;
                let Some((path, verdict)) = self.first_unproven(family, &pick.plan, bucket.element) else {
                    return Some(pick);
                };
                is_provisional |= verdict == Verdict::Open;
                ranked.retain(|it| it.plan.paths(bucket.element).all(|other| other != path));
            }
        };
        // A batch-invariant product keeps to one instruction, so it has no plan left if that one is barred.
        let pick = best_on(&self.hardware)
            .or_else(|| best_on(&Hardware { fragments: Vec::new(), mma: Vec::new(), ..self.hardware.clone() }));
        (pick.ok_or(Reason::NoPlan), is_provisional)
    }

    fn burn_is_better(&self, problem: &dyn Tunable, entry: &Entry) -> Option<Reason> {
        match entry.burn_wins {
            Some(wins) => wins.then_some(Reason::TimedFaster),
            None if entry.is_provisional => Some(Reason::Unchecked),
            None => problem.defers(&self.hardware),
        }
    }

    fn time_if_due(&self, problem: &dyn Tunable, config: &Config, rival: Option<Rival<'_>>, entry: &mut Entry) {
        let Ok((plan, source)) = entry.choice else { return };
        let rival = rival.filter(|_| entry.burn_wins.is_none());
        if (source != Source::Model && rival.is_none()) || entry.calls < entry.not_before {
            return;
        }
        let signature = problem.signature();
        let idle = signature.space.cells() == 0 || signature.space.k == 0;
        if idle || config.determinism != Determinism::Off || self.client.is_capturing() || cubecl::dry_run::dry_run() {
            return;
        }
        let (compile, estimate, used) =
            (self.memory().compile.as_secs_f64(), entry.estimate, entry.estimate * entry.calls as f64);
        let is_due = |compiles: usize, runs: usize, share: f64| match config.tune {
            Tune::Full => true,
            Tune::Off => false,
            Tune::Lazy => compiles as f64 * compile + runs as f64 * estimate <= share * used,
        };

        let bucket = bucket(&signature);
        let trial = || Trial::new(self, problem);
        let mut plan = plan;
        if source == Source::Model {
            if !is_due(trial::COMPILES, trial::RUNS, TUNING_SHARE) {
                return;
            }
            let passes_checks = |plan: &Plan| self.first_unproven(&*entry.family, plan, bucket.element).is_none();
            let Some(best) = trial().best(plan, entry.earlier, &self.candidates(problem, config), passes_checks) else {
                log::info!("{signature}: these operands cannot verify a plan, or memory is short, so timing waits");
                entry.not_before = 2 * entry.calls;
                return;
            };
            log::info!("{bucket}: `{best}` is the fastest; the model had picked `{plan}`");
            self.memory().choices.keep_plan(&bucket, best);
            (plan, entry.choice, entry.confirmed) = (best, Ok((best, Source::Tuned)), false);
        }
        if let Some(rival) = rival.filter(|_| is_due(RIVAL_COMPILES, RIVAL_RUNS, RIVAL_SHARE)) {
            let Some(wins) = trial().is_beaten(plan, rival) else { return entry.not_before = 2 * entry.calls };
            self.memory().choices.keep_burn_wins(&bucket, wins);
            entry.burn_wins = Some(wins);
        }
    }
}

#[cfg(test)]
mod tests;
