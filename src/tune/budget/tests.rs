//! Whole programs on simulated devices, with tuning and without.

use std::cell::Cell;
use std::rc::Rc;
use std::sync::Mutex;

use fastrand::Rng;

use super::*;
use crate::lock::locked;
use crate::tile::Plan;
use crate::timing::Rate;
use crate::tune::bench::Contender;
use crate::tune::pick::share_kernels;
use crate::tune::search::{BurnsKernel, Search};
use crate::tune::simulated::{Machine, Simulated};
use crate::tune::turn::Turn;
use crate::tune::usage::Usage;

/// A bucket as the tuner keeps it. Its caller has an epilogue, so each plan that serves is a compile of its own.
struct Operation {
    device: Simulated,
    usage: Usage,
    search: Search,
    served: Vec<Plan>,
    /// The true seconds of the first pick, and of what serves now.
    first_run: f64,
    run: f64,
}

struct Program {
    operations: Vec<Operation>,
    /// The operations of each stretch after which the program waits for a result.
    stretches: Vec<Vec<usize>>,
    budget: Mutex<Budget>,
    is_tuned: bool,
    clock: Rc<Cell<f64>>,
    /// When the device will have run all that has been launched.
    drained: f64,
}

impl Program {
    /// It has made one pass, which compiled its picks.
    fn new(model: &Model, is_tuned: bool) -> Self {
        let clock = Rc::new(Cell::new(0.0));
        let operation = |device: &Simulated| {
            let run = device.seconds(Contender::Plan(device.pick()));
            Operation {
                device: Simulated { clock: clock.clone(), ..device.clone() },
                usage: Usage::with_chance(0.0, Rate::new(device.estimate() / device.bucket.work()), 0.5),
                search: Search::new(device.bucket, Progress::new(device.pick()), None),
                served: Vec::new(),
                first_run: run,
                run,
            }
        };
        let (operations, stretches) = (model.buckets.iter().map(operation).collect(), model.stretches.clone());
        let mut program = Self { operations, stretches, budget: Mutex::default(), is_tuned, clock, drained: 0.0 };
        program.pass(|_, _| {});
        program
    }

    /// Tells `finished` when each call ended, and the seconds that it is worth with no tuning.
    fn pass(&mut self, mut finished: impl FnMut(f64, f64)) {
        for stretch in 0..self.stretches.len() {
            for nth in 0..self.stretches[stretch].len() {
                let operation = self.stretches[stretch][nth];
                self.call(operation);
                let operation = &self.operations[operation];
                finished(self.drained, operation.first_run.max(operation.device.machine.host));
            }
            self.clock.set(self.drained);
        }
    }

    fn call(&mut self, nth: usize) {
        let is_requested = || locked(&self.budget).deadline().is_some();
        let usage = &self.operations[nth].usage;
        if self.is_tuned && ((usage.is_due() && usage.rate.measured().is_some()) || is_requested()) {
            self.tune(nth);
        }
        let Operation { device, usage, search, served, run, .. } = &mut self.operations[nth];
        let (work, champion) = (device.bucket.work(), search.progress.champion);
        if search.progress.burn_wins != Some(true) {
            if usage.count(work) {
                usage.rate.add(device.timing(*run), work);
                usage.watch(device.machine.host / 3.0, false);
            }
            if usage.calls() == 1 && !served.iter().any(|it| share_kernels(it, &champion)) {
                let seconds = device.compile();
                usage.watch(seconds, true);
                if !served.is_empty() {
                    locked(&self.budget).charge_adoption(self.clock.get(), seconds);
                }
                served.push(champion);
            }
        }
        self.clock.set(self.clock.get() + device.machine.host);
        self.drained = self.drained.max(self.clock.get()) + *run;
    }

    fn tune(&mut self, nth: usize) {
        let Operation { device, usage, search, run, .. } = &mut self.operations[nth];
        let (reading, clock) = (usage.read(device.bucket), || self.clock.get());
        let Some(turn) = Turn::ask(&self.budget, &clock, 0, reading, search, BurnsKernel::Untuned) else { return };
        let (champion, compiles, is_brief) =
            (search.progress.champion, device.compiled.len(), turn.depth == Depth::Brief);
        self.clock.set(self.drained.max(clock()));
        turn.take(search, device);
        assert!(device.compiled.len() <= compiles + 1 || !is_brief, "one call waited for two compiles");
        usage.hasten();
        if search.progress.burn_wins == Some(true) {
            *run = device.seconds(Contender::Burn);
        } else if search.progress.champion != champion {
            *run = device.seconds(Contender::Plan(search.progress.champion));
            usage.measure_anew();
        }
    }

