//! What the tuner makes of launches that really fail, and how other tests give it plans.

use cubecl::client::Client;

use super::Tuner;
use crate::kernels::matmul::Product;
use crate::lock::locked;
use crate::report::Source;
use crate::signature::Signature;
use crate::testing::{client, integer_product, read, signature, upload, with_half_planes};
use crate::tile::{Class, Element, Executor, Hardware, Plan, Refusal, Rows};
use crate::tune::search::Progress;
use crate::tune::{Family, Rival, Tunable};
use crate::{Config, Determinism, Reason, Tune};

impl Tuner {
    /// Gives each bucket so far another plan, whose failure then reaches whoever reads its result.
    pub fn replace_plans(&self, mut plan: impl FnMut(&dyn Family, &Signature) -> Plan) {
        let mut sorted: Vec<_> = locked(&self.memory).entries.values().cloned().collect();
        sorted.sort_by_key(|(_, last_used)| *last_used);
        for (entry, _) in sorted {
            let state = &mut *locked(&entry.state);
            (state.choice, state.confirmed) = (Ok((plan(&*entry.family, &entry.bucket), Source::Pinned)), true);
        }
    }

    /// For a device that runs nothing, or a test that cannot wait for the answers.
    pub fn assume_checks_pass(&self) {
        locked(&self.checks)
            .assume_passed(crate::kernels::CHECKED.iter().flat_map(|it| it.paths(&self.hardware)).collect());
        self.probed.set(self.hardware.clone()).unwrap();
    }

    pub fn assert_every_plan_ran(&self) {
        let entries = &locked(&self.memory).entries;
        assert!(
            !entries.is_empty()
                && entries.values().map(|(it, _)| locked(&it.state)).all(|it| it.confirmed && it.failed.is_empty())
        );
    }
}

/// A tuner whose store no other test or run has used.
pub fn fresh_tuner(hardware: Hardware) -> Tuner {
    let name = format!("test {}", fastrand::u64(..));
    Tuner::new(Executor { hardware: Hardware { name, ..hardware }, ..Executor::of(&client()) })
}

#[derive(Clone, Copy)]
enum Fault {
    /// The kernel has more units than any device runs.
    Compile,
    /// The result is larger than any buffer.
    Allocation,
}

struct Bench {
    client: Client,
    tuner: Tuner,
    product: Product,
    expected: Vec<f32>,
}

impl Bench {
    fn new() -> Self {
        let client = client();
        let (product, expected) = integer_product(&client, [4, 4, 16], "NN", 1);
        Self { tuner: fresh_tuner(Hardware::of(client.properties())), client, product, expected }
    }

    /// The plans that were tried, of which the first `faults` fail. The last must give the right result.
    fn call(&self, rival: Option<Rival<'_>>, fault: Fault, faults: usize) -> (Vec<Plan>, Result<(), Reason>) {
        let (client, mut tried) = (&self.client, Vec::new());
        let hardware = Hardware { max_units: usize::MAX, narrow_range: usize::MAX, ..self.tuner.hardware.clone() };
        let executor = &Executor { hardware, ..Executor::of(client) };
        let outcome = self.tuner.run(&self.product, &Config::default(), rival, |attempt| {
            tried.push(attempt.plan);
            let (mut plan, mut result) = (attempt.plan, executor.rows(4, 4, Element::F32));
            match fault {
                _ if tried.len() > faults => {}
                Fault::Compile => plan = "m1x128x1 n1x128x1 k1x1x1 v1 fma direct whole".parse().unwrap(),
                Fault::Allocation => result.buffer = client.empty(1 << 44),
            }
            self.product.run(executor, plan, &result)?;
            attempt.wrote([&result.buffer])?;
            assert_eq!(read(client, &result.buffer), self.expected);
            Ok(())
        });
        (tried, outcome)
    }
}

#[test]
fn a_plan_that_does_not_compile_gives_way_to_another_load_path() {
    let bench = Bench::new();
    let (tried, outcome) = bench.call(None, Fault::Compile, 1);
    assert!(outcome.is_ok() && tried.len() == 2 && tried[0].load != tried[1].load, "{tried:?}");
    assert_eq!(bench.call(None, Fault::Compile, 0).0, tried[1..]);
}

#[test]
fn a_bucket_whose_plans_all_failed_is_left_to_burn_or_else_tried_again() {
    let (bench, rival) = (Bench::new(), |_: &Rows| Ok(()));
    let (tried, outcome) = bench.call(Some(&rival), Fault::Compile, usize::MAX);
    assert!(matches!(outcome, Err(Reason::Refused(Refusal::Launch(_)))) && tried.len() > 1);
    assert!(matches!(bench.call(Some(&rival), Fault::Compile, 0), (plans, Err(_)) if plans.is_empty()));
    assert!(matches!(bench.call(None, Fault::Compile, 0), (plans, Ok(())) if plans == tried[..1]));
}

