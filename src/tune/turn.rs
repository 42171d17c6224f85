//! The steps that one call takes for its bucket's search, as a budget grants them and is charged for them.

use std::sync::Mutex;

use super::bench::Bench;
use super::budget::{Budget, price};
use super::search::{BurnsKernel, Depth, Expense, Search};
use super::survey::{Prospect, Reading};
use crate::lock::locked;

pub struct Turn<'a> {
    /// Nobody waits for the device while holding it.
    budget: &'a Mutex<Budget>,
    clock: &'a dyn Fn() -> f64,
    prospect: Prospect,
    burn: BurnsKernel,
    pub depth: Depth,
}

impl<'a> Turn<'a> {
    /// Reports a bucket's reading, and gives it a turn if the budget grants its next step.
    pub fn ask(
        budget: &'a Mutex<Budget>,
        clock: &'a dyn Fn() -> f64,
        device: usize,
        reading: Reading,
        search: &mut Search,
        burn: BurnsKernel,
    ) -> Option<Self> {
        let mut held = locked(budget);
        let (prospect, depth) = (held.note(clock(), device, reading), held.depth());
        let expense = search.expense(depth, burn).filter(|_| !search.is_resting());
        let is_granted = held.grants(clock(), &prospect, &search.progress, expense);
        is_granted.then_some(Self { budget, clock, prospect, burn, depth })
    }

    /// Takes one step, or on request as many as are granted.
    pub fn take(self, search: &mut Search, bench: &mut impl Bench) {
        // The wait for the program's own launches is no cost of the search.
        bench.drain();
        while let Some(expense) = search.expense(self.depth, self.burn) {
            if !self.step(expense, search, bench) || self.depth == Depth::Brief {
                break;
            }
            let (next, mut budget) = (search.expense(self.depth, self.burn), locked(self.budget));
            if budget.depth() != self.depth || !budget.grants((self.clock)(), &self.prospect, &search.progress, next) {
                break;
            }
        }
    }

    fn step(&self, expense: Expense, search: &mut Search, bench: &mut impl Bench) -> bool {
        let Prospect { key: key @ (_, bucket), share, slack, .. } = self.prospect;
        if expense == Expense::BurnsTuning {
            let seconds = price(&self.prospect, expense);
            log::warn!("{bucket}: timing Burn's kernel. Its own tuning may take {seconds:.0} s or more");
        }
        let (before, start) = (search.progress.clone(), (self.clock)());
        let has_advanced = search.advance(self.depth, bench);
        bench.drain();
        let unseen = if has_advanced && bench.answers_later() { price(&self.prospect, Expense::Runs) } else { 0.0 };
        let (now, after) = ((self.clock)(), &mut search.progress);
        let seconds = now - start + unseen;
        after.debt += seconds;

        let mut budget = locked(self.budget);
        if budget.charge(now, &self.prospect, expense, seconds) {
            let percent = 100.0 * share;
            log::info!("{bucket}: paused {seconds:.2} s. It has {percent:.0}% of the time, and looks {slack:.1}x slow");
        }
        if after.has_news_since(&before) {
            budget.settle(key, after.champion != before.champion || after.burn_wins == Some(true));
        }
        has_advanced
    }
}