    /// The work that it gets done in each of the next minutes.
    fn minutes(&mut self, count: usize) -> Vec<f64> {
        let (start, mut work) = (self.clock.get(), vec![0.0; count]);
        while self.clock.get() < start + count as f64 * MINUTE {
            self.pass(|end, worth| {
                work.get_mut(((end - start) / MINUTE) as usize).into_iter().for_each(|it| *it += worth)
            });
        }
        work
    }

    /// The seconds until an operation runs in less than half of its first time.
    fn time_to_mend(&mut self, nth: usize, limit: f64) -> Option<f64> {
        let start = self.clock.get();
        while self.operations[nth].run > self.operations[nth].first_run / 2.0 && self.clock.get() < start + limit {
            self.pass(|_, _| {});
        }
        Some(self.clock.get() - start).filter(|it| *it < limit)
    }

    /// The compiles that the searches made, and those that led to no winner. It does not take the budget's word.
    fn pauses(&self) -> [usize; 2] {
        let mut counts = [0; 2];
        for Operation { device, served, .. } in &self.operations {
            let bore_fruit = |plan: &&Plan| served.len() > 1 && served.contains(plan);
            let all = device.compiled.len() + usize::from(device.has_burn_tuned);
            counts = [counts[0] + all, counts[1] + all - device.compiled.iter().filter(bore_fruit).count()];
        }
        counts
    }
}

#[derive(Clone)]
struct Model {
    buckets: Vec<Simulated>,
    stretches: Vec<Vec<usize>>,
}

impl Model {
    fn steady_loop(machine: &Machine, extents: [usize; 3]) -> Self {
        Self { buckets: vec![Simulated::new(machine, extents)], stretches: vec![vec![0; 8]] }
    }

    /// The products of six encoder and six decoder layers, for sentences of five lengths and eight tokens of each answer.
    fn encoder_decoder(machine: &Machine, width: usize, batch: usize) -> Self {
        let layers = |rows: usize, keys: usize| {
            let [projection, scores] = [[rows, width, width], [rows, keys, 64]];
            let [up, down] = [[rows, 4 * width, width], [rows, width, 4 * width]];
            [projection, projection, projection, scores, projection, up, down].repeat(6)
        };
        let mut stretches = Vec::new();
        for length in [8, 12, 16, 32, 48] {
            stretches.push(layers(batch * length, length));
            stretches.extend((1..=8).map(|keys| [layers(batch, keys), vec![[batch, 32_768, width]]].concat()));
        }
        let mut shapes = stretches.concat();
        shapes.sort_unstable();
        shapes.dedup();
        let numbered = |stretch: &Vec<[usize; 3]>| stretch.iter().map(|it| shapes.binary_search(it).unwrap()).collect();
        Self {
            buckets: shapes.iter().map(|it| Simulated::new(machine, *it)).collect(),
            stretches: stretches.iter().map(numbered).collect(),
        }
    }

    /// The cost model is off by `scale` for the device, and by up to `spread` either way for each bucket. No other plan
    /// mends that, so a bucket can look slow that is not.
    fn misjudged(&self, scale: f64, spread: f64, seed: u64) -> Self {
        let (mut model, mut random) = (self.clone(), Rng::with_seed(seed));
        for bucket in &mut model.buckets {
            (bucket.scale, bucket.random) = (scale * spread.powf(2.0 * random.f64() - 1.0), random.fork());
        }
        model
    }

    fn planted(mut self, nth: usize, slowness: f64) -> Self {
        self.buckets[nth].slow_kernel = slowness;
        self
    }

    /// The buckets' numbers, from the one that takes the most time.
    fn by_use(&self) -> Vec<usize> {
        let calls = self.stretches.concat();
        let used = |nth: &usize| self.buckets[*nth].estimate() * calls.iter().filter(|it| *it == nth).count() as f64;
        let mut numbers: Vec<usize> = (0..self.buckets.len()).collect();
        numbers.sort_by(|a, b| used(b).total_cmp(&used(a)));
        numbers
    }
}

fn small_model_on_a_cpu() -> Model {
    Model::encoder_decoder(&Machine::software(), 512, 1)
}

fn large_model_on_an_h100() -> Model {
    Model::encoder_decoder(&Machine::h100(), 4096, 128)
}

#[test]
fn each_of_the_first_five_minutes_is_within_a_tenth_and_at_most_five_pauses_gain_nothing() {
    for (model, scale) in [(small_model_on_a_cpu(), 2.0), (large_model_on_an_h100(), 1.2)] {
        assert!(model.buckets.len() >= 30);
        let (mut all_pauses, mut misses) = (0, Vec::new());
        for seed in 0..12 {
            let model = model.misjudged(scale, [2.0, 3.0][seed % 2], seed as u64);
            let (mut tuned, untuned) = (Program::new(&model, true), Program::new(&model, false).minutes(5));
            let ratios: Vec<f64> = tuned.minutes(5).iter().zip(untuned).map(|(ours, theirs)| ours / theirs).collect();
            let [pauses, fruitless] = tuned.pauses();
            let case =
                format!("{}, seed {seed}: {ratios:.2?}, {pauses} pauses", model.buckets[0].machine.hardware.name);
            println!("{case}, {fruitless} fruitless");
            misses.extend((ratios.iter().any(|it| *it < 0.9) || fruitless > 5).then_some(case));
            all_pauses += pauses;
        }
        assert!(misses.is_empty(), "{misses:#?}");
        assert!(all_pauses >= 12, "too few buckets looked slow to try the budget");
    }
}

