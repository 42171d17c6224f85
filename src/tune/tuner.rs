//! Each device's memory of its problems, and how one call runs.

mod picking;
mod timing;

use std::ops::Deref;
use std::sync::{Arc, Mutex, OnceLock};

use cubecl::client::Client;
use cubecl_environment::collections::HashMap;

use super::checks::{Checks, Verdict};
use super::deferred::Deferred;
use super::entry::{Entry, State};
use super::store::Choices;
use super::{Attempt, Family, Rival, Tunable};
use crate::lock::locked;
use crate::report::{Counter, Route, Source, Subject, record, record_timed};
use crate::signature::Signature;
use crate::tile::{Class, Element, Executor, Hardware, Path, Plan, Refusal};
use crate::timing::labelled;
use crate::{Config, Determinism, Reason};

/// Plans that may fail to launch before a bucket is left to Burn.
const MAX_FAILURES: usize = 3;
/// Past this many buckets, the less recently used half is forgotten.
const MAX_BUCKETS: usize = 2048;

#[derive(Default)]
struct Memory {
    /// Each with the clock's reading at its last use.
    entries: HashMap<Signature, (Arc<Entry>, u64)>,
    clock: u64,
}

/// An [`Executor`] that remembers how to run each problem.
pub struct Tuner {
    executor: Executor,
    pub name: Arc<str>,
    memory: Mutex<Memory>,
    choices: Mutex<Choices>,
    checks: Mutex<Checks>,
    /// The device with the number of processors that a probe found.
    probed: OnceLock<Hardware>,
    probe: Mutex<Option<Deferred<Option<usize>>>>,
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
        let mut tuners = locked(&TUNERS);
        if let Some(tuner) = tuners.iter().find(|it| it.client.service_id() == client.service_id()) {
            return tuner.clone();
        }
        let executor = Executor::of(client);
        #[cfg(all(target_family = "wasm", feature = "wgpu"))]
        let executor = {
            crate::browser::guard(client);
            Executor { hardware: crate::browser::describe(client), ..executor }
        };
        let tuner = Arc::new(Self::new(executor));
        tuners.push(tuner.clone());
        tuner
    }

    pub fn new(executor: Executor) -> Self {
        let (choices, checks) = (Mutex::new(Choices::open(&executor)), Mutex::new(Checks::new(&executor)));
        let name = executor.hardware.name.as_str().into();
        Self {
            name,
            executor,
            memory: Mutex::default(),
            choices,
            checks,
            probed: OnceLock::new(),
            probe: Mutex::default(),
        }
    }

    /// Under a determinism mode, runs the self-checks of all paths of these `families`, unless that has been done.
    pub fn settle_checks(&self, families: &[&dyn Family], config: &Config) {
        if config.determinism != Determinism::Off {
            locked(&self.checks).settle(self, families);
        }
    }

    /// Runs a path's self-check whatever is stored.
    #[cfg(not(target_family = "wasm"))]
    pub fn check_anew(&self, family: &dyn Family, path: Path) -> Result<(), Refusal> {
        match locked(&self.checks).run_anew(self, family, path) {
            Verdict::Passed => Ok(()),
            Verdict::Failed(refusal) => Err(refusal),
            Verdict::Open | Verdict::Running => Err(Refusal::Malformed("the check cannot run now")),
        }
    }

    /// Refuses a plan that takes a path whose self-check fails.
    pub fn vet(&self, family: &dyn Family, plan: &Plan, element: Element) -> Result<(), Refusal> {
        match self.first_unproven(family, plan, element) {
            Some((_, Verdict::Failed(refusal))) => Err(refusal),
            _ => Ok(()),
        }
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
        let entry = self.recall(problem, signature.bucket(), config);
        let (has_no_rival, rival) = (rival.is_none(), rival.filter(|_| config.admits_burn()));
        self.tune_if_due(problem, config, rival, &entry);

        let mut state = locked(&entry.state);
        state.calls += 1;
        // What failed may have been another caller's epilogue, and this one has no kernel of Burn's to turn to.
        if has_no_rival && state.choice.is_err() && !state.failed.is_empty() && state.calls >= state.retry_at {
            (state.failed, state.retry_at) = (Vec::new(), 2 * state.calls);
            drop(state);
            let pick = self.model_pick(&*entry.family, &entry.bucket, config, &[]).0;
            state = locked(&entry.state);
            state.choose(pick.map(|it| (it.plan, Source::Model)));
        }
        loop {
            let choice = self.choice(&entry, &state, rival.is_some());
            let route = self.route(&entry, &choice);
            let counter = state.counter.as_ref().filter(|it| it.is_for(&signature, &route)).cloned();
            let (plan, source) = match choice {
                Ok(choice) => choice,
                Err(reason) => {
                    drop(state);
                    if let (Reason::Untimed, Some(rival)) = (&reason, rival) {
                        self.meter_burn(problem, config, rival, &entry);
                    }
                    self.report(&entry, signature, route, counter);
                    return Err(reason);
                }
            };
            let mut attempt = Attempt { plan, client: &self.client, confirms: !state.confirmed };
            let watch = self.count(&signature, &entry, &mut state);
            drop(state);
            match self.watched(watch, &signature, &entry, || labelled(signature, plan, || execute(&mut attempt))) {
                Ok(result) => {
                    if attempt.confirms {
                        let state = &mut *locked(&entry.state);
                        state.confirmed |= state.plan() == Some(plan);
                    }
                    self.report(&entry, signature, route, counter);
                    return Ok(result);
                }
                // No fault of the plan's: the bucket's next call may be within reach, or find memory.
                Err(refusal @ (Refusal::Limit { .. } | Refusal::Memory(_))) => {
                    let reason: Reason = refusal.into();
                    self.report(&entry, signature, Route::Burn(reason.clone()), None);
                    return Err(reason);
                }
                Err(refusal) => {
                    log::warn!("{signature}: `{plan}` did not run: {refusal}");
                    self.replace(&entry, config, (plan, source), refusal);
                    state = locked(&entry.state);
                }
            }
        }
    }

    /// The plan for a call, or why Burn's kernel serves it.
    fn choice(&self, entry: &Entry, state: &State, has_rival: bool) -> Result<(Plan, Source), Reason> {
        match (&state.choice, has_rival, state.burn_wins) {
            (Ok(_), true, Some(true)) => Err(Reason::TimedFaster),
            (Ok(_), true, None) if entry.is_provisional => Err(Reason::Unchecked),
            (Ok(_), true, None) if self.hardware.class == Class::Threads => Err(Reason::Untimed),
            (choice, ..) => choice.clone(),
        }
    }

    fn route(&self, entry: &Entry, choice: &Result<(Plan, Source), Reason>) -> Route {
        match choice {
            Ok((plan, Source::Model)) if entry.is_provisional && !self.may_block => {
                Route::Tile(Some((*plan, Source::Interim)))
            }
            Ok(choice) => Route::Tile(Some(*choice)),
            Err(reason) => Route::Burn(reason.clone()),
        }
    }

    /// Counts a call in the report. It has a `counter` if the bucket's last call was like it.
    fn report(&self, entry: &Entry, signature: Signature, route: Route, counter: Option<Arc<Counter>>) {
        if let Some(counter) = counter {
            return counter.count();
        }
        let mut state = locked(&entry.state);
        state.counter = Some(Arc::new(record_timed(&self.name, signature, route, state.usage.rate.clone())));
    }

    /// Reports a run of a plan that the caller chose.
    pub fn note_pinned(&self, signature: Signature, plan: Plan) {
        record(&self.name, Subject::Planned(signature), Route::Tile(Some((plan, Source::Pinned))));
    }

    /// Turns from a plan that failed to the model's next, and forgets whatever was timed with it.
    fn replace(&self, entry: &Entry, config: &Config, (plan, source): (Plan, Source), refusal: Refusal) {
        if source != Source::Model {
            locked(&self.choices).forget(&entry.bucket);
        }
        let failed = [&locked(&entry.state).failed[..], &[plan]].concat();
        let next =
            (failed.len() < MAX_FAILURES).then(|| self.model_pick(&*entry.family, &entry.bucket, config, &failed).0);
        let mut state = locked(&entry.state);
        state.choose(next.and_then(Result::ok).map(|it| (it.plan, Source::Model)).ok_or(refusal.into()));
        (state.failed, state.burn_wins) = (failed, None);
    }

    fn first_unproven(&self, family: &dyn Family, plan: &Plan, element: Element) -> Option<(Path, Verdict)> {
        let mut verdicts = plan
            .paths(family.checked_as(), element)
            .map(|path| (path, locked(&self.checks).verdict(self, family, path)));
        verdicts.find(|(_, verdict)| *verdict != Verdict::Passed)
    }

    /// Whether a self-check or the probe is still with the device.
    fn awaits_answers(&self) -> bool {
        let is_probing = || locked(&self.probe).as_ref().is_some_and(|it| !it.has_arrived());
        !self.may_block && (locked(&self.checks).is_waiting() || is_probing())
    }

    fn recall(&self, problem: &dyn Tunable, bucket: Signature, config: &Config) -> Arc<Entry> {
        let mut memory = locked(&self.memory);
        memory.clock += 1;
        let now = memory.clock;
        if let Some((entry, last_used)) = memory.entries.get_mut(&bucket)
            && (!entry.is_provisional || !self.can_measure() || self.awaits_answers())
        {
            *last_used = now;
            return entry.clone();
        }
        drop(memory);

        let entry = Arc::new(self.open_entry(problem.family(), bucket, config));
        let entries = &mut locked(&self.memory).entries;
        entries.insert(bucket, (entry.clone(), now));
        if entries.len() > MAX_BUCKETS {
            let mut ages: Vec<u64> = entries.values().map(|(_, last_used)| *last_used).collect();
            let median = *ages.select_nth_unstable(MAX_BUCKETS / 2).1;
            entries.retain(|_, (_, last_used)| *last_used > median);
        }
        entry
    }
}

#[cfg(test)]
mod search_tests;
#[cfg(test)]
mod tests;
