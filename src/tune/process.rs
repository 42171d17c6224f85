//! The process's one budget and its clock, and how a program lifts that budget for a while.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{LazyLock, Mutex};
use std::time::Duration;

use cubecl_environment::time::Instant;

use super::budget::{Budget, Tuning};
use crate::lock::locked;

pub static BUDGET: LazyLock<Mutex<Budget>> = LazyLock::new(Mutex::default);
/// How many are open. It changes only under the budget's lock, and every call reads it without.
static REQUESTS: AtomicUsize = AtomicUsize::new(0);

/// In seconds.
pub fn now() -> f64 {
    static START: LazyLock<Instant> = LazyLock::new(Instant::now);
    START.elapsed().as_secs_f64()
}

pub fn is_requested() -> bool {
    REQUESTS.load(Ordering::Relaxed) > 0
}

/// What the search for faster kernels has cost and found so far, unasked and in [`warm_up_for`](crate::warm_up_for).
/// The searches of [`Tune::Full`](crate::Tune::Full) are not counted.
///
/// ```
/// println!("{}", burn_tile::tuning());
/// ```
pub fn tuning() -> Tuning {
    locked(&BUDGET).totals()
}

/// A program's wish for a thorough search. While it is open, every call reports to the budget.
pub struct Request {
    start: f64,
}

impl Request {
    /// No search begins until time is [allowed](Self::allow).
    pub fn open() -> Self {
        let mut budget = locked(&BUDGET);
        REQUESTS.fetch_add(1, Ordering::Relaxed);
        let deadline = budget.deadline().or(Some(0.0));
        budget.set_deadline(deadline);
        Self { start: now() }
    }

    pub fn allow(&mut self, time: Duration) {
        self.start = now();
        let mut budget = locked(&BUDGET);
        let deadline = budget.deadline().map(|others| others.max(self.start + time.as_secs_f64()));
        budget.set_deadline(deadline);
    }

    /// Since time was allowed.
    pub fn elapsed(&self) -> Duration {
        Duration::from_secs_f64(now() - self.start)
    }

    pub fn forget_bids(&self) {
        locked(&BUDGET).forget_bids();
    }
}

impl Drop for Request {
    fn drop(&mut self) {
        let mut budget = locked(&BUDGET);
        if REQUESTS.fetch_sub(1, Ordering::Relaxed) == 1 {
            budget.set_deadline(None);
        }
    }
}