#[test]
fn a_program_whose_picks_are_good_never_pauses() {
    for (model, scale) in [(small_model_on_a_cpu(), 4.0), (large_model_on_an_h100(), 1.0)] {
        let mut program = Program::new(&model.misjudged(scale, 1.2, 0), true);
        program.minutes(10);
        assert_eq!(program.pauses(), [0, 0], "{}", model.buckets[0].machine.hardware.name);
    }
}

#[test]
fn a_slow_kernel_that_hides_behind_the_host_is_not_worth_a_pause() {
    let model = Model::encoder_decoder(&Machine { host: 100e-6, ..Machine::h100() }, 1024, 1);
    let model = model.clone().planted(model.by_use()[0], 3.0);
    let mut program = Program::new(&model, true);
    program.minutes(5);
    assert_eq!(program.pauses(), [0, 0]);
}

#[test]
fn a_pick_that_is_three_times_too_slow_is_replaced_within_two_minutes() {
    let slowest_compiler = Machine { compile: [6.0; 2], ..Machine::h100() };
    let loops = [
        Model::steady_loop(&Machine::software(), [256, 512, 512]),
        Model::steady_loop(&Machine::software(), [1024, 1024, 2048]),
        Model::steady_loop(&Machine::h100(), [1, 8192, 8192]),
        Model::steady_loop(&Machine::h100(), [8192; 3]),
        Model::steady_loop(&slowest_compiler, [4096; 3]),
        small_model_on_a_cpu(),
    ];
    for (model, seed) in loops.iter().flat_map(|it| (0..4).map(move |seed| (it, seed))) {
        let nth = model.by_use()[0];
        let mut program = Program::new(&model.misjudged(1.0, 1.1, seed).planted(nth, 3.0), true);
        let seconds = program.time_to_mend(nth, 2.0 * MINUTE);
        println!("{}: {seconds:.0?} s", model.buckets[nth].bucket);
        assert!(seconds.is_some() && !program.operations[nth].device.has_burn_tuned, "{}", model.buckets[nth].bucket);
    }
}

#[test]
fn the_bucket_with_the_most_to_gain_is_mended_first() {
    let model = large_model_on_an_h100();
    let (most, less) = (model.by_use()[0], model.by_use()[2]);
    let mut program = Program::new(&model.planted(most, 4.0).planted(less, 4.0), true);
    assert!(program.time_to_mend(most, 5.0 * MINUTE).is_some() && program.operations[less].device.compiled.is_empty());
    assert!(program.time_to_mend(less, 10.0 * MINUTE).is_some());
}

#[test]
fn burns_tuning_starts_unasked_only_for_a_bucket_that_stays_far_off() {
    for (machine, extents) in [(Machine::software(), [256, 512, 512]), (Machine::h100(), [4096; 3])] {
        for (scale, is_far_off) in [(2.0, false), (5.0, true)] {
            let mut model = Model::steady_loop(&machine, extents).misjudged(scale, 1.0, 0);
            model.buckets[0].burn = 0.3;
            let mut program = Program::new(&model, true);
            let is_mended = program.time_to_mend(0, 15.0 * MINUTE).is_some();
            assert_eq!([is_mended, program.operations[0].device.has_burn_tuned], [is_far_off; 2], "{extents:?}");
        }
    }
}

#[test]
fn a_requested_search_takes_its_time_and_begins_where_the_most_is_to_be_gained() {
    for model in [small_model_on_a_cpu(), large_model_on_an_h100()] {
        let (nth, least) = (model.by_use()[1], model.by_use()[model.buckets.len() - 1]);
        let mut program = Program::new(&model.planted(nth, 3.0), true);
        locked(&program.budget).set_deadline(Some(0.0));
        program.pass(|_, _| {});
        assert_eq!(program.pauses(), [0, 0]);

        let deadline = program.clock.get() + MINUTE;
        locked(&program.budget).set_deadline(Some(deadline));
        program.minutes(2);
        let Operation { run, first_run, device, .. } = &program.operations[nth];
        assert!(*run < first_run / 2.0, "{} compiled {:?}", device.bucket, program.pauses());
        let Tuning { time, waiting, .. } = locked(&program.budget).totals();
        assert!((30.0..MINUTE + 12.0).contains(&time.as_secs_f64()) && waiting > 0, "{time:?}");
        assert!(program.operations[least].device.compiled.is_empty());
    }
}
