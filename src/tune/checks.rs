//! Which instructions and loaders have shown on this device that they give the right sums.

use std::collections::HashMap;
use std::sync::Arc;

use cubecl::future::block_on;

use super::Family;
use super::deferred::Deferred;
use super::store::Choices;
use crate::report::{Route, SELF_CHECK, Subject, record};
use crate::tile::{Executor, Path, Refusal};

#[derive(Clone, Debug, PartialEq)]
pub enum Verdict {
    Passed,
    /// It is not stored, since another driver may pass, unless the device was lost in it.
    Failed(Refusal),
    /// The check cannot run now: a graph is being captured, or memory is short.
    Open,
    /// It has been launched, and the host may not wait for it.
    Running,
}

pub struct Checks {
    verdicts: HashMap<Path, Verdict>,
    running: HashMap<Path, Deferred<Result<(), Refusal>>>,
    passes: Choices,
    is_settled: bool,
}

impl Checks {
    pub fn new(executor: &Executor) -> Self {
        Self { verdicts: HashMap::new(), running: HashMap::new(), passes: Choices::open(executor), is_settled: false }
    }

    /// The first use of a path takes its stored pass, or else runs its check.
    pub fn verdict(&mut self, executor: &Executor, family: &dyn Family, path: Path) -> Verdict {
        if let Some(verdict) = self.verdicts.get(&path) {
            return verdict.clone();
        }
        let verdict = if self.passes.has_passed(path) { Verdict::Passed } else { self.run(executor, family, path) };
        if !matches!(verdict, Verdict::Open | Verdict::Running) {
            self.verdicts.insert(path, verdict.clone());
        }
        verdict
    }

    /// Whether a check is still with the device.
    pub fn is_waiting(&self) -> bool {
        self.running.values().any(|check| !check.has_arrived())
    }

    /// Checks every path now, once and for all, so that neither the store nor a later capture has a say in a plan.
    pub fn settle(&mut self, executor: &Executor, families: &[&dyn Family]) {
        if std::mem::replace(&mut self.is_settled, true) {
            return;
        }
        for (family, path) in
            families.iter().flat_map(|it| it.paths(&executor.hardware).into_iter().map(|path| (*it, path)))
        {
            let verdict = match if executor.may_block { self.run(executor, family, path) } else { Verdict::Running } {
                Verdict::Running => barred(executor, path, "its answer would come after the first plans".into()),
                Verdict::Open => barred(executor, path, "it could not run when the device was opened".into()),
                verdict => verdict,
            };
            self.verdicts.insert(path, verdict);
        }
    }

    fn run(&mut self, executor: &Executor, family: &dyn Family, path: Path) -> Verdict {
        if self.passes.was_fatal(path) {
            return barred(
                executor,
                path,
                "the device was lost in it in an earlier run. `diagnose` tries it again".into(),
            );
        }
        self.run_anew(executor, family, path)
    }

    /// Runs a path's check whatever is stored, and stores what it shows.
    pub fn run_anew(&mut self, executor: &Executor, family: &dyn Family, path: Path) -> Verdict {
        if executor.client.is_capturing() || cubecl::dry_run::dry_run() {
            return Verdict::Open;
        }
        let was_alive = !is_lost(executor);
        let launch = || Deferred::of_trial(executor, || family.self_check(executor, path));
        let Some(outcome) = self.running.entry(path).or_insert_with(launch).take() else { return Verdict::Running };
        self.running.remove(&path);
        match outcome {
            Ok(()) => {
                log::info!("`{path}` passed its self-check");
                self.passes.keep_pass(path);
                Verdict::Passed
            }
            Err(refusal @ (Refusal::Launch(_) | Refusal::Memory(_))) if was_alive && is_lost(executor) => {
                self.passes.keep_fatal(path);
                barred(executor, path, format!("the device was lost in it, so later runs will not try it: {refusal}"))
            }
            Err(Refusal::Memory(_)) => Verdict::Open,
            Err(Refusal::FailedCheck { cause, .. }) => {
                self.passes.forget_pass(path);
                barred(executor, path, cause)
            }
            Err(refusal) => barred(executor, path, refusal.to_string()),
        }
    }

    #[cfg(test)]
    pub fn assume_passed(&mut self, paths: Vec<Path>) {
        self.verdicts.extend(paths.into_iter().map(|path| (path, Verdict::Passed)));
    }
}

/// A fault in a kernel ends CUDA's context, and with it all that the process would still do on the device.
fn is_lost(executor: &Executor) -> bool {
    executor.may_block && block_on(executor.client.sync()).is_err_and(|error| error.is_device_poisoned())
}

fn barred(executor: &Executor, path: Path, cause: String) -> Verdict {
    let (device, refusal) = (&executor.hardware.name, Refusal::FailedCheck { path: path.to_string(), cause });
    log::warn!("{device}: {refusal}; no plan will use it");
    record(&Arc::from(device.as_str()), Subject::Described(SELF_CHECK), Route::Burn(refusal.clone().into()));
    Verdict::Failed(refusal)
}

#[cfg(all(test, feature = "cuda-cpp"))]
mod tests;
