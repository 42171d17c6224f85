//! A bucket's search for its fastest kernel, in steps of one compile and a few runs, and when each step is due.
//!
//! Nothing is spent until the bucket has used [`GRACE`], and from then on no more than it goes on to use. So a wrong
//! pick loses at most that much more than it costs to find out, however wrong it is.

use super::bench::{Bench, Contender, Setback};
use super::challengers::{self, COARSE};
use super::duel::Duel;
use crate::signature::Signature;
use crate::tile::Plan;

/// In seconds.
pub const GRACE: f64 = 2.0;
/// Fine challengers gain a fraction of the time, so their cost counts this many times over.
const FINE_WEIGHT: f64 = 3.0;
/// A setback is followed by a pause, which doubles up to this many times while setbacks go on.
const MOST_DOUBLINGS: u32 = 16;

/// What outlives the process.
#[derive(Clone, Debug, PartialEq)]
pub struct Progress {
    pub champion: Plan,
    /// Every plan that has had its turn. It is empty until the first champion has been vouched for.
    pub tried: Vec<Plan>,
    /// The seconds of use that the steps so far are set against.
    pub debt: f64,
    /// No plan is left to try.
    pub is_over: bool,
    pub burn_wins: Option<bool>,
}

impl Progress {
    pub fn new(champion: Plan) -> Self {
        Self { champion, tried: Vec::new(), debt: 0.0, is_over: false, burn_wins: None }
    }

    pub fn is_settled(&self, has_rival: bool) -> bool {
        self.is_over && (!has_rival || self.burn_wins.is_some())
    }

    pub fn has_news_since(&self, before: &Self) -> bool {
        *self != Self { debt: self.debt, ..before.clone() }
    }
}

/// The least that Burn takes to tune itself for a problem of `run` seconds: 30 compiles, and 450 runs. Where compiles
/// are slow, a search's own debt is the better estimate.
pub fn burns_tuning(run: f64) -> f64 {
    const COMPILE: f64 = 0.3;
    30.0 * COMPILE + 450.0 * run
}

enum SearchStep {
    /// The champion has so far run with its caller's epilogue, which makes it another kernel.
    Prepare,
    /// With the witnesses that disagreed with it.
    Vouch(Vec<Plan>),
    Choose,
    Admit(Contender),
    Duel(Duel),
}

pub struct Search {
    pub progress: Progress,
    bucket: Signature,
    /// The winner among earlier kernels, which gets the first turn.
    earlier: Option<Plan>,
    step: SearchStep,
    setbacks: u32,
    pause: u64,
}

impl Search {
    pub fn new(bucket: Signature, progress: Progress, earlier: Option<Plan>) -> Self {
        Self { progress, bucket, earlier, step: SearchStep::Prepare, setbacks: 0, pause: 0 }
    }

    /// The use from which the next step is due. `rival` is what Burn's own tuning would cost, if it may take part.
    pub fn due_at(&self, rival: Option<f64>) -> Option<f64> {
        let Progress { debt, is_over, burn_wins, .. } = self.progress;
        match (&self.step, is_over) {
            (_, false) => Some(GRACE + debt),
            _ if burn_wins.is_some() => None,
            (SearchStep::Duel(_), true) => rival.map(|_| 0.0),
            (_, true) => rival.map(|tuning| GRACE + debt.max(tuning)),
        }
    }

    /// Whether the next step is Burn's first run.
    pub fn starts_burn(&self) -> bool {
        matches!(self.step, SearchStep::Admit(Contender::Burn))
    }

    /// Lets a call pass after a setback.
    pub fn is_pausing(&mut self) -> bool {
        let is_pausing = self.pause > 0;
        self.pause -= u64::from(is_pausing);
        is_pausing
    }

    /// Takes one step, and tells whether it got anywhere.
    pub fn advance(&mut self, bench: &mut impl Bench) -> bool {
        let (before, weight) = (bench.cost(), if self.progress.tried.len() > COARSE { FINE_WEIGHT } else { 1.0 });
        let was_over = self.progress.is_over;
        let outcome = self.take_step(bench);
        self.progress.debt += if was_over { 0.0 } else { weight * (bench.cost() - before) };
        match (outcome, self.challenger()) {
            (Ok(()), _) => {}
            (Err(Setback::Pending), _) => return false,
            (Err(Setback::Broken(cause)), Some(Contender::Plan(plan))) => {
                log::warn!("{}: dropping `{plan}`: {cause}", self.bucket);
                self.conclude(Contender::Plan(plan), false);
            }
            (Err(setback), _) => {
                log::info!("{}: timing waits: {setback:?}", self.bucket);
                self.pause = (1 << self.setbacks.min(MOST_DOUBLINGS)) - 1;
                self.setbacks += 1;
                return false;
            }
        }
        self.setbacks = 0;
        true
    }

