//! Measures what a bucket uses, and gives its search the steps that are due.

use super::Tuner;
use crate::lock::locked;
use crate::signature::Signature;
use crate::tile::{Class, IS_NATIVE, Plan, Refusal};
use crate::timing::is_profiling;
use crate::tune::checks::Verdict;
use crate::tune::entry::Entry;
use crate::tune::rank::Candidate;
use crate::tune::search::{Progress, Search, burns_tuning};
use crate::tune::trial::{Plans, Trial};
use crate::tune::{Rival, Tunable};
use crate::{Config, Determinism, Tune};

/// Sampling Burn's kernel takes a run of its own, so a bucket's first calls are spared that.
const FIRST_BURN_SAMPLE: u64 = 16;
/// Browsers round their timers to about a tenth of this many seconds, so they cannot rank the plans of a shorter run.
const SHORTEST_IN_BROWSER: f64 = 1e-3;

impl Tuner {
    /// A captured launch does not run, and neither does one in a dry run.
    pub(super) fn can_measure(&self) -> bool {
        !self.client.is_capturing() && !cubecl::dry_run::dry_run()
    }

    /// Counts the call that `launches` makes towards the bucket's use.
    pub(super) fn metered<R>(
        &self,
        signature: &Signature,
        entry: &Entry,
        launches: impl FnOnce() -> Result<R, Refusal>,
    ) -> Result<R, Refusal> {
        if !self.can_measure() {
            return launches();
        }
        let mut state = locked(&entry.state);
        let rate = (state.usage.count(signature.work()) && !is_profiling()).then(|| state.usage.rate.clone());
        drop(state);
        match rate {
            Some(rate) => rate.sample(&self.client, signature.work(), launches),
            None => launches(),
        }
    }

    /// The same for a call that Burn is about to run, out of our sight.
    pub(super) fn meter_burn(&self, problem: &dyn Tunable, config: &Config, rival: Rival<'_>, entry: &Entry) {
        let (work, mut state) = (problem.signature().work(), locked(&entry.state));
        let is_sampled = self.can_measure() && state.usage.count(work) && state.usage.calls() >= FIRST_BURN_SAMPLE;
        let rate = state.usage.rate.clone();
        drop(state);
        if is_sampled && config.tune == Tune::Lazy && !is_profiling() {
            let ([rows, columns], element) = problem.result();
            // A failure costs only the sample.
            let _ = rate.sample(&self.client, work, || rival(&self.rows(rows, columns, element)));
        }
    }

    /// Under `lazy` that is one step at most, and under `full` all of them.
    pub(super) fn tune_if_due(&self, problem: &dyn Tunable, config: &Config, rival: Option<Rival<'_>>, entry: &Entry) {
        let is_interim = entry.is_provisional && !self.may_block;
        if config.tune == Tune::Off || config.determinism != Determinism::Off || is_interim {
            return;
        }
        let Ok(mut search) = entry.search.try_lock() else { return };
        let (bucket, work, mut state) = (entry.bucket, problem.signature().work(), locked(&entry.state));
        let Some(plan) = state.plan() else { return };
        if search.as_ref().is_none_or(|it| it.progress.champion != plan) {
            *search = Some(Search::new(bucket, Progress::new(plan), None));
        }
        let Some(search) = search.as_mut().filter(|it| !it.progress.is_settled(rival.is_some())) else { return };
        let (used, run) = (state.usage.seconds, state.usage.rate.best_guess() * work);
        let milestones = state.usage.take_milestones();
        drop(state);
        milestones.inspect(|seconds| locked(&self.choices).add_used(&bucket, *seconds));

        if !IS_NATIVE && run < SHORTEST_IN_BROWSER {
            return;
        }
        // Where a bucket starts on Burn's kernel, that has tuned itself already.
        let has_tuned = self.hardware.class == Class::Threads;
        let tuning = rival.map(|_| if has_tuned { 0.0 } else { burns_tuning(run) });
        let is_full = config.tune == Tune::Full;
        let is_due = |search: &Search| search.due_at(tuning).is_some_and(|due| is_full || used >= due);
        if !is_due(search) || work == 0.0 || !self.can_measure() || (is_profiling() && !is_full) || search.is_pausing()
        {
            return;
        }

        let plans = Ranked { tuner: self, problem, config, entry };
        let mut questions = locked(&entry.questions);
        let trial = Trial::new(self, problem, &plans, rival, &mut questions, run);
        let mut trial = if is_full && self.may_block { trial.with_cold_caches() } else { trial };
        let before = search.progress.clone();
        loop {
            if let Some(seconds) = tuning.filter(|_| search.starts_burn() && !is_full && !has_tuned) {
                log::warn!("{bucket}: timing Burn's kernel. Its own tuning may take {seconds:.0} s or more");
            }
            if !(search.advance(&mut trial) && is_full && is_due(search)) {
                break;
            }
        }
        if let Some(due) = search.due_at(tuning).filter(|_| search.progress.is_over && !before.is_over && !is_full) {
            log::info!(
                "{bucket}: Burn's kernel will be timed once this bucket has used {due:.0} s; it has used {used:.0} s"
            );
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
