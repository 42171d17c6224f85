//! Searches on the real device.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use super::Tuner;
use super::tests::fresh_tuner;
use crate::kernels::matmul::Product;
use crate::lock::locked;
use crate::report::Source;
use crate::signature::Signature;
use crate::testing::{client, integer_product, read};
use crate::tile::{Class, Element, Executor, Hardware, Load, Plan, Refusal, Rows};
use crate::tune::store::Record;
use crate::tune::{Family, Tunable};
use crate::{Config, Determinism, Reason, Tune};

/// A product that notes each plan that runs. One of them may compute something else, or nothing.
struct Watched {
    right: Product,
    fault: Option<(Plan, Option<Product>)>,
    runs: Mutex<Vec<Plan>>,
}

impl Tunable for Watched {
    fn signature(&self) -> Signature {
        self.right.signature()
    }

    fn family(&self) -> Arc<dyn Family> {
        self.right.family()
    }

    fn result(&self) -> ([usize; 2], Element) {
        self.right.result()
    }

    fn run(&self, executor: &Executor, plan: Plan, result: &Rows) -> Result<(), Refusal> {
        locked(&self.runs).push(plan);
        let product = self.fault.as_ref().filter(|it| it.0 == plan).map_or(Some(&self.right), |it| it.1.as_ref());
        product.map_or(Ok(()), |it| it.run(executor, plan, result))
    }
}

impl Watched {
    fn new(right: &Product, fault: Option<(Plan, Option<Product>)>) -> Self {
        Self { right: right.clone(), fault, runs: Mutex::default() }
    }

    /// The plan that served the call, and its result.
    fn call(&self, tuner: &Tuner, config: &Config) -> (Plan, Vec<f32>) {
        let ([rows, columns], element) = self.result();
        let result = tuner.rows(rows, columns, element);
        let plan = tuner.run(self, config, None, |it| self.run(tuner, it.plan, &result).map(|()| it.plan)).unwrap();
        (plan, read(&tuner.client, &result.buffer))
    }

    fn record(&self, tuner: &Tuner) -> Record {
        locked(&tuner.choices).record(&*self.family(), &self.signature().bucket(), &tuner.hardware)
    }
}

fn own() -> Hardware {
    Hardware::of(client().properties())
}

/// As a new process would have it.
fn reopened(tuner: &Tuner) -> Tuner {
    Tuner::new(Executor::clone(tuner))
}

#[test]
fn neither_a_wrong_pick_nor_a_wrong_challenger_wins() {
    let (right, expected) = integer_product(&client(), [4, 4, 256], "NN", 1);
    let mut short = right.clone();
    short.space.k -= 4;
    let (full, ranked) =
        (Config::default().with_tune(Tune::Full), fresh_tuner(own()).candidates(&right, &Config::default()));
    let challenger = ranked.iter().find(|it| it.plan.partitioning != ranked[0].plan.partitioning).unwrap().plan;
    for fault in [(ranked[0].plan, Some(short)), (challenger, None)] {
        let (wrong, problem) = (fault.0, Watched::new(&right, Some(fault)));
        let (plan, result) = problem.call(&fresh_tuner(own()), &full);
        assert!(plan != wrong && result == expected && locked(&problem.runs).contains(&wrong));
    }
}

#[test]
fn a_planted_slow_plan_is_replaced_a_step_at_a_time_across_runs() {
    let (right, expected) = integer_product(&client(), [8, 8, 1 << 16], "NN", 1);
    let (problem, config, mut tuner) = (Watched::new(&right, None), Config::default(), fresh_tuner(own()));
    let slow: Plan = "m1x1x1 n1x1x1 k1x1x1 v1 fma direct whole".parse().unwrap();
    let entry = |tuner: &Tuner| tuner.recall(&problem, right.signature().bucket(), &config);
    let plant = |tuner: &Tuner| locked(&entry(tuner).state).choose(Ok((slow, Source::Model)));
    let used = |tuner: &Tuner| locked(&entry(tuner).state).usage.seconds;

    plant(&tuner);
    while problem.record(&tuner).used == 0.0 {
        problem.call(&tuner, &config);
    }
    tuner = reopened(&tuner);
    plant(&tuner);
    assert!(used(&tuner) > 0.0);

    let mut compiled = vec![slow];
    let winner = loop {
        locked(&problem.runs).clear();
        let (plan, result) = problem.call(&tuner, &config);
        let runs = locked(&problem.runs).clone();
        assert!(result == expected && runs.len() <= 4, "{runs:?}");
        let new: Vec<Plan> = runs.into_iter().filter(|it| !compiled.contains(it)).collect();
        assert!(new.len() <= 1, "{new:?}");
        compiled.extend(new);
        if plan != slow {
            break plan;
        }
    };
    let progress = problem.record(&tuner).progress.unwrap();
    println!("replaced after {:.1} s of use, and {:.1} s of finding out", used(&tuner), progress.debt);
    assert_eq!(compiled, [slow, winner], "only the winner was compiled");
    assert!(progress.champion == winner && progress.tried == [slow, winner] && !progress.is_over);
    assert_eq!(problem.call(&reopened(&tuner), &config).0, winner);
}

