//! The policy on simulated devices, whose true times are the cost model's with an error for each kernel.

use std::collections::HashSet;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use fastrand::Rng;

use super::*;
use crate::Determinism;
use crate::kernels::matmul::ProductFamily;
use crate::testing::CudaCompiler;
use crate::testing::signature;
use crate::tile::{Element, Hardware, Merge, Space};
use crate::tune::rank::{Candidate, rank};

struct Simulated {
    bucket: Signature,
    ranked: Vec<Candidate>,
    /// Seconds for a compile.
    compile: f64,
    /// The pick, and its time as a multiple of the model's best.
    planted: (Plan, f64),
    /// Likewise for Burn's kernel.
    burn: f64,
    wrong: Vec<Plan>,
    /// Each plan's result is its own rounding error.
    is_noise: bool,
    /// The share of timings that come back empty.
    empty: f64,
    random: Rng,
    compiled: HashSet<Plan>,
    runs: usize,
    cost: f64,
}

impl Simulated {
    fn new(hardware: &Hardware, compile: f64, extents: [usize; 3]) -> Self {
        let bucket = signature(extents, "NN", Element::F16).bucket();
        let mut ranked = rank(&ProductFamily::AnyLoad, &bucket, hardware, Determinism::Off);
        let planted = (ranked[0].plan, 1.0);
        // A search copies the ranking at each turn.
        let mut nth = 0;
        ranked.retain(|_| (nth < 300 || nth % 20 == 0, nth += 1).0);
        let (random, compiled) = (Rng::with_seed(1), HashSet::new());
        Self {
            bucket,
            ranked,
            compile,
            planted,
            burn: 2.0,
            wrong: Vec::new(),
            is_noise: false,
            empty: 0.0,
            random,
            compiled,
            runs: 0,
            cost: 0.0,
        }
    }

    fn h100(extents: [usize; 3]) -> Self {
        Self::new(&Hardware::h100(CudaCompiler::Cpp), 2.0, extents)
    }

    fn m1(extents: [usize; 3]) -> Self {
        Self::new(&Hardware { processors: 8, ..Hardware::apple_m1() }, 0.3, extents)
    }

    fn seconds(&self, contender: Contender) -> f64 {
        let best = self.ranked[0].estimate.as_secs_f64();
        match contender {
            Contender::Burn => best * self.burn,
            Contender::Plan(plan) if plan == self.planted.0 => best * self.planted.1,
            Contender::Plan(plan) => {
                let hash = BuildHasherDefault::<DefaultHasher>::default().hash_one(plan.with_merge(Merge::Whole));
                let estimate = self.ranked.iter().find(|it| it.plan == plan).unwrap().estimate;
                estimate.as_secs_f64() * (0.9 + 0.3 * hash as f64 / u64::MAX as f64)
            }
        }
    }

    fn run(&mut self, contender: Contender) -> f64 {
        if matches!(contender, Contender::Plan(plan) if self.compiled.insert(plan)) {
            self.cost += self.compile;
        }
        self.runs += 1;
        self.cost += self.seconds(contender);
        self.seconds(contender)
    }

    fn search(&self) -> Search {
        Search::new(self.bucket, Progress::new(self.planted.0), None)
    }

    /// Calls the bucket until its search is settled, or for `most_steps`. Gives what each stretch of calls ran on, and
    /// its seconds.
    fn play(&mut self, search: &mut Search, most_steps: usize) -> Vec<(Contender, f64)> {
        let (mut used, mut history) = (0.0, Vec::new());
        for _ in 0..most_steps {
            let current = Contender::Plan(search.progress.champion);
            let call = self.seconds(current);
            let Some(due) = search.due_at(Some(burns_tuning(call))) else { break };
            let seconds = ((due - used) / call).ceil().max(1.0) * call;
            used += seconds;
            history.push((current, seconds));
            let (compiles, runs, starts_burn) = (self.compiled.len(), self.runs, search.starts_burn());
            if !search.is_pausing() {
                search.advance(self);
            }
            assert!(self.compiled.len() <= compiles + 1 && self.runs <= runs + 3, "one call waited too long");
            assert!(!starts_burn || used >= burns_tuning(call), "Burn's tuning would not repay itself");
        }
        history
    }
}

impl Bench for Simulated {
    fn space(&self) -> Space {
        self.bucket.space
    }

    fn ranking(&mut self) -> Vec<Candidate> {
        self.ranked.clone()
    }

    fn admits(&mut self, _: &Plan) -> Result<bool, Setback> {
        Ok(true)
    }

    fn answers_later(&self) -> bool {
        false
    }

    fn race(&mut self, champion: Plan, challenger: Contender) -> Result<f64, Setback> {
        Ok(self.time(challenger)? / self.time(Contender::Plan(champion))?)
    }

    fn prepare(&mut self, contender: Contender) -> Result<(), Setback> {
        if contender == Contender::Burn {
            if self.burn.is_nan() {
                return Err(Setback::Broken("no kernel".into()));
            }
            self.cost +=
                30.0 * self.compile + 450.0 * self.seconds(contender).max(self.ranked[0].estimate.as_secs_f64());
        }
        self.run(contender);
        Ok(())
    }

    fn compare(&mut self, plan: Plan, others: &[Plan]) -> Result<Vec<bool>, Setback> {
        for plan in others.iter().chain([&plan]) {
            self.run(Contender::Plan(*plan));
        }
        Ok(others
            .iter()
            .map(|other| !self.is_noise && !self.wrong.contains(other) && !self.wrong.contains(&plan))
            .collect())
    }