    fn challenger(&self) -> Option<Contender> {
        match &self.step {
            SearchStep::Admit(challenger) | SearchStep::Duel(Duel { challenger, .. }) => Some(*challenger),
            _ => None,
        }
    }

    fn take_step(&mut self, bench: &mut impl Bench) -> Result<(), Setback> {
        let champion = self.progress.champion;
        match &mut self.step {
            SearchStep::Prepare => {
                bench.prepare(Contender::Plan(champion))?;
                self.step = match &self.progress {
                    Progress { is_over: true, .. } => SearchStep::Admit(Contender::Burn),
                    Progress { tried, .. } if tried.is_empty() => SearchStep::Vouch(Vec::new()),
                    _ => SearchStep::Choose,
                };
            }
            SearchStep::Vouch(witnesses) => {
                let witnesses = std::mem::take(witnesses);
                let outcome = self.vouch(&witnesses, bench);
                if outcome == Err(Setback::Pending) {
                    self.step = SearchStep::Vouch(witnesses);
                }
                return outcome;
            }
            SearchStep::Choose => self.choose(bench)?,
            SearchStep::Admit(challenger) => {
                match *challenger {
                    Contender::Burn => bench.prepare(Contender::Burn)?,
                    Contender::Plan(plan) if bench.compare(plan, &[champion])?[0] => {}
                    Contender::Plan(_) => {
                        return Err(Setback::Broken(format!("its result differs from that of `{champion}`")));
                    }
                }
                self.step = SearchStep::Duel(Duel::new(*challenger));
            }
            SearchStep::Duel(duel) => {
                if let Some(wins) = duel.step(champion, bench)? {
                    let (challenger, bucket, ratio) = (duel.challenger, self.bucket, duel.median());
                    match challenger {
                        Contender::Plan(plan) => {
                            log::debug!("{bucket}: `{plan}` took {ratio:.2} times as long as `{champion}`")
                        }
                        Contender::Burn => {
                            log::info!("{bucket}: Burn's kernel took {ratio:.2} times as long as `{champion}`")
                        }
                    }
                    self.conclude(challenger, wins);
                }
            }
        }
        Ok(())
    }

    /// The pick may itself be wrong, so it judges nothing until a simple plan agrees with it. If one does not, a second
    /// decides between them. If all three differ, the result is rounding error, as when terms cancel.
    fn vouch(&mut self, witnesses: &[Plan], bench: &mut impl Bench) -> Result<(), Setback> {
        let champion = self.progress.champion;
        let others = [&[champion], witnesses].concat();
        let witness = challengers::witness(&bench.ranking(), &others);
        match witness.map(|witness| Ok((witness, bench.compare(witness, &others)?))).transpose()? {
            Some((witness, agrees)) if agrees == [false] => {
                self.step = SearchStep::Vouch(vec![witness]);
                return Ok(());
            }
            Some((_, agrees)) if agrees == [false, true] => {
                log::warn!("{}: dropping `{champion}`: its result differs from that of two simpler plans", self.bucket);
                self.progress.champion = witnesses[0];
            }
            Some((_, agrees)) if agrees[0] => {}
            None if witnesses.is_empty() => {}
            _ => return Err(Setback::Inconclusive),
        }
        self.progress.tried.push(champion);
        self.step = SearchStep::Choose;
        Ok(())
    }

    fn choose(&mut self, bench: &mut impl Bench) -> Result<(), Setback> {
        let Progress { champion, tried, is_over, .. } = &mut self.progress;
        let mut ranked = bench.ranking();
        ranked.retain(|it| it.plan != *champion);
        let mut next = self.earlier.take().filter(|it| !tried.contains(it));
        loop {
            match next.take().or_else(|| challengers::next(&ranked, champion, tried)) {
                Some(plan) if bench.admits(&plan)? => {
                    self.step = SearchStep::Admit(Contender::Plan(plan));
                    return Ok(());
                }
                Some(barred) => {
                    ranked.retain(|it| (it.plan.instruction, it.plan.load) != (barred.instruction, barred.load))
                }
                None => break,
            }
        }
        log::info!("{}: `{champion}` is the fastest; the search began at `{}`", self.bucket, tried[0]);
        (*is_over, self.step) = (true, SearchStep::Admit(Contender::Burn));
        Ok(())
    }

    fn conclude(&mut self, challenger: Contender, wins: bool) {
        match challenger {
            Contender::Burn => self.progress.burn_wins = Some(wins),
            Contender::Plan(plan) => {
                self.progress.tried.push(plan);
                if wins {
                    self.progress.champion = plan;
                }
            }
        }
        self.step = SearchStep::Choose;
    }
}

#[cfg(test)]
mod tests;
