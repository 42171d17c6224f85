//! What a device remembers of one bucket.

use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex};

use super::Family;
use super::graphs::note_change;
use super::search::{Progress, Search};
use super::trial::Questions;
use super::usage::Usage;
use crate::Reason;
use crate::report::{Counter, Source};
use crate::signature::Signature;
use crate::tile::Plan;

pub struct Entry {
    pub bucket: Signature,
    pub family: Arc<dyn Family>,
    /// A better plan was passed over, because its self-check could not run.
    pub is_provisional: bool,
    /// Its next call reports to the budget, and may take a step. Other calls read only this.
    pub is_due: AtomicBool,
    /// Nobody waits for the device while holding it.
    pub state: Mutex<State>,
    /// One thread at a time takes a step, and the others go on without. It starts at the state's plan.
    pub search: Mutex<Option<Search>>,
    pub questions: Mutex<Questions>,
}

pub struct State {
    pub choice: Result<(Plan, Source), Reason>,
    pub burn_wins: Option<bool>,
    /// The choice has compiled and launched.
    pub confirmed: bool,
    pub failed: Vec<Plan>,
    /// Plans that all failed are tried again from this many calls on.
    pub retry_at: u64,
    pub calls: u64,
    pub usage: Usage,
    /// The report's row for the latest call.
    pub counter: Option<Arc<Counter>>,
}

impl State {
    pub fn new(choice: Result<(Plan, Source), Reason>, burn_wins: Option<bool>, usage: Usage) -> Self {
        Self { choice, burn_wins, confirmed: false, failed: Vec::new(), retry_at: 0, calls: 0, usage, counter: None }
    }

    pub fn plan(&self) -> Option<Plan> {
        self.choice.as_ref().ok().map(|(plan, _)| *plan)
    }

    pub fn choose(&mut self, choice: Result<(Plan, Source), Reason>) {
        let before = self.plan();
        self.choice = choice;
        if self.plan() != before {
            note_change();
            self.confirmed = false;
            self.usage.measure_anew();
        }
    }

    /// Takes over what a search has found since `before`.
    pub fn follow(&mut self, before: &Progress, progress: &Progress) {
        if (before.champion, before.is_over) != (progress.champion, progress.is_over) {
            self.choose(Ok((progress.champion, Source::Tuned)));
        }
        if self.burn_wins != progress.burn_wins {
            note_change();
        }
        self.burn_wins = progress.burn_wins;
    }
}
