//! Which of two contenders is the faster, from as few runs as the gap between them allows.

use super::bench::{Bench, Contender, Setback};
use crate::tile::{Plan, Space};

/// However quiet the device, a winner takes less than this share of the champion's time.
const WINNING_RATIO: f64 = 0.97;
/// The same where only a clear gain is worth the winner's next compile.
const CLEAR_RATIO: f64 = 0.9;
const MOST_PAIRS: usize = 16;
/// What is left in a cache says little about a run that takes this long.
const LONG_RUN: f64 = 5e-3;
const MOST_WAITING: usize = 4;

pub struct Duel {
    pub challenger: Contender,
    winning_ratio: f64,
    /// The champion's time on each problem whose next call will time the challenger.
    waiting: Vec<(Space, f64)>,
    /// The challenger's time over the champion's, in rising order. Pairs cancel a clock or a load that drifts.
    ratios: Vec<f64>,
}

impl Duel {
    pub fn new(challenger: Contender, needs_clear_gain: bool) -> Self {
        let winning_ratio = if needs_clear_gain { CLEAR_RATIO } else { WINNING_RATIO };
        Self { challenger, winning_ratio, waiting: Vec::new(), ratios: Vec::new() }
    }

    /// Makes up to three runs, and tells whether the challenger has won once that is clear.
    pub fn step(&mut self, champion: Plan, bench: &mut impl Bench) -> Result<Option<bool>, Setback> {
        let ratio = match bench.answers_later() {
            true => Some(bench.race(champion, self.challenger)?),
            false => self.take_turn(champion, bench)?,
        };
        self.ratios.extend(ratio);
        self.ratios.sort_by(f64::total_cmp);
        Ok(ratio.and_then(|_| self.verdict()))
    }

    /// Gives a ratio once both have run. Where it can it makes one run, which finds the caches as the program left them.
    fn take_turn(&mut self, champion: Plan, bench: &mut impl Bench) -> Result<Option<f64>, Setback> {
        let space = bench.space();
        let to_beat = match self.waiting.iter().position(|(other, _)| *other == space) {
            Some(nth) => self.waiting.swap_remove(nth).1,
            None => {
                // The champion's failure must not count against the challenger.
                let mut time = || bench.time(Contender::Plan(champion)).map_err(|_| Setback::Inconclusive);
                match time()? {
                    long @ LONG_RUN.. => long,
                    // Problems do not come back, so both contenders are timed warm.
                    _ if self.waiting.len() == MOST_WAITING => time()?,
                    short => {
                        self.waiting.push((space, short));
                        return Ok(None);
                    }
                }
            }
        };
        Ok(Some(bench.time(self.challenger)? / to_beat))
    }

    pub fn median(&self) -> f64 {
        self.ratios[self.ratios.len() / 2]
    }

    /// A win takes a sign test, with a margin while the pairs are few, and a lead that is wider than the middle half of
    /// the ratios, which is the device's noise. In doubt the champion stays.
    fn verdict(&self) -> Option<bool> {
        let pairs = self.ratios.len();
        let (margin, outliers) = match pairs {
            ..=1 => return None,
            2 => (1.6, 0),
            3..6 => (1.25, 0),
            6..9 => (1.0, 0),
            9..13 => (1.0, 1),
            _ => (1.0, 2),
        };
        let from_top = |nth: usize| self.ratios[pairs - 1 - nth];
        let noise = from_top(pairs / 4) / self.ratios[pairs / 4];
        if from_top(outliers) * margin < self.winning_ratio && self.median() * noise < 1.0 {
            return Some(true);
        }
        // Of a few pairs, most may have met another program's work.
        let low = self.ratios[if pairs < 6 { 0 } else { pairs / 3 }];
        (low > self.winning_ratio * margin || pairs == MOST_PAIRS).then_some(false)
    }
}
