//! A bucket's search for its fastest kernel, in steps of at most one plan's compile and three runs.

use super::bench::{Bench, Contender, Setback};
use super::challengers;
use super::duel::Duel;
use super::pick::share_kernels;
use crate::signature::Signature;
use crate::tile::Plan;

/// A brief search gives up once this many kernels in a row have lost.
const PATIENCE: usize = 3;
/// A setback is followed by a rest, which doubles up to this many times while setbacks go on.
const MOST_DOUBLINGS: u32 = 16;

/// What outlives the process.
#[derive(Clone, Debug, PartialEq)]
pub struct Progress {
    pub champion: Plan,
    /// Every plan that has had its turn, in order.
    pub tried: Vec<Plan>,
    /// The seconds that the steps so far have taken from programs.
    pub debt: f64,
    /// No plan is left to try.
    pub is_over: bool,
    pub burn_wins: Option<bool>,
}

impl Progress {
    pub fn new(champion: Plan) -> Self {
        Self { champion, tried: Vec::new(), debt: 0.0, is_over: false, burn_wins: None }
    }

    pub fn has_news_since(&self, before: &Self) -> bool {
        *self != Self { debt: self.debt, ..before.clone() }
    }

    /// The kernels that have lost to the champion.
    pub fn misses(&self) -> usize {
        let since = self.tried.iter().skip_while(|it| **it != self.champion);
        since.filter(|it| !share_kernels(it, &self.champion)).count()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Depth {
    /// Nobody asked for it, so it looks only for a clear gain, and soon gives up.
    Brief,
    Thorough,
}

/// Whether Burn's kernel may take part.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BurnsKernel {
    Absent,
    /// Its first run may set off its own tuning.
    Untuned,
    Tuned,
}

/// What a step takes from the program.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Expense {
    /// Runs of compiled kernels, which begin a challenge.
    Runs,
    /// Runs that go on with one.
    Duel,
    Compile,
    /// A winner that takes this share of the champion's time has to compile again, with its caller's epilogue.
    Adoption(f64),
    BurnsTuning,
}

enum SearchStep {
    /// The champion has so far run with its caller's epilogue, which makes it another kernel.
    Prepare,
    /// A self-check compiles, so it may run only in a step that has said so.
    Choose {
        may_check: bool,
    },
    /// With the witnesses that disagreed with the champion.
    Vouch(Vec<Plan>),
    Admit(Plan),
    Duel(Duel),
    /// With its time over the champion's.
    Adopt(Plan, f64),
}

const CHOOSE: SearchStep = SearchStep::Choose { may_check: false };

pub struct Search {
    pub progress: Progress,
    bucket: Signature,
    /// The winner among earlier kernels, which gets the first turn.
    earlier: Option<Plan>,
    step: SearchStep,
    /// The plans that have run in this process without an epilogue.
    compiled: Vec<Plan>,
    is_vouched_for: bool,
    setbacks: u32,
    rest: u64,
}

impl Search {
    pub fn new(bucket: Signature, mut progress: Progress, earlier: Option<Plan>) -> Self {
        if !progress.tried.contains(&progress.champion) {
            progress.tried.push(progress.champion);
        }
        let (step, compiled) = (SearchStep::Prepare, Vec::new());
        Self { progress, bucket, earlier, step, compiled, is_vouched_for: false, setbacks: 0, rest: 0 }
    }

    /// That of the next step, if there is one.
    pub fn expense(&self, depth: Depth, burn: BurnsKernel) -> Option<Expense> {
        let is_burns_turn = self.is_burns_turn(depth);
        if is_burns_turn && (burn == BurnsKernel::Absent || self.progress.burn_wins.is_some()) {
            return None;
        }
        Some(match &self.step {
            SearchStep::Duel(_) => Expense::Duel,
            _ if is_burns_turn && burn == BurnsKernel::Untuned => Expense::BurnsTuning,
            SearchStep::Adopt(_, ratio) => Expense::Adoption(*ratio),
            SearchStep::Choose { may_check: false } => Expense::Runs,
            SearchStep::Admit(plan) if self.compiled.iter().any(|it| share_kernels(it, plan)) => Expense::Runs,
            _ => Expense::Compile,
        })
    }

    fn is_burns_turn(&self, depth: Depth) -> bool {
        match &self.step {
            SearchStep::Prepare | SearchStep::Choose { .. } => {
                self.progress.is_over || (depth == Depth::Brief && self.progress.misses() >= PATIENCE)
            }
            SearchStep::Duel(duel) => duel.challenger == Contender::Burn,
            _ => false,
        }
    }

    /// Lets a turn pass after a setback.
    pub fn is_resting(&mut self) -> bool {
        let is_resting = self.rest > 0;
        self.rest -= u64::from(is_resting);
        is_resting
    }

    /// Takes the step that has an [expense](Self::expense), and tells whether it got anywhere.
    pub fn advance(&mut self, depth: Depth, bench: &mut impl Bench) -> bool {
        match (self.take_step(depth, bench), self.challenger()) {
            (Ok(()), _) => {}
            (Err(Setback::Pending), _) => return false,
            (Err(Setback::Broken(cause)), Some(plan)) => {
                log::warn!("{}: dropping `{plan}`: {cause}", self.bucket);
                self.conclude(plan, false);
            }
            (Err(setback), _) => {
                log::info!("{}: timing waits: {setback:?}", self.bucket);
                self.rest = (1 << self.setbacks.min(MOST_DOUBLINGS)) - 1;
                self.setbacks += 1;
                return false;
            }
        }
        // A first witness that disagrees settles nothing, and the second may be a setback again.
        if !matches!(self.step, SearchStep::Vouch(_)) {
            self.setbacks = 0;
        }
        true
    }

