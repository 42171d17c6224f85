//! How much device time a bucket has used, in this run and those before it.

use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;

use super::survey::Reading;
use crate::signature::Signature;
use crate::timing::Rate;

/// The budget hears of this many seconds at a time.
const READING_SECONDS: f64 = 0.125;
/// The store hears of this many seconds at a time, or of this share of the total if that is more.
const MILESTONE_SECONDS: f64 = 1.0;
const MILESTONE_SHARE: f64 = 0.25;

pub struct Usage {
    pub rate: Arc<Rate>,
    pub seconds: f64,
    /// The cost model's rate.
    estimate: f64,
    /// Calls of the present kernel.
    calls: u64,
    /// The work since the last reading, and how much of it makes the next one due.
    unread: f64,
    due_at: f64,
    next_milestone: f64,
    /// The host's seconds for the quickest call that was watched, and for the slowest first call, which compiled.
    launch: f64,
    compile: f64,
}

impl Usage {
    /// The first milestone falls at random, so that runs which are shorter than one still add up to the right total.
    pub fn new(earlier_seconds: f64, rate: Arc<Rate>) -> Self {
        Self::with_chance(earlier_seconds, rate, RandomState::new().hash_one(()) as f64 / u64::MAX as f64)
    }

    pub fn with_chance(seconds: f64, rate: Arc<Rate>, chance: f64) -> Self {
        let (estimate, next_milestone) = (rate.best_guess(), seconds + chance * stride(seconds));
        let (launch, compile) = (f64::INFINITY, 0.0);
        Self { rate, seconds, estimate, calls: 0, unread: 0.0, due_at: 0.0, next_milestone, launch, compile }
    }

    /// Counts a call, and tells whether to sample it. The first compiles, and later ones are sampled ever more rarely.
    pub fn count(&mut self, work: f64) -> bool {
        self.calls += 1;
        self.unread += work * super::graphs::calls_stood_for();
        work > 0.0 && (self.calls == 3 || (self.calls > 1 && self.calls.is_power_of_two()))
    }

    pub fn calls(&self) -> u64 {
        self.calls
    }

    /// Notes the host's seconds for a kernel's first call, or for one that was sampled.
    pub fn watch(&mut self, seconds: f64, is_first: bool) {
        if is_first {
            self.compile = self.compile.max(seconds);
        } else {
            self.launch = self.launch.min(seconds);
        }
    }

    pub fn is_due(&self) -> bool {
        self.unread > self.due_at
    }

    /// Makes the next call due, for a search that is under way.
    pub fn hasten(&mut self) {
        self.due_at = 0.0;
    }

    /// Prices the calls since the last reading, and describes one call of `problem`.
    pub fn read(&mut self, problem: Signature) -> Reading {
        let rate = self.rate.best_guess();
        let recent = rate * std::mem::take(&mut self.unread);
        self.seconds += recent;
        let to_milestone = Some(self.next_milestone - self.seconds).filter(|it| *it > 0.0);
        self.due_at = if rate > 0.0 { READING_SECONDS.min(to_milestone.unwrap_or(f64::MAX)) / rate } else { 0.0 };
        Reading {
            problem,
            run: rate * problem.work(),
            estimate: Some(self.estimate * problem.work()).filter(|it| *it > 0.0),
            launch: if self.launch.is_finite() { self.launch } else { 0.0 },
            compile: self.compile,
            recent,
            used: self.seconds,
        }
    }

    /// Another kernel takes over.
    pub fn measure_anew(&mut self) {
        self.seconds += self.rate.measured().unwrap_or(0.0) * std::mem::take(&mut self.unread);
        (self.rate, self.calls, self.due_at) = (Rate::new(self.rate.best_guess()), 0, 0.0);
    }

    /// The seconds to add to the stored total, if a milestone has been passed.
    pub fn take_milestones(&mut self) -> Option<f64> {
        let first = self.next_milestone;
        while self.seconds > self.next_milestone {
            self.next_milestone += stride(self.next_milestone);
        }
        Some(self.next_milestone - first).filter(|seconds| *seconds > 0.0)
    }
}

fn stride(seconds: f64) -> f64 {
    MILESTONE_SECONDS.max(MILESTONE_SHARE * seconds)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::signature;
    use crate::tile::Element;

    /// Calls of a millisecond, of which the first sample took in a compile. Gives the seconds stored, and the readings.
    fn run(usage: &mut Usage, calls: usize) -> (f64, usize) {
        let (problem, mut stored, mut readings) = (signature([1, 1, 10], "NN", Element::F32), 0.0, 0);
        let mut samples = [3.0].into_iter().chain(std::iter::repeat(1e-3));
        for _ in 0..calls {
            if usage.count(10.0) {
                usage.rate.add(samples.next().unwrap(), 10.0);
            }
            if usage.is_due() && usage.rate.measured().is_some() {
                usage.read(problem);
                (stored, readings) = (stored + usage.take_milestones().unwrap_or(0.0), readings + 1);
            }
        }
        (stored, readings)
    }

    #[test]
    fn a_few_samples_and_readings_price_every_call() {
        let mut usage = Usage::new(0.0, Rate::new(1e6));
        let (stored, readings) = run(&mut usage, 5000);
        assert!((4.87..5.01).contains(&usage.seconds) && (stored - 5.0).abs() < 1.3, "{} {stored}", usage.seconds);
        assert!(readings < 60, "{readings}");
    }

    #[test]
    fn runs_shorter_than_a_milestone_add_up() {
        let runs = 40_000;
        let stored: f64 = (0..runs).map(|_| run(&mut Usage::new(0.0, Rate::new(1e6)), 20).0).sum();
        assert!((stored / (0.02 * f64::from(runs)) - 1.0).abs() < 0.25, "{stored}");
    }
}
