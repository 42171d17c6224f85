//! Runs plans on a live problem, into a result of their own.

use cubecl::future::block_on;

use super::bench::{Bench, Contender, Setback};
use super::checks::Verdict;
use super::deferred::Deferred;
use super::digest::{Digest, tolerance};
use super::rank::Candidate;
use super::{Rival, Tunable, confirm, cost};
use crate::tile::{Element, Executor, Plan, Readback, Refusal, Rows, Space};
use crate::timing;

/// NaN in f32, and twice over in f16 and bf16.
const POISON: u32 = 0x7fc0_7fc0;
/// An empty timing is taken this many times in all.
const TRIES: usize = 3;

/// The plans that a trial draws on.
pub trait Plans: Sync {
    fn ranking(&self) -> Vec<Candidate>;
    fn verdict(&self, plan: &Plan) -> Verdict;
}

/// The answer to the last question of a kind, if it has not been collected.
type Awaited<Q, A> = Option<(Q, Deferred<Result<A, Refusal>>)>;

/// What a bucket's trials have asked the device. None for an answer means that it showed nothing.
#[derive(Default)]
pub struct Questions {
    preparation: Awaited<Contender, Option<()>>,
    agreement: Awaited<Vec<Plan>, Option<Vec<bool>>>,
    race: Awaited<(Plan, Contender), Option<[f64; 2]>>,
}

/// One buffer takes every plan's result. It is gone before the caller allocates the real one.
pub struct Trial<'a> {
    executor: &'a Executor,
    problem: &'a dyn Tunable,
    plans: &'a dyn Plans,
    rival: Option<Rival<'a>>,
    questions: &'a mut Questions,
    result: Rows,
    /// Filling it pushes the operands out of the caches.
    eviction: Option<Rows>,
    ranking: Option<Vec<Candidate>>,
}

impl<'a> Trial<'a> {
    pub fn new(
        executor: &'a Executor,
        problem: &'a dyn Tunable,
        plans: &'a dyn Plans,
        rival: Option<Rival<'a>>,
        questions: &'a mut Questions,
    ) -> Self {
        let ([rows, columns], element) = problem.result();
        let result = executor.rows(rows, columns, element);
        Self { executor, problem, plans, rival, questions, result, eviction: None, ranking: None }
    }

    /// For many runs within one call, which would otherwise find in a cache what the program has to fetch.
    pub fn with_cold_caches(self) -> Self {
        let bytes = cost::eviction_bytes(&self.executor.hardware);
        let eviction = self.problem.has_cold_operand().then(|| self.executor.rows(1, bytes / 4, Element::F32));
        Self { eviction: eviction.filter(|it| confirm(&self.executor.client, [&it.buffer]).is_ok()), ..self }
    }

    fn launch(&self, contender: Contender) -> Result<(), Refusal> {
        match contender {
            Contender::Plan(plan) => self.problem.run(self.executor, plan, &self.result),
            Contender::Burn => self.rival.expect("a search turns to Burn only in a call that offers it")(&self.result),
        }
    }

    /// Poison shows a cell that a plan left unwritten, which the previous plan's value would hide.
    fn run(&self, contender: Contender) -> Result<(), Refusal> {
        self.executor.fill(&self.result.buffer, POISON)?;
        self.launch(contender)?;
        confirm(&self.executor.client, [&self.result.buffer])
    }

    /// Where it may, it waits, so that the device holds one digest at a time.
    fn digest(&self, plan: Plan) -> Result<Readback<Digest>, Refusal> {
        self.run(Contender::Plan(plan))?;
        let digest = Digest::of(self.executor, &self.result, self.problem.result().0.iter().product())?;
        if self.executor.may_block { block_on(digest).map(known) } else { Ok(digest) }
    }

    /// Only `plan` can be to blame for a failure.
    fn agreement(&self, plan: Plan, others: &[Plan]) -> Result<Readback<Option<Vec<bool>>>, Refusal> {
        let (element, additions) = (self.problem.signature().element, self.problem.additions());
        let launched = others.iter().map(|it| Ok((self.digest(*it)?, tolerance(element, additions, [&plan, it]))));
        let Ok(trusted) = launched.collect::<Result<Vec<_>, Refusal>>() else { return Ok(known(None)) };
        let digest = self.digest(plan)?;
        Ok(Box::pin(async move {
            let (digest, mut agrees, mut can_judge) = (digest.await?, Vec::new(), false);
            for (theirs, allowed) in trusted {
                let Ok(theirs) = theirs.await else { return Ok(None) };
                can_judge |= theirs.can_judge();
                agrees.push(theirs.can_judge() && theirs.matches(&digest, allowed));
            }
            Ok(can_judge.then_some(agrees))
        }))
    }