    fn challenger(&self) -> Option<Plan> {
        match &self.step {
            SearchStep::Admit(plan) | SearchStep::Duel(Duel { challenger: Contender::Plan(plan), .. }) => Some(*plan),
            _ => None,
        }
    }

    fn take_step(&mut self, depth: Depth, bench: &mut impl Bench) -> Result<(), Setback> {
        let (bucket, champion, is_burns_turn) = (self.bucket, self.progress.champion, self.is_burns_turn(depth));
        match self.step {
            SearchStep::Prepare => {
                bench.prepare(Contender::Plan(champion))?;
                self.compiled.push(champion);
                self.step = CHOOSE;
            }
            SearchStep::Choose { .. } if is_burns_turn => {
                bench.prepare(Contender::Burn)?;
                self.step = SearchStep::Duel(Duel::new(Contender::Burn, depth == Depth::Brief));
            }
            SearchStep::Choose { .. } if depth == Depth::Thorough && !self.is_vouched_for => {
                self.step = SearchStep::Vouch(Vec::new());
            }
            SearchStep::Choose { may_check } => self.choose(may_check, bench)?,
            SearchStep::Vouch(ref mut witnesses) => {
                let witnesses = std::mem::take(witnesses);
                let outcome = self.vouch(&witnesses, bench);
                if outcome == Err(Setback::Pending) {
                    self.step = SearchStep::Vouch(witnesses);
                }
                return outcome;
            }
            SearchStep::Admit(plan) => {
                let agrees = bench.compare(plan, &[champion])?[0];
                self.compiled.push(plan);
                self.step = match (agrees, self.is_vouched_for) {
                    (true, _) => SearchStep::Duel(Duel::new(Contender::Plan(plan), depth == Depth::Brief)),
                    (false, false) => SearchStep::Vouch(Vec::new()),
                    (false, true) => {
                        return Err(Setback::Broken(format!("its result differs from that of `{champion}`")));
                    }
                };
            }
            SearchStep::Duel(ref mut duel) => {
                let Some(wins) = duel.step(champion, bench)? else { return Ok(()) };
                let (challenger, ratio) = (duel.challenger, duel.median());
                let Contender::Plan(plan) = challenger else {
                    log::info!("{bucket}: Burn's kernel took {ratio:.2} times as long as `{champion}`");
                    (self.progress.is_over, self.progress.burn_wins, self.step) = (true, Some(wins), CHOOSE);
                    return Ok(());
                };
                log::debug!("{bucket}: `{plan}` took {ratio:.2} times as long as `{champion}`");
                if wins && !share_kernels(&plan, &champion) {
                    self.step = SearchStep::Adopt(plan, ratio);
                } else {
                    self.conclude(plan, wins);
                }
            }
            SearchStep::Adopt(plan, _) => self.conclude(plan, true),
        }
        Ok(())
    }

    /// The pick may itself be wrong, so it drops no challenger until a simple plan agrees with it. If one does not, a
    /// second decides between them. If all three differ, the result is rounding error, as when terms cancel.
    fn vouch(&mut self, witnesses: &[Plan], bench: &mut impl Bench) -> Result<(), Setback> {
        let champion = self.progress.champion;
        let others = [&[champion], witnesses].concat();
        let witness = challengers::witness(&bench.ranking(), &others);
        match witness.map(|witness| Ok((witness, bench.compare(witness, &others)?))).transpose()? {
            Some((witness, agrees)) if agrees == [false] => {
                self.compiled.push(witness);
                self.step = SearchStep::Vouch(vec![witness]);
                return Ok(());
            }
            Some((_, agrees)) if agrees == [false, true] => {
                log::warn!("{}: dropping `{champion}`: its result differs from that of two simpler plans", self.bucket);
                self.conclude(witnesses[0], true);
            }
            Some((_, agrees)) if agrees[0] => {}
            None if witnesses.is_empty() => {}
            _ => return Err(Setback::Inconclusive),
        }
        (self.is_vouched_for, self.step) = (true, CHOOSE);
        Ok(())
    }

    fn choose(&mut self, may_check: bool, bench: &mut impl Bench) -> Result<(), Setback> {
        let Progress { champion, tried, is_over, .. } = &mut self.progress;
        let path = |plan: &Plan| (plan.instruction, plan.load);
        let mut ranked = bench.ranking();
        let mut earlier = self.earlier.filter(|it| !tried.contains(it));
        while let Some(plan) = earlier.take().or_else(|| challengers::next(&ranked, champion, tried)) {
            if !may_check && self.compiled.iter().all(|it| path(it) != path(&plan)) {
                self.step = SearchStep::Choose { may_check: true };
                return Ok(());
            }
            if bench.admits(&plan)? {
                self.step = SearchStep::Admit(plan);
                return Ok(());
            }
            ranked.retain(|it| path(&it.plan) != path(&plan));
        }
        log::info!("{}: `{champion}` is the fastest; the search began at `{}`", self.bucket, tried[0]);
        (*is_over, self.step) = (true, CHOOSE);
        Ok(())
    }

    fn conclude(&mut self, challenger: Plan, wins: bool) {
        self.progress.tried.push(challenger);
        if wins {
            log::info!("{}: `{challenger}` takes over from `{}`", self.bucket, self.progress.champion);
            self.progress.champion = challenger;
        }
        self.step = CHOOSE;
    }
}

#[cfg(test)]
mod tests;
