//! Runs plans on a live problem, into a result of their own.

use std::time::Instant;

use super::bench::{Bench, Contender, Setback};
use super::digest::{Digest, tolerance};
use super::rank::Candidate;
use super::{Rival, Tunable, confirm, cost};
use crate::tile::{Element, Executor, Plan, Refusal, Rows, Space};
use crate::timing;

/// NaN in f32, and twice over in f16 and bf16.
const POISON: u32 = 0x7fc0_7fc0;
/// An empty timing is taken this many times in all.
const TRIES: usize = 3;

/// The plans that a trial draws on.
pub trait Plans: Sync {
    fn ranking(&self) -> Vec<Candidate>;
    fn passes_checks(&self, plan: &Plan) -> bool;
}

/// One buffer takes every plan's result. It is gone before the caller allocates the real one.
pub struct Trial<'a> {
    executor: &'a Executor,
    problem: &'a dyn Tunable,
    plans: &'a dyn Plans,
    rival: Option<Rival<'a>>,
    result: Rows,
    /// Filling it pushes the operands out of the caches.
    eviction: Option<Rows>,
    ranking: Option<Vec<Candidate>>,
    /// The device's seconds for an untimed run.
    usual_run: f64,
    cost: f64,
}

impl<'a> Trial<'a> {
    pub fn new(
        executor: &'a Executor,
        problem: &'a dyn Tunable,
        plans: &'a dyn Plans,
        rival: Option<Rival<'a>>,
        usual_run: f64,
    ) -> Self {
        let ([rows, columns], element) = problem.result();
        let result = executor.rows(rows, columns, element);
        Self { executor, problem, plans, rival, result, eviction: None, ranking: None, usual_run, cost: 0.0 }
    }

    /// For many runs within one call, which would otherwise find in a cache what the program has to fetch.
    pub fn with_cold_caches(self) -> Self {
        let bytes = cost::eviction_bytes(&self.executor.hardware);
        let eviction = self.problem.has_cold_operand().then(|| self.executor.rows(1, bytes / 4, Element::F32));
        Self { eviction: eviction.filter(|it| confirm(&self.executor.client, [&it.buffer]).is_ok()), ..self }
    }

    /// The host's time is a cost, unlike its wait for the program's own launches.
    fn on_host<R>(&mut self, work: impl FnOnce(&Self) -> R) -> R {
        let start = Instant::now();
        let result = work(self);
        self.cost += start.elapsed().as_secs_f64();
        result
    }

    fn launch(&self, contender: Contender) -> Result<(), Refusal> {
        match contender {
            Contender::Plan(plan) => self.problem.run(self.executor, plan, &self.result),
            Contender::Burn => self.rival.expect("a search turns to Burn only in a call that offers it")(&self.result),
        }
    }

    /// Poison shows a cell that a plan left unwritten, which the previous plan's value would hide.
    fn run(&mut self, contender: Contender) -> Result<(), Setback> {
        self.cost += self.usual_run;
        let outcome = self.on_host(|trial| {
            trial.executor.fill(&trial.result.buffer, POISON)?;
            trial.launch(contender)?;
            confirm(&trial.executor.client, [&trial.result.buffer])
        });
        outcome.map_err(setback)
    }

    fn digest(&mut self, plan: Plan) -> Result<Digest, Setback> {
        self.run(Contender::Plan(plan))?;
        Digest::of(self.executor, &self.result, self.problem.result().0.iter().product()).map_err(setback)
    }
}

impl Bench for Trial<'_> {
    fn space(&self) -> Space {
        self.problem.signature().space
    }

    fn ranking(&mut self) -> Vec<Candidate> {
        let ranking = self.ranking.take().unwrap_or_else(|| {
            self.on_host(|trial| {
                trial.plans.ranking().into_iter().filter(|it| trial.problem.exercises(&it.plan)).collect()
            })
        });
        self.ranking.insert(ranking).clone()
    }

    fn admits(&mut self, plan: &Plan) -> bool {
        self.on_host(|trial| trial.problem.exercises(plan) && trial.plans.passes_checks(plan))
    }

    fn prepare(&mut self, contender: Contender) -> Result<(), Setback> {
        self.run(contender)
    }

    fn compare(&mut self, plan: Plan, others: &[Plan]) -> Result<Vec<bool>, Setback> {
        let trusted = others.iter().map(|other| self.digest(*other).map_err(|_| Setback::Inconclusive));
        let trusted = trusted.collect::<Result<Vec<_>, _>>()?;
        if !self.problem.exercises(&plan) || !trusted.iter().any(Digest::can_judge) {
            return Err(Setback::Inconclusive);
        }
        let (digest, signature) = (self.digest(plan)?, self.problem.signature());
        let allowed = |other| tolerance(signature.element, self.problem.additions(), [&plan, other]);
        Ok(trusted
            .iter()
            .zip(others)
            .map(|(theirs, other)| theirs.can_judge() && theirs.matches(&digest, allowed(other)))
            .collect())
    }

    fn time(&mut self, contender: Contender) -> Result<f64, Setback> {
        if matches!(contender, Contender::Plan(plan) if !self.problem.exercises(&plan)) {
            return Err(Setback::Inconclusive);
        }
        let executor = self.executor;
        for _ in 0..TRIES {
            if let Some(eviction) = &self.eviction {
                executor.fill(&eviction.buffer, 0).map_err(|_| Setback::Inconclusive)?;
            }
            let Ok((outcome, reading)) = executor.client.profile(|| self.launch(contender), "burn-tile") else {
                continue;
            };
            // A launch that failed is over in no time.
            outcome.and_then(|()| confirm(&executor.client, [&self.result.buffer])).map_err(setback)?;
            if let Some(seconds) = timing::seconds(reading) {
                self.cost += seconds;
                return Ok(seconds);
            }
        }
        Err(Setback::Inconclusive)
    }

    fn cost(&self) -> f64 {
        self.cost
    }
}

fn setback(refusal: Refusal) -> Setback {
    match refusal {
        Refusal::Memory(_) => Setback::Inconclusive,
        other => Setback::Broken(other.to_string()),
    }
}