    fn timing(&self, contender: Contender) -> Result<Readback<Option<f64>>, Refusal> {
        let client = &self.executor.client;
        if self.eviction.as_ref().is_some_and(|it| self.executor.fill(&it.buffer, 0).is_err()) {
            return Ok(known(None));
        }
        let Ok((outcome, reading)) = client.profile(|| self.launch(contender), "burn-tile") else {
            return Ok(known(None));
        };
        // A launch that failed is over in no time.
        outcome.and_then(|()| confirm(client, [&self.result.buffer]))?;
        Ok(Box::pin(async { Ok(timing::seconds(reading).await) }))
    }

    fn timings(&self, champion: Plan, challenger: Contender) -> Result<Readback<Option<[f64; 2]>>, Refusal> {
        let Ok(first) = self.timing(Contender::Plan(champion)) else { return Ok(known(None)) };
        let second = self.timing(challenger)?;
        Ok(Box::pin(async { Ok(first.await?.zip(second.await?).map(Into::into)) }))
    }

    fn exercises(&self, contender: Contender) -> Result<(), Setback> {
        let is_idle = matches!(contender, Contender::Plan(plan) if !self.problem.exercises(&plan));
        if is_idle { Err(Setback::Inconclusive) } else { Ok(()) }
    }

    /// Makes the `launches`, unless an earlier call has asked the same `question`.
    fn ask<Q: PartialEq, A: Send + 'static>(
        &mut self,
        kind: fn(&mut Questions) -> &mut Awaited<Q, Option<A>>,
        question: Q,
        launches: impl FnOnce(&Self) -> Result<Readback<Option<A>>, Refusal>,
    ) -> Result<A, Setback> {
        let answer = match kind(self.questions).take() {
            Some((asked, answer)) if asked == question => answer,
            _ => Deferred::of_trial(self.executor, || launches(self)),
        };
        let Some(outcome) = answer.take() else {
            *kind(self.questions) = Some((question, answer));
            return Err(Setback::Pending);
        };
        outcome.map_err(setback)?.ok_or(Setback::Inconclusive)
    }
}

fn known<T: Send + 'static>(answer: T) -> Readback<T> {
    Box::pin(std::future::ready(Ok(answer)))
}

impl Bench for Trial<'_> {
    fn space(&self) -> Space {
        self.problem.signature().space
    }

    fn ranking(&mut self) -> Vec<Candidate> {
        let ranking = self.ranking.take().unwrap_or_else(|| {
            self.plans.ranking().into_iter().filter(|it| self.problem.exercises(&it.plan)).collect()
        });
        self.ranking.insert(ranking).clone()
    }

    fn admits(&mut self, plan: &Plan) -> Result<bool, Setback> {
        match self.problem.exercises(plan).then(|| self.plans.verdict(plan)) {
            Some(Verdict::Running) => Err(Setback::Pending),
            verdict => Ok(verdict == Some(Verdict::Passed)),
        }
    }

    fn prepare(&mut self, contender: Contender) -> Result<(), Setback> {
        let launches = |trial: &Self| trial.run(contender).map(|()| known(Some(())));
        self.ask(|it| &mut it.preparation, contender, launches)
    }

    fn compare(&mut self, plan: Plan, others: &[Plan]) -> Result<Vec<bool>, Setback> {
        self.exercises(Contender::Plan(plan))?;
        let question = [&[plan], others].concat();
        self.ask(|it| &mut it.agreement, question, |trial| trial.agreement(plan, others))
    }

    fn time(&mut self, contender: Contender) -> Result<f64, Setback> {
        self.exercises(contender)?;
        for _ in 0..TRIES {
            if let Some(seconds) = self.timing(contender).and_then(block_on).map_err(setback)? {
                return Ok(seconds);
            }
        }
        Err(Setback::Inconclusive)
    }

    fn answers_later(&self) -> bool {
        !self.executor.may_block
    }

    fn race(&mut self, champion: Plan, challenger: Contender) -> Result<f64, Setback> {
        [Contender::Plan(champion), challenger].into_iter().try_for_each(|it| self.exercises(it))?;
        let launches = |trial: &Self| trial.timings(champion, challenger);
        let [to_beat, seconds] = self.ask(|it| &mut it.race, (champion, challenger), launches)?;
        Ok(seconds / to_beat)
    }

    fn drain(&mut self) {
        if self.executor.may_block {
            // A fault of the device also fails the next read, which is where the program learns of it.
            let _ = block_on(self.executor.client.sync());
        }
    }
}

fn setback(refusal: Refusal) -> Setback {
    match refusal {
        Refusal::Memory(_) => Setback::Inconclusive,
        other => Setback::Broken(other.to_string()),
    }
}
