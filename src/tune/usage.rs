//! How much device time a bucket has used, in this run and those before it.

use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;

use crate::timing::Rate;

/// The store hears of this many seconds at a time, or of this share of the total if that is more.
const MILESTONE_SECONDS: f64 = 0.125;
const MILESTONE_SHARE: f64 = 1.0 / 16.0;

pub struct Usage {
    pub rate: Arc<Rate>,
    pub seconds: f64,
    /// Calls of the present kernel.
    calls: u64,
    /// Work that waits for the rate to be measured.
    unpriced: f64,
    next_milestone: f64,
}

impl Usage {
    /// The first milestone falls at random, so that runs which are shorter than one still add up to the right total.
    pub fn new(earlier_seconds: f64, rate: Arc<Rate>) -> Self {
        let chance = RandomState::new().hash_one(()) as f64 / u64::MAX as f64;
        let next_milestone = earlier_seconds + chance * stride(earlier_seconds);
        Self { rate, seconds: earlier_seconds, calls: 0, unpriced: 0.0, next_milestone }
    }

    /// Counts a call, and tells whether to sample it. The first compiles, and later ones are sampled ever more rarely.
    pub fn count(&mut self, work: f64) -> bool {
        self.calls += 1;
        self.unpriced += work * super::graphs::calls_stood_for();
        self.price();
        work > 0.0 && (self.calls == 3 || (self.calls > 1 && self.calls.is_power_of_two()))
    }

    pub fn calls(&self) -> u64 {
        self.calls
    }

    /// Another kernel takes over.
    pub fn measure_anew(&mut self) {
        self.price();
        (self.rate, self.calls) = (Rate::new(self.rate.best_guess()), 0);
    }

    /// The seconds to add to the stored total, if a milestone has been passed.
    pub fn take_milestones(&mut self) -> Option<f64> {
        let first = self.next_milestone;
        while self.seconds > self.next_milestone {
            self.next_milestone += stride(self.next_milestone);
        }
        Some(self.next_milestone - first).filter(|seconds| *seconds > 0.0)
    }

    fn price(&mut self) {
        if let Some(rate) = self.rate.measured() {
            self.seconds += rate * std::mem::take(&mut self.unpriced);
        }
    }
}

fn stride(seconds: f64) -> f64 {
    MILESTONE_SECONDS.max(MILESTONE_SHARE * seconds)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Calls of a millisecond, of which the first sample took in a compile. Gives the seconds stored.
    fn run(usage: &mut Usage, calls: usize) -> f64 {
        let mut samples = [3.0].into_iter().chain(std::iter::repeat(1e-3));
        let mut call = |_| {
            if usage.count(10.0) {
                usage.rate.add(samples.next().unwrap(), 10.0);
            }
            usage.take_milestones()
        };
        (0..calls).filter_map(&mut call).sum()
    }

    #[test]
    fn a_few_samples_price_every_call() {
        let mut usage = Usage::new(0.0, Rate::new(1e6));
        let stored = run(&mut usage, 5000);
        assert!((usage.seconds - 5.0).abs() < 1e-6 && (stored - 5.0).abs() < 0.4, "{} {stored}", usage.seconds);
    }

    #[test]
    fn runs_shorter_than_a_milestone_add_up() {
        let runs = 4000;
        let stored: f64 = (0..runs).map(|_| run(&mut Usage::new(0.0, Rate::new(1e6)), 20)).sum();
        assert!((stored / (0.02 * f64::from(runs)) - 1.0).abs() < 0.25, "{stored}");
    }
}
