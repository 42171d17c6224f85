//! The plans that only CUDA has, for value.

use std::collections::HashSet;

use fastrand::Rng;

use super::{Product, ProductFamily, ProductLaunch, Strided};
use crate::Determinism;
use crate::signature::Signature;
use crate::testing::CudaCompiler::{Cpp, Llvm};
use crate::testing::*;
use crate::tile::{Destination, Element, Executor, Hardware, Merge, Plan, Producer, Refusal, Rows, Space};
use crate::tune::{Tunable, confirm, rank};

/// The f32 sums of `plan`, on operands whose cells `values` gives by their side and their place in memory.
fn sums(executor: &Executor, problem: &Signature, plan: Plan, values: impl Fn(usize, usize) -> f32) -> Vec<f32> {
    let (Space { m, n, .. }, mut side) = (problem.space, 0..2);
    let product = product(problem, |len| {
        let side = side.next().unwrap();
        upload(&executor.client, &(0..len).map(|at| values(side, at)).collect::<Vec<_>>(), problem.element)
    });
    assert!(product.exercises(&plan), "{problem}: {plan}");
    let result = executor.rows(m, n, Element::F32);
    ProductLaunch::new(executor, &product, plan).unwrap().store_rows(&result, Destination::Replace).unwrap();
    read_rows(&executor.client, &result, m * n)
}

/// Small integers, and NaN in the rows' padding.
fn assert_exact(executor: &Executor, problem: &Signature, plan: Plan) {
    let Space { m, n, k, .. } = problem.space;
    let value = |side: usize, free: usize, term: usize| {
        f32::from(Rng::with_seed(((free * k + term) * 2 + side) as u64).i8(-3..=3))
    };
    let stored = |side: usize, at: usize| {
        let inner = if problem.along_k[side] { k } else { [m, n][side] };
        let pitch = if inner == 1 { 1 } else { inner.next_multiple_of(16 / problem.element.bytes()) };
        match (at / pitch, at % pitch) {
            (_, column) if column >= inner => f32::NAN,
            (row, column) if problem.along_k[side] => value(side, row, column),
            (row, column) => value(side, column, row),
        }
    };
    let [lhs, rhs] = [0, 1].map(|side| (0..[m, n][side] * k).map(|at| value(side, at / k, at % k)).collect::<Vec<_>>());
    let actual = guards::watching(&executor.client, || sums(executor, problem, plan, stored));
    for (cell, actual) in actual.into_iter().enumerate() {
        let expected: f32 = (0..k).map(|term| lhs[cell / n * k + term] * rhs[cell % n * k + term]).sum();
        assert_eq!(actual, expected, "{problem}, {plan}: row {}, column {}", cell / n, cell % n);
    }
}

/// Each `mma` or `wgmma` kernel that the benchmark's rows start on, at its own tile size. The problem is cut down to one ragged
/// tile, and to a K that takes each of two splits round the ring. The half types take turns.
#[test]
fn the_untimed_picks_give_exact_sums() {
    let (executor, mut seen) = (cuda(), HashSet::new());
    for (compiler, problem) in
        [Cpp, Llvm].into_iter().flat_map(|it| gpu_problems().into_iter().map(move |row| (it, row)))
    {
        let ranked = rank(&ProductFamily::AnyLoad, &problem.bucket(), &Hardware::h100(compiler), Determinism::Off);
        let pick = ranked.into_iter().find(|it| it.runs_untimed).unwrap().plan;
        let plan = pick.with_merge(match pick.merge {
            Merge::Atomic(_) => Merge::Atomic(2),
            Merge::TmaAtomic(_) => Merge::TmaAtomic(2),
            Merge::Workspace(_) => Merge::Workspace(2),
            whole => whole,
        });
        let (p, Space { m, n, .. }) = (plan.partitioning, problem.space);
        let k = (2 * plan.load.stages() + 1) * p.k.tile() + 5;
        let space = Space {
            batch: 1,
            m: if p.m.tile() > 3 { m.min(p.m.tile() - 3) } else { m },
            n: if p.n.tile() > 4 { n.min(p.n.tile() - 4) } else { n },
            k,
        };
        let is_new = seen.insert((p, plan.instruction, plan.load, problem.along_k, problem.element.bytes()));
        if is_new && plan.instruction.is_ptx() && is_accepted(plan.check(&space, problem.element, &executor.hardware)) {
            let is_bf16 = problem.element == Element::F16 && seen.len() % 2 == 0;
            let element = if is_bf16 { Element::Bf16 } else { problem.element };
            assert_exact(&executor, &Signature { space, element, ..problem }, plan);
        }
    }
    assert!(seen.len() > 20);
}

