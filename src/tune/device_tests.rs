//! What the planner makes of the devices that people have.

use super::{Candidate, Family, rank};
use crate::Determinism;
use crate::kernels::attention::{AttentionFamily, Pass};
use crate::kernels::matmul::ProductFamily;
use crate::kernels::reduce::{RowFamily, Work};
use crate::signature::Signature;
use crate::testing::CudaCompiler;
use crate::testing::signature;
use crate::tile::{Class, Combiner, Element, Grid, Hardware, Instruction, Merge, Plan, StageShape};

fn untimed(family: &dyn Family, problem: &Signature, hardware: &Hardware) -> Vec<Candidate> {
    rank(family, &problem.bucket(), hardware, Determinism::Off).into_iter().filter(|it| it.runs_untimed).collect()
}

fn pick(extents: [usize; 3], element: Element, hardware: &Hardware) -> Plan {
    untimed(&ProductFamily::AnyLoad, &signature(extents, "NN", element), hardware)[0].plan
}

#[test]
fn an_apple_gpu_multiplies_f32_on_fragments_within_its_registers() {
    let m1 = Hardware { processors: 8, ..Hardware::apple_m1() };
    assert!(!m1.tf32 && !m1.ordered_atomics && (m1.plane, m1.fixed_plane) == (32, true));
    assert_eq!(pick([2048; 3], Element::F32, &m1).instruction, Instruction::Matrix);
    for Candidate { plan, .. } in untimed(&ProductFamily::AnyLoad, &signature([2048; 3], "NN", Element::F32), &m1) {
        let p = plan.partitioning;
        assert!(p.m.tile() * p.n.tile() * p.k.planes / plan.units(&m1) < 96, "{plan}");
    }
}

#[test]
fn a_small_gpu_does_not_split_what_fills_it() {
    let (assumed, extents) = (Hardware::apple_m1(), [256, 256, 8192]);
    assert!(!assumed.counts_processors);
    assert_ne!(pick(extents, Element::F32, &assumed).merge, Merge::Whole);
    assert_eq!(pick(extents, Element::F32, &Hardware { processors: 8, ..assumed }).merge, Merge::Whole);
}

#[test]
fn planes_of_varying_width_take_fragments() {
    for hardware in [Hardware::rdna3(), Hardware::intel_xe2()] {
        assert!(!hardware.fixed_plane);
        assert_eq!(pick([2048; 3], Element::F16, &hardware).instruction, Instruction::Matrix, "{}", hardware.name);
    }
}

/// RADV spills 73 registers with steps of 32 keys, and hundreds in the backward passes.
#[test]
fn on_rdna3_heads_of_128_take_fragments_only_in_short_steps_of_the_forward_pass() {
    let steps = |pass| {
        let problem = signature([4096, 128, 4096], "NN", Element::F16);
        let plans = untimed(&AttentionFamily::of(&problem, pass), &problem, &Hardware::rdna3());
        assert!(!plans.is_empty());
        plans
            .iter()
            .filter(|it| it.plan.instruction == Instruction::Matrix)
            .map(|it| it.plan.partitioning.k.tile())
            .max()
    };
    assert_eq!([Pass::Forward, Pass::QueryGradient, Pass::KeyGradients].map(steps), [Some(16), None, None]);
}

#[test]
fn fragments_that_are_known_to_be_slow_have_to_win_a_timing() {
    for hardware in [Hardware::intel_arc(), Hardware::rdna2()] {
        let ranked = untimed(&ProductFamily::AnyLoad, &signature([2048; 3], "NN", Element::F16), &hardware);
        assert_eq!(ranked[0].plan.instruction, Instruction::Fma, "{}", hardware.name);
        assert!(ranked.iter().any(|it| it.plan.instruction == Instruction::Matrix));
    }
}

#[test]
fn intels_units_keep_their_sums_within_128_registers() {
    for hardware in [Hardware::intel_arc(), Hardware::intel_xe2()] {
        for Candidate { plan, .. } in
            untimed(&ProductFamily::AnyLoad, &signature([2048; 3], "NN", Element::F16), &hardware)
        {
            let p = plan.partitioning;
            assert!(p.m.tile() * p.n.tile() * p.k.planes / plan.units(&hardware) < 96, "{plan}");
        }
    }
}

