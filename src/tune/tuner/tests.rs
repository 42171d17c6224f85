//! What the tuner makes of launches that really fail, and how other tests give it plans.

use cubecl::client::Client;

use super::{Rival, Tuner};
use crate::kernels::matmul::Product;
use crate::report::Source;
use crate::signature::Signature;
use crate::testing::{client, integer_product, read};
use crate::tile::{Element, Executor, Hardware, Plan, Refusal, Rows};
use crate::tune::{Family, Tunable};
use crate::{Config, Reason};

impl Tuner {
    /// Gives each bucket so far another plan, whose failure then reaches whoever reads its result.
    pub fn replace_plans(&self, mut plan: impl FnMut(&dyn Family, &Signature) -> Plan) {
        let entries = &mut self.memory().entries;
        let mut sorted: Vec<_> = entries.iter_mut().collect();
        sorted.sort_by_key(|(_, entry)| entry.last_used);
        for (bucket, entry) in sorted {
            (entry.choice, entry.confirmed) = (Ok((plan(&*entry.family, bucket), Source::Pinned)), true);
        }
    }

    pub fn assert_every_plan_ran(&self) {
        let entries = &self.memory().entries;
        assert!(!entries.is_empty() && entries.values().all(|it| it.confirmed && it.failed.is_empty()));
    }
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
        Self { tuner: Tuner::new(Executor::of(&client)), client, product, expected }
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
