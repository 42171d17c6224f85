//! Short random graphs of views, products, reductions, element-wise operations, attention, caches, top-k, scans and
//! pooling, forward and backward, against Burn's CPU backend. They exercise the fusers' choice of segments.

mod attention;
mod caches;
mod lanes;
mod machine;
mod pooling;
mod program;
mod samples;

use std::panic::catch_unwind;

use burn::prelude::*;
use proptest::strategy::Strategy;
use proptest::test_runner::{Config, RngSeed, TestRunner};

use self::machine::Fractions;
use self::program::{Program, programs};
use self::samples::with_a_sample;
use crate::process::{Cache, FORCED, Variables, as_child, installed};
use crate::support::{calls_on_tiles, multiplies_in_tf32, setting};

/// Each process takes this many programs, with a seed of its own, so that a long run stays within the time limit.
const BATCH: usize = 100;

fn assert_as_on_cpu(program: &Program) {
    let fractions = &mut Fractions::default();
    let [expected, actual] =
        [Device::flex(), Device::default()].map(|device| machine::run(program, &device, fractions));
    assert_eq!(expected.len(), actual.len());
    // Only means, softmaxes and gradients round. A wrong term is off by 1 or more, or by that over a mean's count.
    let rounding = if multiplies_in_tf32() { 2e-3 } else { 2e-5 };
    for (nth, (expected, actual)) in expected.iter().zip(&actual).enumerate() {
        let is_exact = !program.backward && expected.values.iter().all(|it| it.fract() == 0.0);
        let largest = expected.values.iter().fold(1.0, |most: f64, it| most.max(it.abs()));
        let (allowed, distance) = (if is_exact { 1e-3 } else { rounding * largest }, expected.distance(actual));
        assert!(distance <= allowed, "tensor {nth} is off by {distance} of {largest}");
    }
}

#[test]
fn under_force() {
    assert_random_graphs_match(FORCED);
}

#[test]
fn under_auto() {
    assert_random_graphs_match(&[]);
}

#[cfg(feature = "wgpu")]
#[test]
fn at_webgpus_limits() {
    assert_random_graphs_match(crate::process::WEBGPU);
}

fn assert_programs_match(programs: impl Strategy<Value = Program>, seed: u64, cases: u32) {
    let mut runner = TestRunner::new(Config {
        cases,
        rng_seed: RngSeed::Fixed(seed),
        failure_persistence: None,
        max_shrink_time: 60_000,
        ..Config::default()
    });
    let outcome = runner.run(&programs, |program| {
        // A panic in Burn's fusion thread fails every later program too, so the log is all that names the first.
        println!("{program:?}");
        assert_as_on_cpu(&program);
        Ok(())
    });
    outcome.unwrap_or_else(|failure| panic!("{failure:?}"));
}

fn assert_random_graphs_match(mode: Variables<'_>) {
    as_child(|role| {
        burn_tile::install().unwrap();
        let (seed, cases) = role.split_once(' ').unwrap();
        let (seed, cases) = (seed.parse().unwrap(), cases.parse().unwrap());
        assert_programs_match(programs(), seed, cases);
        assert_programs_match(with_a_sample(programs()), seed, cases.div_ceil(10));
        assert!(burn_tile::report().tile_launches() > 0);
        assert!(mode != FORCED || ["matmul", "sum"].map(calls_on_tiles).iter().all(|calls| *calls > 0));
        format!("{} calls on tile kernels", burn_tile::report().tile_launches())
    });
    let (count, first) = (setting("BURN_TILE_TEST_PROGRAMS", 40), setting("BURN_TILE_TEST_SEED", 0));
    let batches = count.div_ceil(BATCH);
    let run = |seed: usize| {
        println!("seed {seed}: {}", Cache::warm().run(&format!("{seed} {}", count.div_ceil(batches)), mode).answer);
    };
    // A failure prints its child's log as it panics, and the later seeds still run.
    let failed: Vec<usize> = (first..first + batches).filter(|seed| catch_unwind(|| run(*seed)).is_err()).collect();
    assert!(failed.is_empty(), "these seeds failed: {failed:?}");
}

/// Each is a failure as it shrank.
#[test]
fn programs_that_were_once_wrong() {
    use program::{Fate::*, Op::*, Pick::*, Statement};
    installed(FORCED, || {
        let program =
            |shape, steps: &[Statement]| Program { shapes: vec![shape], backward: false, steps: steps.to_vec() };
        let programs =
            [program([3, 3, 3], &[Statement(Convolve, Take(0), New, 1, Keep), Statement(Mask, Take(0), New, 0, Keep)])];
        programs.iter().for_each(assert_as_on_cpu);
        assert!(burn_tile::report().tile_launches() > 0);
    });
}
