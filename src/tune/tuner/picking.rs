//! The plan that a bucket starts on: a stored one, or the cost model's.

use std::sync::{Arc, Mutex};

use super::Tuner;
use crate::lock::locked;
use crate::report::Source;
use crate::signature::Signature;
use crate::tile::{Hardware, Plan};
use crate::timing::Rate;
use crate::tune::checks::Verdict;
use crate::tune::deferred::Deferred;
use crate::tune::entry::{Entry, State};
use crate::tune::rank::{Candidate, rank};
use crate::tune::search::{Progress, Search};
use crate::tune::store::Record;
use crate::tune::usage::Usage;
use crate::tune::{Family, Tunable, pick, probe};
use crate::{Config, Determinism, Reason};

impl Tuner {
    pub fn candidates(&self, problem: &dyn Tunable, config: &Config) -> Vec<Candidate> {
        rank(&*problem.family(), &problem.signature().bucket(), self.planned_for(config), config.determinism)
    }

    /// A probe's count varies, so the determinism modes keep the assumed one.
    pub fn planned_for(&self, config: &Config) -> &Hardware {
        if self.hardware.counts_processors || config.determinism != Determinism::Off {
            return &self.hardware;
        }
        if self.probed.get().is_none() {
            let stored = locked(&self.choices).processors();
            let Some(processors) = stored.or_else(|| self.can_measure().then(|| self.probe())?) else {
                return &self.hardware;
            };
            // Another thread may have been first.
            let _ = self.probed.set(Hardware { processors, ..self.hardware.clone() });
        }
        self.probed.get().unwrap_or(&self.hardware)
    }

    /// None until it has answered.
    fn probe(&self) -> Option<usize> {
        let running = locked(&self.probe).take();
        let running = running.unwrap_or_else(|| Deferred::new(self, probe::count_processors(self.executor.clone())));
        let Some(found) = running.take() else {
            *locked(&self.probe) = Some(running);
            return None;
        };
        log::info!("{}: a probe found {found:?} processors", self.name);
        found.inspect(|count| locked(&self.choices).keep_processors(*count)).or(Some(self.hardware.processors))
    }

    pub(super) fn open_entry(&self, family: Arc<dyn Family>, bucket: Signature, config: &Config) -> Entry {
        let Record { progress, earlier, used } = match config.determinism {
            Determinism::Off => locked(&self.choices).record(&*family, &bucket, &self.hardware),
            _ => Record::default(),
        };
        let earlier = earlier.or(progress.as_ref().map(|it| it.champion));
        let progress = progress.filter(|it| self.first_unproven(&*family, &it.champion, bucket.element).is_none());
        let (pick, is_provisional) = self.model_pick(&*family, &bucket, config, &[]);
        let estimate = pick.as_ref().map_or(0.0, |it| it.estimate.as_secs_f64());
        let choice = match &progress {
            Some(progress) => Ok((progress.champion, Source::Stored)),
            None => pick.map(|it| (it.plan, Source::Model)),
        };
        match &choice {
            Ok((plan, source)) => log::info!("{bucket}: `{plan}` ({source:?})"),
            Err(reason) => log::info!("{bucket}: left to Burn: {reason}"),
        }
        let is_provisional = (is_provisional || locked(&self.probe).is_some()) && progress.is_none();
        let state = State::new(
            choice,
            progress.as_ref().and_then(|it| it.burn_wins),
            Usage::new(used, Rate::new(estimate / bucket.work())),
        );
        let search =
            progress.or(state.plan().map(Progress::new)).map(|progress| Search::new(bucket, progress, earlier));
        Entry {
            bucket,
            family,
            is_provisional,
            is_due: false.into(),
            state: Mutex::new(state),
            search: Mutex::new(search),
            questions: Mutex::default(),
        }
    }

    /// The best plan whose self-checks pass, and whether a better one is waiting for its own.
    pub(super) fn model_pick(
        &self,
        family: &dyn Family,
        bucket: &Signature,
        config: &Config,
        failed: &[Plan],
    ) -> (Result<Candidate, Reason>, bool) {
        let compiled = self.compiled_near(bucket);
        let mut is_provisional = false;
        let mut best_on = |hardware: &Hardware| {
            let mut ranked = rank(family, bucket, hardware, config.determinism);
            loop {
                let pick = pick::untimed(&ranked, bucket, hardware, config, failed, &compiled)?;
                let Some((path, verdict)) = self.first_unproven(family, &pick.plan, bucket.element) else {
                    return Some(pick);
                };
                is_provisional |= matches!(verdict, Verdict::Open | Verdict::Running);
                ranked.retain(|it| it.plan.paths(path.kernel, bucket.element).all(|other| other != path));
            }
        };
        // A batch-invariant product keeps to one instruction, so it has no plan left if that one is barred.
        let hardware = self.planned_for(config);
        let pick = best_on(hardware).or_else(|| best_on(&hardware.clone().without_fragments()));
        (pick.ok_or(Reason::NoPlan), is_provisional)
    }

    fn compiled_near(&self, bucket: &Signature) -> Vec<Plan> {
        let memory = locked(&self.memory);
        let related = memory.entries.iter().filter(|(other, _)| pick::may_drift_to(other, bucket));
        related
            .map(|(_, (entry, _))| locked(&entry.state))
            .filter(|it| it.confirmed)
            .filter_map(|it| it.plan())
            .collect()
    }
}
