use std::time::Duration;

use super::{Candidate, Family, Tunable, pick, rank};
use crate::kernels::matmul::ProductFamily;
use crate::signature::Signature;
use crate::testing::CudaCompiler::{Cpp, Llvm};
use crate::testing::{client, gpu_problems, integer_product, signature};
use crate::tile::{Axis, Element, Grid, Hardware, Instruction, Load, Merge, Plan};
use crate::{Config, Determinism, Tune};

fn ranked(problem: &Signature, hardware: &Hardware) -> Vec<Plan> {
    rank(&ProductFamily::AnyLoad, &problem.bucket(), hardware, Determinism::Off).iter().map(|it| it.plan).collect()
}

/// In each type, an H100's untimed pick under each compiler.
fn h100_picks(extents: [usize; 3], layout: &str) -> Vec<(Plan, Grid)> {
    let pick = |element, compiler| {
        let problem = signature(extents, layout, element);
        let plan = ranked(&problem, &Hardware::h100(compiler))
            .into_iter()
            .find(|it| ProductFamily::AnyLoad.runs_untimed(it))
            .unwrap();
        (plan, Grid::new(&problem.space, &plan))
    };
    Element::ALL.into_iter().flat_map(|element| [pick(element, Llvm), pick(element, Cpp)]).collect()
}

#[test]
fn a_small_result_with_a_long_k_fills_an_h100() {
    for (plan, grid) in h100_picks([64, 64, 262_144], "TN") {
        assert!(grid.cubes >= 132 && grid.merge != Merge::Whole, "{plan}");
    }
}

#[test]
fn a_large_square_is_not_split_and_uses_fragments() {
    for (plan, _) in h100_picks([4096; 3], "NN") {
        assert!(plan.merge == Merge::Whole && plan.instruction.is_ptx(), "{plan}");
    }
}

#[test]
fn skinny_products_read_their_large_operand_once() {
    for rows in [1, 2, 5, 16] {
        for (plan, grid) in h100_picks([rows, 4096, 14_336], "NN") {
            assert!(plan.partitioning.m.tile() >= rows && grid.cubes >= 128, "{rows} rows: {plan}");
        }
        for (plan, grid) in h100_picks([512, rows, 500_000], "NN") {
            assert!(plan.partitioning.n.tile() >= rows && grid.cubes >= 128, "{rows} columns: {plan}");
        }
    }
}

#[test]
fn every_plan_of_a_bucket_fits_its_problem_and_the_scratch_allowance() {
    for hardware in [Hardware::h100(Cpp), Hardware::webgpu()] {
        for problem in gpu_problems().iter().filter(|it| hardware.elements.contains(&it.element)) {
            let plans = ranked(problem, &hardware);
            assert!(!plans.is_empty(), "{problem}");
            for plan in plans {
                plan.check(&problem.space, problem.element, &hardware).unwrap();
                let result = problem.space.cells() * problem.element.bytes();
                assert!(plan.scratch_bytes(&problem.space) <= result.max(64 << 20), "{problem}: {plan}");
            }
        }
    }
}

#[test]
fn webgpu_splits_k_without_atomics() {
    let plans = ranked(&signature([64, 64, 262_144], "TN", Element::F32), &Hardware::webgpu());
    assert!(matches!(plans[0].merge, Merge::Workspace(_)), "{}", plans[0]);
    assert!(plans.iter().all(|plan| matches!(plan.merge, Merge::Whole | Merge::Workspace(_))));
}

#[test]
fn plans_use_only_what_the_device_has() {
    let square = signature([512; 3], "NN", Element::F32);
    let mut plain = Hardware { shared_bytes: 32 << 10, mma: Vec::new(), ..Hardware::h100(Llvm) };
    plain.fragments.retain(|(element, _)| *element != Element::F32);
    let plans = ranked(&square, &plain);
    assert!(matches!(plans[0].load, Load::Staged(_)), "{}", plans[0]);
    assert!(plans.iter().all(|it| it.instruction == Instruction::Fma && it.shared_bytes(Element::F32) <= 32 << 10));

    let has_tma =
        |compiler| ranked(&square, &Hardware::h100(compiler)).iter().any(|it| matches!(it.load, Load::Tma(_)));
    assert!(has_tma(Cpp) && !has_tma(Llvm));
}

#[test]
fn an_index_range_is_widened_or_refused() {
    let elements = (1 << 32) + 8;
    assert_eq!(Hardware::h100(Llvm).address_type(elements), Ok(cubecl::prelude::AddressType::U64));
    let refusal = Hardware::webgpu().address_type(elements).unwrap_err();
    assert!(refusal.to_string().contains("4294967304 elements"), "{refusal}");
}

#[test]
fn operands_that_no_tensor_map_describes_do_not_vouch_for_tma() {
    let plan = "m1x16x1 n1x8x2 k1x8x1 v4 mma tma:3 whole".parse().unwrap();
    let (mut product, _) = integer_product(&client(), [32, 32, 64], "NN", 1);
    assert!(product.exercises(&plan));
    product.lhs.projection.free = Axis::new([(32, 63)]);
    assert!(!product.exercises(&plan));
}

#[test]
fn a_compiled_kernel_is_picked_only_if_it_is_close_and_timing_can_replace_it() {
    let plan = |rows, merge| format!("m1x8x{rows} n1x1x8 k1x1x4 v4 fma direct {merge}").parse::<Plan>().unwrap();
    let (best, close, far) = (plan(4, "whole"), plan(3, "workspace:2"), plan(2, "whole"));
    let ranked = [(best, 100), (close, 105), (far, 120)].map(|(plan, micros)| Candidate {
        plan,
        estimate: Duration::from_micros(micros),
        runs_untimed: true,
    });
    let problem = signature([64; 3], "NN", Element::F32);
    let pick = |config: Config, compiled| {
        pick::untimed(&ranked, &problem, &Hardware::h100(Llvm), &config, &[], &[compiled]).unwrap().plan
    };

    assert_eq!(pick(Config::default(), plan(3, "workspace:16")), close);
    assert_eq!(pick(Config::default(), plan(3, "atomic:2")), best);
    assert_eq!(pick(Config::default(), far), best);
    assert_eq!(pick(Config::default().with_tune(Tune::Off), close), best);
    assert_eq!(pick(Config::default().with_determinism(Determinism::Repeatable), close), best);
}