#[test]
fn vulkans_atomics_cost_more_than_cudas() {
    let (vulkan, problem) = (Hardware::nvidia_on_vulkan(), signature([256, 256, 16_384], "TN", Element::F16));
    let best = |hardware: &Hardware, is_atomic: bool| {
        let ranked = untimed(&ProductFamily::AnyLoad, &problem, hardware);
        ranked.iter().find(|it| matches!(it.plan.merge, Merge::Atomic(_)) == is_atomic).unwrap().estimate
    };
    let relaxed = Hardware { ordered_atomics: false, ..vulkan.clone() };
    assert!(best(&vulkan, true) > best(&relaxed, true) && best(&vulkan, false) == best(&relaxed, false));
}

#[test]
fn nvidias_fragments_have_strides_of_32_bytes() {
    let (hardware, problem) = (Hardware::nvidia_on_vulkan(), signature([2048; 3], "NN", Element::F16));
    let mut ranked = untimed(&ProductFamily::AnyLoad, &problem, &hardware);
    ranked.retain(|it| it.plan.instruction == Instruction::Matrix);
    assert!(!ranked.is_empty());
    for (Candidate { plan, .. }, along_k) in ranked.iter().flat_map(|it| [(it, true), (it, false)]) {
        assert_eq!(StageShape::new(plan.partitioning.m, plan, Element::F16, along_k, 1).pitch * 2 % 32, 0, "{plan}");
    }
}

#[test]
fn cubecls_cpu_runtime_gives_each_core_a_unit() {
    let cpu = Hardware::cubecl_cpu(12);
    assert_eq!((cpu.class, cpu.flat_units()), (Class::Threads, 8));
    assert_eq!(pick([512; 3], Element::F32, &cpu).units(&cpu), 8);
    assert_eq!(untimed(&ROWS[0], &signature([1, 512, 512], "NT", Element::F32), &cpu)[0].plan.units(&cpu), 8);
}

const ROWS: [RowFamily; 4] = [
    RowFamily { combiner: Combiner::Sums(1), work: Work::Read, sweeps: false, adds: true },
    RowFamily {
        combiner: Combiner::Extreme { greatest: true, marked: true },
        work: Work::Traced,
        sweeps: false,
        adds: false,
    },
    RowFamily { combiner: Combiner::Exponentials { weighed: true }, work: Work::Computed, sweeps: false, adds: false },
    RowFamily { combiner: Combiner::Moments, work: Work::Computed, sweeps: true, adds: false },
];

#[test]
fn no_untimed_plan_of_any_family_leaves_a_long_sum_to_a_few_units() {
    let products = [ProductFamily::AnyLoad, ProductFamily::Gathered, ProductFamily::DirectOnly];
    let products = products.iter().flat_map(|it| [[1, 1], [16, 24]].map(|sides| (it as &dyn Family, sides)));
    let rows = ROWS.iter().flat_map(|it| [[1, 1], [1, 3]].map(|sides| (it as &dyn Family, sides)));
    let h100 = Hardware::h100(CudaCompiler::Cpp);
    let many_cores = Hardware { class: Class::Cpu, processors: 16, plane: 8, ..Hardware::webgpu() };
    let devices = [h100, Hardware::apple_m1(), Hardware::rdna3(), Hardware::webgpu(), many_cores];
    for (family, [m, n]) in products.chain(rows) {
        for (hardware, layout) in devices.iter().flat_map(|it| [(it, "NT"), (it, "TN")]) {
            let problem = signature([m, n, 1 << 26], layout, Element::F32);
            let plans = untimed(family, &problem, hardware);
            assert!(!plans.is_empty(), "{problem} on {}", hardware.name);
            for Candidate { plan, .. } in plans {
                let grid = Grid::new(&problem.space, &plan);
                let is_short = grid.share * plan.partitioning.k.registers <= 1 << 17;
                assert!(2 * grid.cubes > hardware.processors || is_short, "{problem} on {}: {plan}", hardware.name);
                assert!(grid.cubes > 1, "{problem} on {}: {plan}", hardware.name);
            }
        }
    }
}
