//! Which bucket may take a step of its search, and when. Times are in seconds.
//!
//! Unasked, a bucket has to have lost as much as its search costs, since it can be expected to run as long again.

use std::fmt;
use std::time::Duration;

use super::search::{Depth, Expense, Progress};
use super::survey::{Key, MEMORY, Prospect, Reading, SHORTEST_COMPILE, Survey, fading};

const MINUTE: f64 = 60.0;
/// What tuning may take of any minute. A compile that is longer gets a minute to itself, but for a few timings.
const ALLOWANCE: f64 = 4.0;
const FEW_TIMINGS: f64 = 0.2;
/// A bucket is searched only with this share of the time, and with this much slack.
const REAL_SHARE: f64 = 0.03;
const SLOW: f64 = 1.5;
const FAR_OFF: f64 = 2.5;
/// The fruitless pauses that any five minutes may hold. The last few are kept for picks that are far off.
const FRUITLESS: usize = 5;
const KEPT_FOR_FAR_OFF: usize = 2;
const FRUITLESS_PERIOD: f64 = 5.0 * MINUTE;
/// A bucket that no plan has mended may only be misjudged, so it has to lose this many times what Burn's tuning costs.
const BURNS_ODDS: f64 = 3.0;
/// A winner that repays its compile this soon does not wait for the allowance.
const PROMPT_REPAYMENT: f64 = 20.0;
/// On request, a bucket that does not look slow is taken to have this slack.
const USUAL_SLACK: f64 = 1.2;
/// On request, a bucket keeps its turn until another stands to gain this many times as much.
const TURN_MARGIN: f64 = 2.0;

/// What the search for faster kernels has cost and found in this process. See [`tuning`](crate::tuning).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Tuning {
    /// The time that it has taken from the program.
    pub time: Duration,
    /// The steps of all searches. Each is at most one plan's compile and three runs, or Burn's own tuning.
    pub steps: u64,
    /// How often the program waited for such a compile.
    pub pauses: u64,
    /// Those pauses that have led to no winner.
    pub fruitless_pauses: u64,
    /// How often a faster kernel took over.
    pub winners: u64,
    /// The buckets that are waiting for a further step.
    pub waiting: usize,
}

impl fmt::Display for Tuning {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { time, pauses, fruitless_pauses, winners, waiting, .. } = self;
        write!(f, "{winners} faster kernels in {:.1} s, with {pauses} pauses ", time.as_secs_f64())?;
        write!(f, "of which {fruitless_pauses} gained nothing; {waiting} buckets are waiting")
    }
}

/// What a bucket's next step is expected to gain, as of the program's time `at`.
struct Bid {
    key: Key,
    gain: f64,
    at: f64,
}

struct Charge {
    end: f64,
    seconds: f64,
    is_pause: bool,
}

struct FruitlessPause {
    end: f64,
    /// The bucket whose present challenger may yet win.
    pending: Option<Key>,
}

#[derive(Default)]
pub struct Budget {
    survey: Survey,
    bids: Vec<Bid>,
    charges: Vec<Charge>,
    fruitless: Vec<FruitlessPause>,
    /// While a program asks for a search, the time at which that ends.
    deadline: Option<f64>,
    totals: Tuning,
}

impl Budget {
    pub fn totals(&self) -> Tuning {
        Tuning { waiting: self.bids.len(), ..self.totals }
    }

    pub fn depth(&self) -> Depth {
        if self.deadline.is_some() { Depth::Thorough } else { Depth::Brief }
    }

    /// Lifts the limits until the `deadline`, or restores them.
    pub fn set_deadline(&mut self, deadline: Option<f64>) {
        if deadline.is_some() != self.deadline.is_some() {
            self.forget_bids();
        }
        self.deadline = deadline;
    }

    pub fn deadline(&self) -> Option<f64> {
        self.deadline
    }

    pub fn forget_bids(&mut self) {
        self.bids.clear();
    }

    pub fn note(&mut self, now: f64, device: usize, reading: Reading) -> Prospect {
        self.survey.note(self.program_time(now), device, reading)
    }

    /// Whether a bucket may take its next step now. If that is worth taking, the bucket bids for a later turn too.
    pub fn grants(&mut self, now: f64, prospect: &Prospect, progress: &Progress, expense: Option<Expense>) -> bool {
        let (at, is_requested) = (self.program_time(now), self.deadline.is_some());
        self.charges.retain(|it| now - it.end < MINUTE);
        self.fruitless.retain(|it| now - it.end < FRUITLESS_PERIOD);
        self.bids.retain(|it| it.key != prospect.key && (is_requested || at - it.at < 3.0 * MEMORY));
        let Some(expense) = expense else { return false };
        let is_begun = matches!(expense, Expense::Duel | Expense::Adoption(_));
        let chance = 1.0 / (1 + progress.misses()) as f64;
        let faded = |bid: &Bid| if is_requested { bid.gain / TURN_MARGIN } else { bid.gain * fading(at - bid.at) };
        let best = self.bids.iter().map(faded).fold(0.0, f64::max);

        let (gain, is_worthwhile, has_room) = match self.deadline {
            Some(deadline) => {
                let gain = (prospect.used + prospect.run) * waste(prospect.slack.max(USUAL_SLACK)) * chance;
                let fits = now + price(prospect, expense) <= deadline;
                // Outside the stated time, bids tell where to begin and how much is left.
                (gain, fits || now >= deadline, fits || is_begun)
            }
            None => (
                prospect.share * waste(prospect.slack) * prospect.exposure * chance,
                self.repays(prospect, progress, expense, chance),
                self.has_room(prospect, expense),
            ),
        };
        if is_worthwhile || is_begun {
            self.bids.push(Bid { key: prospect.key, gain, at });
        }
        has_room && (is_begun || (is_worthwhile && gain >= best))
    }

