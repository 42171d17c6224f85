//! Measures what a bucket uses, and gives its search the steps that the budget grants.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::Tuner;
use crate::lock::locked;
use crate::report::Source;
use crate::signature::Signature;
use crate::tile::{Class, IS_NATIVE, Plan, Refusal};
use crate::timing::{Rate, is_profiling};
use crate::tune::checks::Verdict;
use crate::tune::entry::{Entry, State};
use crate::tune::process::{BUDGET, is_requested, now};
use crate::tune::rank::Candidate;
use crate::tune::search::{BurnsKernel, Depth, Progress, Search};
use crate::tune::survey::Reading;
use crate::tune::trial::{Plans, Trial};
use crate::tune::turn::Turn;
use crate::tune::{Rival, Tunable};
use crate::{Config, Determinism, Tune};

/// Sampling Burn's kernel takes a run of its own, so a bucket's first calls are spared that.
const FIRST_BURN_SAMPLE: u64 = 16;
/// Browsers round their timers to about a tenth of this many seconds, so they cannot rank the plans of a shorter run.
const SHORTEST_IN_BROWSER: f64 = 1e-3;

/// What is measured of one call.
pub(super) struct Watch {
    rate: Arc<Rate>,
    /// The device's time is taken too.
    is_sampled: bool,
    /// It is the first call of its kernel, and so compiles.
    is_first: bool,
    is_winner: bool,
}

impl Tuner {
    /// A captured launch does not run, and neither does one in a dry run.
    pub(super) fn can_measure(&self) -> bool {
        !self.client.is_capturing() && !cubecl::dry_run::dry_run()
    }

    /// Counts a call towards the bucket's use, and tells whether it is one of the few that are watched.
    pub(super) fn count(&self, signature: &Signature, entry: &Entry, state: &mut State) -> Option<Watch> {
        self.can_measure().then_some(())?;
        let is_sampled = state.usage.count(signature.work()) && !is_profiling();
        if state.usage.is_due() {
            entry.is_due.store(true, Relaxed);
        }
        let (is_first, is_winner) = (state.usage.calls() == 1, matches!(state.choice, Ok((_, Source::Tuned))));
        (is_sampled || is_first).then(|| Watch { rate: state.usage.rate.clone(), is_sampled, is_first, is_winner })
    }

    /// Makes the call's `launches`, and times them as the `watch` says.
    pub(super) fn watched<R>(
        &self,
        watch: Option<Watch>,
        signature: &Signature,
        entry: &Entry,
        launches: impl FnOnce() -> Result<R, Refusal>,
    ) -> Result<R, Refusal> {
        let Some(Watch { rate, is_sampled, is_first, is_winner }) = watch else { return launches() };
        let mut seconds = 0.0;
        let watched = || {
            let start = now();
            launches().inspect(|_| seconds = now() - start)
        };
        let result = if is_sampled { rate.sample(&self.client, signature.work(), watched) } else { watched() }?;
        locked(&entry.state).usage.watch(seconds, is_first);
        if is_first && is_winner {
            locked(&BUDGET).charge_adoption(now(), seconds);
        }
        Ok(result)
    }

    /// Counts and samples a call that Burn is about to run, out of our sight.
    pub(super) fn meter_burn(&self, problem: &dyn Tunable, config: &Config, rival: Rival<'_>, entry: &Entry) {
        let (work, mut state) = (problem.signature().work(), locked(&entry.state));
        let is_sampled = self.can_measure() && state.usage.count(work) && state.usage.calls() >= FIRST_BURN_SAMPLE;
        entry.is_due.fetch_or(state.usage.is_due(), Relaxed);
        let rate = state.usage.rate.clone();
        drop(state);
        if is_sampled && config.tune == Tune::Lazy && !is_profiling() {
            let ([rows, columns], element) = problem.result();
            // A failure costs only the sample.
            let _ = rate.sample(&self.client, work, || rival(&self.rows(rows, columns, element)));
        }
    }