#[test]
fn a_failed_allocation_does_not_count_against_the_plan() {
    let (bench, rival) = (Bench::new(), |_: &Rows| Ok(()));
    let (tried, outcome) = bench.call(Some(&rival), Fault::Allocation, 1);
    assert!(matches!(outcome, Err(Reason::Refused(Refusal::Memory(_)))));
    assert!(matches!(bench.call(Some(&rival), Fault::Allocation, 0), (plans, Ok(())) if plans == tried));
}

#[test]
fn a_stored_plan_that_fails_is_replaced_for_good() {
    let (bench, full) = (Bench::new(), Config::default().with_tune(Tune::Full));
    let (bucket, stored) =
        (bench.product.signature().bucket(), "m1x1x1 n1x1x1 k1x1x1 v1 fma direct whole".parse().unwrap());
    locked(&bench.tuner.choices)
        .keep(&bucket, &Progress { is_over: true, burn_wins: Some(false), ..Progress::new(stored) });
    let record =
        || locked(&bench.tuner.choices).record(&*bench.product.family(), &bucket, &bench.tuner.hardware).progress;

    let (tried, outcome) = bench.call(None, Fault::Compile, 1);
    assert!(outcome.is_ok() && tried[0] == stored && record().is_none());
    bench.tuner.run(&bench.product, &full, None, |_| Ok(())).unwrap();
    assert!(record().is_some_and(|it| it.is_over && it.champion != stored && it.burn_wins.is_none()));
}

#[test]
fn a_failed_self_check_bars_its_path_and_shows_in_the_report() {
    let client = client();
    let broken = Hardware { name: "broken".into(), class: Class::Gpu, wgmma: false, ..with_half_planes() };
    let (instruction, _) = broken.matrix_instruction(Element::F16).unwrap();
    let tuner = Tuner::new(Executor { hardware: broken, ..Executor::of(&client) });
    let ones = |len: usize| upload(&client, &vec![1.0; len], Element::F16);
    let mut product = crate::testing::product(&signature([128, 128, 2048], "NN", Element::F16), ones);
    product.result = Element::F32;
    for determinism in [Determinism::Off, Determinism::BatchInvariant] {
        let config = Config::default().with_determinism(determinism);
        let preferred = tuner.candidates(&product, &config)[0].plan;
        assert_eq!(preferred.instruction, instruction);
        assert!(matches!(tuner.vet(&*product.family(), &preferred, Element::F16), Err(Refusal::FailedCheck { .. })));
        locked(&tuner.memory).entries.clear();
        let result = tuner.rows(128, 128, Element::F32);
        tuner.run(&product, &config, None, |attempt| product.run(&tuner, attempt.plan, &result)).unwrap();
        assert_eq!(read(&client, &result.buffer), [2048.0; 128 * 128]);
    }
    let (report, line) = (crate::report().to_string(), format!("barred: `{} staged f16` failed", instruction.name()));
    assert_eq!(report.matches(&line).count(), 1, "{report}");
}

#[test]
fn cudas_two_compilers_keep_their_own_choices_and_an_older_shared_one_is_timed_again() {
    let (bench, llvm) = (Bench::new(), Hardware { tma: false, cuda_cpp: false, ..Hardware::of(client().properties()) });
    let llvm = fresh_tuner(llvm);
    let cpp = Tuner::new(Executor {
        hardware: Hardware { cuda_cpp: true, ..llvm.hardware.clone() },
        ..Executor::of(&client())
    });
    let (bucket, path) = (bench.product.signature().bucket(), llvm.hardware.paths()[0]);
    let [first, second] =
        [1, 2].map(|rows| format!("m1x1x{rows} n1x1x1 k1x1x1 v1 fma direct whole").parse::<Plan>().unwrap());
    let keep =
        |tuner: &Tuner, plan| locked(&tuner.choices).keep(&bucket, &Progress { is_over: true, ..Progress::new(plan) });
    let plans = |tuner: &Tuner| {
        let record = locked(&tuner.choices).record(&*bench.product.family(), &bucket, &tuner.hardware);
        (record.progress.map(|it| it.champion), record.earlier)
    };
    keep(&llvm, first);
    locked(&llvm.choices).keep_pass(path);
    assert_eq!(plans(&cpp), (None, Some(first)));
    assert!(!locked(&cpp.choices).has_passed(path));
    keep(&cpp, second);
    assert_eq!([&llvm, &cpp].map(plans), [(Some(first), None), (Some(second), None)]);
}