    fn repays(&self, prospect: &Prospect, progress: &Progress, expense: Expense, chance: f64) -> bool {
        let is_far_off = prospect.slack >= FAR_OFF;
        let may_pause = self.fruitless.len() < FRUITLESS - if is_far_off { 0 } else { KEPT_FOR_FAR_OFF };
        let lost = prospect.used * waste(prospect.slack) * prospect.exposure;
        let repays = match expense {
            Expense::BurnsTuning => is_far_off && lost >= progress.debt + BURNS_ODDS * price(prospect, expense),
            // A challenger compiles once to be timed, and once more to serve.
            _ => lost * chance >= progress.debt + 2.0 * prospect.compile,
        };
        repays && prospect.share >= REAL_SHARE && prospect.slack >= SLOW && (may_pause || expense == Expense::Runs)
    }

    fn has_room(&self, prospect: &Prospect, expense: Expense) -> bool {
        let spent = |of_pauses| self.charges.iter().filter(|it| it.is_pause == of_pauses).map(|it| it.seconds).sum();
        let (on_pauses, on_timings): (f64, f64) = (spent(true), spent(false));
        let fits = |seconds: f64| on_pauses + on_timings + seconds <= ALLOWANCE;
        let may_compile = fits(prospect.longest_compile) || (on_pauses == 0.0 && on_timings <= 2.0 * FEW_TIMINGS);
        match expense {
            Expense::Runs | Expense::Duel => fits(price(prospect, expense)) || on_timings < FEW_TIMINGS,
            Expense::Compile | Expense::BurnsTuning => may_compile,
            Expense::Adoption(ratio) => {
                may_compile || prospect.share * (1.0 - ratio) * prospect.exposure * PROMPT_REPAYMENT >= prospect.compile
            }
        }
    }

    /// Books a step that has just taken these `seconds`, and tells whether it was a pause.
    pub fn charge(&mut self, now: f64, prospect: &Prospect, expense: Expense, seconds: f64) -> bool {
        let beyond_runs = seconds - 2.0 * prospect.run;
        let is_pause = matches!(expense, Expense::Compile | Expense::BurnsTuning) && beyond_runs > SHORTEST_COMPILE;
        self.book(now, seconds, is_pause);
        self.totals.steps += 1;
        if is_pause {
            self.totals.fruitless_pauses += 1;
            self.fruitless.push(FruitlessPause { end: now, pending: Some(prospect.key) });
        }
        if is_pause && expense == Expense::Compile {
            self.survey.note_compile(&prospect.key, beyond_runs);
        }
        is_pause
    }

    /// Books a winner's first call, unless all winners so far came of searches outside the budget.
    pub fn charge_adoption(&mut self, now: f64, seconds: f64) {
        if seconds > SHORTEST_COMPILE && self.totals.winners > 0 {
            self.book(now, seconds, true);
        }
    }

    /// Ends a bucket's challenge, which decides whether the pauses for it bore fruit.
    pub fn settle(&mut self, key: Key, has_winner: bool) {
        let before = self.fruitless.len();
        self.fruitless.retain_mut(|it| it.pending.take_if(|it| *it == key).is_none() || !has_winner);
        self.totals.fruitless_pauses -= (before - self.fruitless.len()) as u64;
        self.totals.winners += u64::from(has_winner);
    }

    fn book(&mut self, now: f64, seconds: f64, is_pause: bool) {
        self.charges.retain(|it| now - it.end < MINUTE);
        self.charges.push(Charge { end: now, seconds, is_pause });
        self.totals.time += Duration::from_secs_f64(seconds.max(0.0));
        self.totals.pauses += u64::from(is_pause);
    }

    fn program_time(&self, now: f64) -> f64 {
        now - self.totals.time.as_secs_f64()
    }
}

/// The share of a bucket's time that would be saved without this slack.
fn waste(slack: f64) -> f64 {
    (1.0 - 1.0 / slack).max(0.0)
}

pub fn price(prospect: &Prospect, expense: Expense) -> f64 {
    match expense {
        Expense::Runs | Expense::Duel => 2.0 * prospect.run,
        Expense::Compile | Expense::Adoption(_) => prospect.compile + 2.0 * prospect.run,
        // This is the least that Burn's tuning makes.
        Expense::BurnsTuning => 30.0 * prospect.compile + 450.0 * prospect.run,
    }
}

#[cfg(test)]
mod tests;