#[test]
fn a_device_that_no_model_describes_starts_on_burn() {
    let tuner = fresh_tuner(Hardware {
        class: Class::Threads,
        processors: 1,
        plane: 1,
        max_units: 2,
        fragments: Vec::new(),
        ..own()
    });
    let (product, _) = integer_product(&client(), [2, 2, 8], "NN", 1);
    let (slow, _) = integer_product(&client(), [64, 64, 2048], "NN", 1);
    let (rival_runs, result) = (AtomicUsize::new(0), tuner.rows(64, 64, Element::F32));
    let rival = |_: &Rows| {
        rival_runs.fetch_add(1, Ordering::Relaxed);
        slow.run(&tuner, "m1x1x1 n1x1x1 k1x1x1 v1 fma direct whole".parse().unwrap(), &result)
    };
    let call = |config: Config| tuner.run(&product, &config, Some(&rival), |_| Ok(()));
    assert!((0..16).all(|_| call(Config::default()) == Err(Reason::Untimed)));
    assert_eq!(rival_runs.load(Ordering::Relaxed), 1, "its time is sampled");
    assert_eq!(call(Config::default().with_tune(Tune::Full)), Ok(()));
}

#[test]
fn processors_are_probed_once_and_never_for_determinism() {
    let tuner = fresh_tuner(Hardware { processors: 4321, counts_processors: false, ..own() });
    let (usual, repeatable) = (Config::default(), Config::default().with_determinism(Determinism::Repeatable));
    assert_eq!((tuner.planned_for(&repeatable).processors, locked(&tuner.choices).processors()), (4321, None));

    let probed = tuner.planned_for(&usual).processors;
    assert!(probed != 4321 && locked(&tuner.choices).processors() == Some(probed));
    locked(&tuner.choices).keep_processors(7);
    let next = reopened(&tuner);
    assert_eq!([&usual, &repeatable].map(|config| next.planned_for(config).processors), [7, 4321]);
}

/// As in a browser: no answer is waited for.
fn unblocking(hardware: Hardware) -> Tuner {
    Tuner::new(Executor { may_block: false, ..Executor::clone(&fresh_tuner(hardware)) })
}

#[test]
fn a_search_whose_answers_come_later_drops_a_wrong_pick_and_ends() {
    let (right, expected) = integer_product(&client(), [4, 4, 256], "NN", 1);
    let mut short = right.clone();
    short.space.k -= 4;
    let (full, tuner) = (Config::default().with_tune(Tune::Full), unblocking(own()));
    // Until its self-check has answered, another plan would stand in for the pick.
    tuner.assume_checks_pass();
    let wrong = tuner.candidates(&right, &full)[0].plan;
    let problem = Watched::new(&right, Some((wrong, Some(short))));
    assert_eq!(problem.call(&tuner, &full).0, wrong, "the first call waited");
    let mut calls = (0..100_000).map(|_| problem.call(&tuner, &full));
    let (plan, result) = calls.find(|_| problem.record(&tuner).progress.is_some_and(|it| it.is_over)).unwrap();
    assert!(plan != wrong && result == expected);
    let runs = locked(&problem.runs);
    assert!(runs.iter().any(|it| ![wrong, plan].contains(it)), "no challenger ran");
}

#[test]
fn a_pick_is_interim_until_the_probe_and_its_self_check_have_answered() {
    let gpu =
        Hardware { class: Class::Gpu, processors: 4321, counts_processors: false, fragments: Vec::new(), ..own() };
    let (tuner, config) = (unblocking(gpu), Config::default().with_tune(Tune::Off));
    let (product, _) = integer_product(&client(), [1024, 1024, 256], "NN", 1);
    let sources = || {
        let rows = crate::report().rows().to_vec();
        rows.into_iter().filter(|it| *it.device == *tuner.name).filter_map(|it| it.source).collect::<Vec<_>>()
    };
    let pick = || tuner.run(&product, &config, None, |it| Ok(it.plan)).unwrap();
    assert_eq!((pick().load, sources()), (Load::Direct, vec![Source::Interim]));
    while tuner.recall(&product, product.signature().bucket(), &config).is_provisional {
        std::thread::sleep(std::time::Duration::from_millis(10));
    }
    assert!(pick().load != Load::Direct && sources().contains(&Source::Model));
    assert_ne!(tuner.planned_for(&config).processors, 4321);
}