    /// Under `full` it takes all steps, and under `lazy` those that the budget grants.
    pub(super) fn tune_if_due(&self, problem: &dyn Tunable, config: &Config, rival: Option<Rival<'_>>, entry: &Entry) {
        let is_due = match config.tune {
            Tune::Lazy => (entry.is_due.load(Relaxed) || is_requested()) && !is_profiling(),
            Tune::Full => true,
            Tune::Off => false,
        };
        let is_interim = entry.is_provisional && !self.may_block;
        if is_due && config.determinism == Determinism::Off && !is_interim {
            self.tune(problem, config, rival, entry);
        }
    }

    fn tune(&self, problem: &dyn Tunable, config: &Config, rival: Option<Rival<'_>>, entry: &Entry) {
        let Ok(mut search) = entry.search.try_lock() else { return };
        entry.is_due.store(false, Relaxed);
        let (bucket, signature, is_full) = (entry.bucket, problem.signature(), config.tune == Tune::Full);
        let mut state = locked(&entry.state);
        let is_measured = state.usage.rate.measured().is_some();
        let Some(plan) = state.plan().filter(|_| is_measured || is_full || is_requested()) else { return };
        let (reading, milestones) = (state.usage.read(signature), state.usage.take_milestones());
        drop(state);
        if search.as_ref().is_none_or(|it| it.progress.champion != plan) {
            *search = Some(Search::new(bucket, Progress::new(plan), None));
        }
        let Some(search) = search.as_mut() else { return };

        // No cost model describes such a device, so a bucket starts on Burn's kernel, which has tuned itself by now.
        let (burn, reading) = match self.hardware.class {
            Class::Threads => (BurnsKernel::Tuned, Reading { estimate: None, ..reading }),
            _ => (BurnsKernel::Untuned, reading),
        };
        let burn = if rival.is_some() { burn } else { BurnsKernel::Absent };
        let is_open = search.expense(Depth::Thorough, burn).is_some();
        if let Some(seconds) = milestones.filter(|_| is_open) {
            locked(&self.choices).add_used(&bucket, seconds);
        }
        let is_too_short = !IS_NATIVE && reading.run < SHORTEST_IN_BROWSER;
        if (is_full && !is_open) || is_too_short || signature.work() == 0.0 || !self.can_measure() {
            return;
        }
        let turn = match is_full {
            true if search.is_resting() => return,
            true => None,
            false => match Turn::ask(&BUDGET, &now, std::ptr::from_ref(self).addr(), reading, search, burn) {
                None => return,
                granted => granted,
            },
        };

        let plans = Ranked { tuner: self, problem, config, entry };
        let mut questions = locked(&entry.questions);
        let trial = Trial::new(self, problem, &plans, rival, &mut questions);
        let runs_often = self.may_block && turn.as_ref().is_none_or(|it| it.depth == Depth::Thorough);
        let mut trial = if runs_often { trial.with_cold_caches() } else { trial };
        let before = search.progress.clone();
        if let Some(turn) = turn {
            turn.take(search, &mut trial);
            locked(&entry.state).usage.hasten();
        } else {
            while search.advance(Depth::Thorough, &mut trial) && search.expense(Depth::Thorough, burn).is_some() {}
        }
        if search.progress.has_news_since(&before) {
            locked(&self.choices).keep(&bucket, &search.progress);
            locked(&entry.state).follow(&before, &search.progress);
        }
    }
}

struct Ranked<'a> {
    tuner: &'a Tuner,
    problem: &'a dyn Tunable,
    config: &'a Config,
    entry: &'a Entry,
}

impl Plans for Ranked<'_> {
    fn ranking(&self) -> Vec<Candidate> {
        let (mut ranked, failed) =
            (self.tuner.candidates(self.problem, self.config), locked(&self.entry.state).failed.clone());
        ranked.retain(|it| !failed.contains(&it.plan));
        ranked
    }

    fn verdict(&self, plan: &Plan) -> Verdict {
        let unproven = self.tuner.first_unproven(&*self.entry.family, plan, self.entry.bucket.element);
        unproven.map_or(Verdict::Passed, |(_, verdict)| verdict)
    }
}