#[test]
fn jobs_shorter_than_the_ring_and_every_width_of_result_are_exact() {
    let executor = cuda();
    for (load, n) in [("staged:1", 24), ("staged:2", 23), ("async:4", 22), ("tma:4", 21)] {
        let plan: Plan = format!("m2x16x1 n1x8x2 k1x16x1 v8 mma {load} whole").parse().unwrap();
        if is_accepted(plan.check_tiles(Element::F16, &executor.hardware)) {
            for k in [3, 16, 19, 32, 48, 53, 64, 69, 80, 147] {
                assert_exact(&executor, &signature([37, n, k], "NN", Element::F16), plan);
            }
        }
    }
}

#[test]
fn tf32_rounds_alike_under_every_loader_and_without_bias() {
    let (executor, problem) = (cuda(), signature([32, 16, 256], "TT", Element::F32));
    // The right operand is all ones, so each cell sums one row of the left.
    let noise = |at: usize| Rng::with_seed(at as u64).f32().exp2();
    let plans = ["staged:2", "async:3", "tma:3"]
        .map(|load| format!("m2x16x1 n1x8x2 k1x8x4 v4 mma {load} whole").parse::<Plan>().unwrap());
    let plans = plans.into_iter().filter(|it| is_accepted(it.check_tiles(Element::F32, &executor.hardware)));
    let results: Vec<_> = plans.map(|it| sums(&executor, &problem, it, |side, at| [noise(at), 1.0][side])).collect();
    assert!(results.iter().all(|it| *it == results[0]));

    let exact = |row: usize| (0..256).map(|term| f64::from(noise(term * 32 + row))).sum::<f64>();
    let errors: Vec<f64> = (0..32).map(|row| f64::from(results[0][row * 16]) / exact(row) - 1.0).collect();
    // Dropping the low bits would leave each sum 3.5e-4 short, and f32 would be within 1e-6.
    assert!((errors.iter().sum::<f64>() / 32.0).abs() < 2e-5 && errors.iter().any(|it| it.abs() > 5e-6), "{errors:?}");
}

#[test]
fn tf32_keeps_infinities_and_every_kind_of_nan() {
    let specials = [f32::INFINITY, f32::NEG_INFINITY, f32::from_bits(0x7fff_ffff), f32::from_bits(0x7f80_0001)];
    let plan = "m1x16x1 n1x8x2 k1x8x1 v4 mma staged:2 whole".parse().unwrap();
    let values = |side: usize, at: usize| if side == 0 && at.is_multiple_of(8) { specials[at / 8] } else { 1.0 };
    let results = sums(&cuda(), &signature([4, 4, 8], "NN", Element::F32), plan, values);
    assert_eq!([results[0], results[4]], specials[..2]);
    assert!(results[8..].iter().all(|it| it.is_nan()), "{results:?}");
}

#[test]
fn narrow_lines_take_a_shorter_step_and_the_same_bits() {
    let (executor @ Executor { client, .. }, [m, n, k]) = (&cuda(), [20, 24, 300]);
    let plan = "m2x16x4 n4x8x8 k1x16x2 v8 mma staged:2 workspace:3".parse().unwrap();
    let result = |pitch: usize| {
        let noise = |at: usize| Rng::with_seed((at / pitch * k + at % pitch) as u64).f32();
        let buffer = upload(client, &(0..n * pitch).map(noise).collect::<Vec<_>>(), Element::F16);
        let layouts = [burn_std::Metadata::new([m, k], [pitch, 1]), burn_std::Metadata::new([k, n], [1, pitch])];
        let product = Product::new(
            &Strided::new(&buffer, &layouts[0]),
            &Strided::new(&buffer, &layouts[1]),
            &[],
            [Element::F16; 2],
        );
        let (launch, rows): (_, Rows) =
            (ProductLaunch::new(executor, &product, plan).unwrap(), executor.rows(m, n, Element::F32));
        launch.store_rows(&rows, Destination::Replace).unwrap();
        (launch.kernel.partitioning.k.tile(), read_rows(client, &rows, m * n))
    };
    let [aligned, odd] = [304, 301].map(result);
    assert_eq!((aligned.0, odd.0), (32, 16));
    assert_eq!(aligned.1, odd.1);
}

/// Each swizzle of each operand, along K and across it, under each loader and in each type.
#[test]
fn wgmma_reads_every_layout() {
    let executor = cuda();
    let kernels = [
        ("m4x16x1 n1x8x1 k1x16x1 v8 wgmma tma:3 whole", "TN", Element::F16),
        ("m4x16x2 n1x8x2 k1x16x2 v8 wgmma async:3 atomic:2", "NN", Element::Bf16),
        ("m8x16x1 n1x8x4 k1x16x8 v8 wgmma staged:2 workspace:2", "TN", Element::F16),
        ("m8x16x2 n1x8x16 k1x16x4 v8 wgmma tma:2 atomic:2", "TN", Element::Bf16),
        ("m8x16x1 n1x8x32 k1x16x8 v8 wgmma tma:2 whole", "NT", Element::F16),
        ("m4x16x1 n1x8x8 k1x16x4 v8 wgmma async:2 stream-k:3", "TT", Element::F16),
        ("m8x16x1 n1x8x16 k1x8x4 v4 wgmma tma:3 workspace:2", "NT", Element::F32),
        ("m4x16x1 n1x8x1 k1x8x2 v4 wgmma staged:1 whole", "NT", Element::F32),
    ];
    for (plan, layout, element) in kernels.map(|it| (it.0.parse::<Plan>().unwrap(), it.1, it.2)) {
        let p = plan.partitioning;
        let extents = [p.m.tile() + 11, p.n.tile() + 4, 7 * p.k.tile() + 5];
        if is_accepted(plan.check_tiles(element, &executor.hardware)) {
            assert_exact(&executor, &signature(extents, layout, element), plan);
        }
    }
}