    fn time(&mut self, contender: Contender) -> Result<f64, Setback> {
        // One run in twenty meets another program's work.
        let noise = if self.random.f64() < 0.05 { 3.0 } else { 0.97 + 0.06 * self.random.f64() };
        let seconds = self.run(contender) * noise;
        if self.random.f64() < self.empty { Err(Setback::Inconclusive) } else { Ok(seconds) }
    }

    fn cost(&self) -> f64 {
        self.cost
    }
}

const SHAPES: [[usize; 3]; 3] = [[1, 4096, 4096], [64, 64, 65_536], [4096; 3]];

/// The seconds that calls took beyond what they would have on `best`.
fn loss(device: &Simulated, history: &[(Contender, f64)], best: Contender) -> f64 {
    history.iter().map(|(ran, seconds)| seconds * (1.0 - device.seconds(best) / device.seconds(*ran))).sum()
}

#[test]
fn a_wrong_pick_costs_two_seconds_beyond_finding_out() {
    for make in [Simulated::h100, Simulated::m1] {
        for shape in SHAPES {
            let ranked = make(shape);
            for (ours, burns) in [(1.0, 2.0), (1.5, 2.0), (20.0, 2.0), (1.0, 0.7), (1.0, 0.02), (20.0, 0.3)] {
                let mut device = Simulated { planted: (ranked.planted.0, ours), burn: burns, ..ranked.fresh() };
                let mut search = device.search();
                let history = device.play(&mut search, 5000);
                let Progress { champion, burn_wins, .. } = search.progress;
                assert_eq!(burn_wins, Some(burns < 1.0), "{shape:?} {ours} {burns}");
                assert!(device.seconds(Contender::Plan(champion)) <= 1.25 * device.ranked[0].estimate.as_secs_f64());

                let best = if burns < 1.0 { Contender::Burn } else { Contender::Plan(champion) };
                let (lost, cost) = (loss(&device, &history, best), device.cost);
                println!("{shape:?}, pick {ours}x, Burn {burns}x: lost {lost:.1} s, and finding out took {cost:.1} s");
                assert!(lost <= 2.5 + cost, "{shape:?} {ours} {burns}: lost {lost} s at a cost of {cost} s");
                assert!(history[0].1 >= GRACE);
            }
        }
    }
}

impl Simulated {
    fn fresh(&self) -> Self {
        Self {
            ranked: self.ranked.clone(),
            wrong: Vec::new(),
            random: self.random.clone(),
            compiled: HashSet::new(),
            ..*self
        }
    }
}

/// The bound on the whole search would hide a slow start.
#[test]
fn a_very_slow_pick_falls_to_the_first_challenger() {
    for mut device in SHAPES.into_iter().flat_map(|shape| [Simulated::h100(shape), Simulated::m1(shape)]) {
        device.planted.1 = 20.0;
        let (mut search, pick) = (device.search(), Contender::Plan(device.planted.0));
        let history = device.play(&mut search, 5000);
        let on_pick: f64 = history.iter().filter(|(ran, _)| *ran == pick).map(|(_, seconds)| seconds).sum();
        assert!(on_pick <= GRACE + 3.0 * device.compile + 12.0 * device.seconds(pick), "{on_pick} s");
    }
}

#[test]
fn a_wrong_pick_is_found_out_and_judges_nobody() {
    let mut device = Simulated::m1(SHAPES[1]);
    (device.planted.1, device.wrong) = (0.1, vec![device.planted.0, device.ranked[1].plan]);
    let mut search = device.search();
    device.play(&mut search, 5000);
    assert!(search.progress.is_over && !device.wrong.contains(&search.progress.champion));
    assert!(device.seconds(Contender::Plan(search.progress.champion)) <= 1.3 * device.ranked[0].estimate.as_secs_f64());
}

#[test]
fn nothing_is_concluded_from_noise_from_empty_timings_or_from_a_rival_that_fails() {
    let device = Simulated::m1(SHAPES[0]);
    let outcome = |mut device: Simulated| {
        let mut search = device.search();
        device.play(&mut search, 5000);
        (search.progress, device.runs)
    };
    let (progress, _) = outcome(Simulated { is_noise: true, ..device.fresh() });
    assert!(progress.tried.is_empty() && progress.champion == device.planted.0);

    let (progress, runs) = outcome(Simulated { empty: 1.0, ..device.fresh() });
    assert!(progress.tried.len() == 1 && !progress.is_over && runs < 30, "{runs} runs");
    assert_eq!(outcome(Simulated { empty: 0.2, ..device.fresh() }).0.burn_wins, Some(false));

    let (progress, _) = outcome(Simulated { burn: f64::NAN, ..device.fresh() });
    assert!(progress.is_over && progress.burn_wins.is_none());
}

#[test]
fn a_search_that_is_cut_short_goes_on_where_it_was() {
    let mut device = Simulated::m1(SHAPES[2]);
    let mut search = device.search();
    device.play(&mut search, 60);
    let tried = search.progress.tried.clone();
    assert!(tried.len() > 2 && !search.progress.is_over);

    let (mut device, champion) = (device.fresh(), search.progress.champion);
    let mut resumed = Search::new(device.bucket, search.progress, None);
    device.play(&mut resumed, 5000);
    assert!(resumed.progress.is_over && tried.iter().all(|it| *it == champion || !device.compiled.contains(it)));
}