/// With few processors, each cube takes several jobs, whose steps start all round the ring.
#[test]
fn a_cube_with_a_producer_goes_on_to_its_next_tile() {
    let mut executor = cuda();
    executor.hardware.processors = 1;
    for (merge, k) in [("whole", 40), ("whole", 300), ("atomic:3", 450), ("tma-atomic:3", 450)] {
        let plan: Plan = format!("m8x16x1 n1x8x8 k1x16x4 v8 wgmma tma:6 {merge}").parse().unwrap();
        if is_accepted(plan.check_tiles(Element::F16, &executor.hardware)) {
            assert_exact(&executor, &signature([260, 132, k], "NN", Element::F16), plan);
        }
    }
}

#[test]
fn a_tf32_wgmma_rounds_without_bias_and_refuses_what_it_cannot_transpose() {
    let (executor, noise) = (cuda(), |at: usize| Rng::with_seed(at as u64).f32().exp2());
    for load in ["staged:2", "tma:3"] {
        let plan: Plan = format!("m4x16x1 n1x8x2 k1x8x4 v4 wgmma {load} whole").parse().unwrap();
        if is_accepted(plan.check_tiles(Element::F32, &executor.hardware)) {
            let results =
                sums(&executor, &signature([32, 16, 256], "NT", Element::F32), plan, |side, at| [noise(at), 1.0][side]);
            let exact = |row: usize| (0..256).map(|term| f64::from(noise(row * 256 + term))).sum::<f64>();
            let bias = (0..32).map(|row| f64::from(results[row * 16]) / exact(row) - 1.0).sum::<f64>() / 32.0;
            assert!(bias.abs() < 2e-5, "{plan}: {bias}");
            let (across, _) = integer_product(&executor.client, [32, 16, 256], "NN", 1);
            assert!(matches!(ProductLaunch::new(&executor, &across, plan), Err(Refusal::Malformed(_))));
        }
    }
}

/// Each width of box has a swizzle of its own. Rows that end within a chunk take the units' own atomics.
#[test]
fn tma_adds_boxes_of_every_width_within_the_edges() {
    let executor = cuda();
    for (tile, n) in [("m4x16x1 n1x8x1", 12), ("m4x16x2 n1x8x2", 20), ("m8x16x1 n1x8x16", 140), ("m4x16x1 n1x8x2", 21)]
    {
        let plan: Plan = format!("{tile} k1x16x4 v8 wgmma tma:3 tma-atomic:3").parse().unwrap();
        if is_accepted(plan.check_tiles(Element::F16, &executor.hardware)) {
            assert_exact(&executor, &signature([plan.partitioning.m.tile() + 3, n, 400], "NT", Element::F16), plan);
        }
    }
}

#[test]
fn a_failure_passes_through_tma_and_spoils_no_operand() {
    let (executor, problem) = (cuda(), signature([64, 64, 64], "NN", Element::F16));
    let boastful = Executor { hardware: Hardware { shared_bytes: 1 << 20, ..executor.hardware.clone() }, ..cuda() };
    let is_sound = |buffer| confirm(&executor.client, [buffer]).is_ok();
    let mut product = product(&problem, |len| upload(&executor.client, &vec![1.0; len], Element::F16));
    let [too_large, fitting] =
        ["m8x16x2 n1x8x16 k1x16x8 v8 wgmma tma:8 whole", "m4x16x1 n1x8x8 k1x16x4 v8 wgmma tma:3 whole"]
            .map(|it| it.parse::<Plan>().unwrap());
    let [failed, next] = [(); 2].map(|()| executor.rows(64, 64, Element::F16));
    if is_accepted(fitting.check_tiles(Element::F16, &executor.hardware)) {
        product.run(&boastful, too_large, &failed).unwrap();
        let lhs = std::mem::replace(&mut product.lhs.buffer, failed.buffer.clone());
        product.run(&executor, fitting, &next).unwrap();
        assert_eq!([&failed.buffer, &next.buffer, &lhs, &product.rhs.buffer].map(is_sound), [false, false, true, true]);
    }
}
