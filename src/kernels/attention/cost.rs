//! What one step of attention asks of a processor. A GPU's figures are counts of machine code at NVIDIA's published
//! rates, and a CPU's are fitted to timings under lavapipe.

use super::{AttentionFamily, Pass};
use crate::tile::{BANK_ROW_BYTES, Chain, Class, Hardware, Instruction, LINE_BYTES, Load, Plan};
use crate::tune::cost::{
    Demand, GPU, L2_BYTES, MAX_REGISTERS, SCHEDULERS, on_own_schedulers, overlapped, resident_cubes,
};

/// A longer step takes a CPU's driver many seconds to compile.
const MAX_CPU_INSTRUCTIONS: usize = 1100;
/// The same for NVRTC, in a plane's matrix instructions.
const MAX_MATRIX_INSTRUCTIONS: usize = 128;

/// For each instruction, those that neither spill on a GPU nor compile for long. If all do, those that come
/// nearest: matrix instructions that spill are still far ahead of plain arithmetic. Repeated fragments spill by the
/// hundred, so they have to fit.
pub fn affordable(family: &AttentionFamily, plans: Vec<Plan>, hardware: &Hardware) -> Vec<(Plan, Demand)> {
    let steps: Vec<StepCost<'_>> = plans.into_iter().map(|plan| StepCost::new(family, plan, hardware)).collect();
    let of_instruction = |steps: &[StepCost<'_>]| {
        let least = steps.iter().map(StepCost::excess).fold(f64::INFINITY, f64::min);
        let least = if steps[0].repeated_fragments() > 0 { 1.0 } else { least };
        steps.iter().filter(|it| it.excess() <= least.max(1.0)).map(|it| (it.plan, it.demand())).collect::<Vec<_>>()
    };
    steps.chunk_by(|a, b| a.plan.instruction == b.plan.instruction).flat_map(of_instruction).collect()
}

struct StepCost<'a> {
    family: &'a AttentionFamily,
    hardware: &'a Hardware,
    plan: Plan,
    chain: Chain,
    /// The products that contract features, and those that contract columns.
    scoring: usize,
    summing: usize,
}

impl<'a> StepCost<'a> {
    fn new(family: &'a AttentionFamily, plan: Plan, hardware: &'a Hardware) -> Self {
        let (scoring, summing) = match family.pass {
            Pass::Forward => (1, 1),
            Pass::QueryGradient => (2, 1),
            Pass::KeyGradients => (2, 2),
        };
        Self { family, hardware, plan, chain: Chain::new(&plan, family.element, hardware), scoring, summing }
    }

    /// A unit's rows, columns and features.
    fn cells(&self) -> [usize; 3] {
        [self.chain.rows(), self.chain.columns(false), self.chain.features(self.family.size)]
    }

    fn bytes(&self) -> usize {
        2 * self.chain.ring.depth * self.family.size * self.family.element.bytes()
    }

    /// The lines that a unit copies into the stages.
    fn copies(&self) -> usize {
        let padded = Chain::stage_cut(self.family.size).tile();
        (self.bytes() / self.family.size * padded).div_ceil(LINE_BYTES * self.chain.ring.units)
    }

    fn registers(&self) -> usize {
        let ([rows, columns, features], bytes) = (self.cells(), self.family.element.bytes());
        let held = self.scoring * rows * features * if self.chain.is_direct() { 4 } else { bytes } / 4;
        let loads = match self.plan.load {
            Load::Direct => 16 + 2 * columns,
            Load::Staged(_) => 5 * self.copies(),
            Load::Async(_) | Load::Tma(_) => 2 * self.copies(),
        };
        let scores = rows * columns * (2 * self.scoring + self.summing - 1) / 2;
        40 + 2 * rows
            + held
            + self.summing * rows * features
            + scores
            + loads
            + 16 * (self.scoring - 1)
            + self.repeated_fragments()
    }

    /// The registers of the fragments that stay throughout, and of up to two rows of streamed ones, which RADV loads ahead.
    fn repeated_fragments(&self) -> usize {
        let are_repeated = self.hardware.repeats_fragments && self.plan.instruction == Instruction::Matrix;
        let row = Chain::padded(self.family.size) * self.family.element.bytes() / 4;
        if are_repeated { (self.scoring + self.plan.partitioning.k.registers.min(2)) * row } else { 0 }
    }

    /// A plane's, in one step.
    fn matrix_instructions(&self) -> usize {
        let p = &self.plan.partitioning;
        (self.scoring + self.summing) * p.m.registers * p.k.tile() * Chain::padded(self.family.size)
            / (p.n.units * p.k.units)
    }

    /// Its registers or its length, as a share of what it may have.
    fn excess(&self) -> f64 {
        let [rows, columns, features] = self.cells();
        match (self.hardware.class, self.plan.instruction) {
            (Class::Gpu, Instruction::Mma) => {
                let length = self.matrix_instructions() as f64 / MAX_MATRIX_INSTRUCTIONS as f64;
                length.max(self.registers() as f64 / MAX_REGISTERS as f64)
            }
            (Class::Gpu, _) => self.registers() as f64 / self.hardware.registers as f64,
            _ => {
                let loads = if self.is_uniform() { 1 } else { 4 };
                let each = (self.scoring + self.summing) * features * (rows + loads) + 16 * rows;
                (columns * each) as f64 / MAX_CPU_INSTRUCTIONS as f64
            }
        }
    }

    /// Whether all units of a plane read the same lines.
    fn is_uniform(&self) -> bool {
        self.chain.is_direct() && self.plan.partitioning.n.units * self.plan.partitioning.k.units == 1
    }

    /// A unit's instructions on the scores and on the running sums, besides the products.
    fn softmax(&self) -> usize {
        let ([rows, columns, features], p) = (self.cells(), &self.plan.partitioning);
        let shuffles = if self.chain.is_direct() { 2 * self.scoring * p.n.units.ilog2() as usize } else { 0 };
        let exponential = if self.hardware.cuda_cpp { 2 } else { 7 };
        let each = rows * columns * (exponential + shuffles + 4 * self.scoring);
        each + match self.family.pass {
            Pass::Forward => rows * (features + 2 * exponential + 2 * self.chain.sharers().ilog2() as usize),
            Pass::QueryGradient => 0,
            Pass::KeyGradients => 12 * columns,
        }
    }

    fn demand(&self) -> Demand {
        match self.hardware.class {
            Class::Gpu => self.on_gpu(),
            Class::Cpu => self.on_cpu(),
            Class::Threads => self.on_cpu().shared_among(self.plan.partitioning.planes()),
        }
    }

    fn on_cpu(&self) -> Demand {
        let ([rows, columns, features], p) = (self.cells(), &self.plan.partitioning);
        let products = (self.scoring + self.summing) as f64;
        let math = match self.chain.is_direct() {
            true => (columns * features) as f64 * (rows as f64 + if self.is_uniform() { 0.7 } else { 9.0 }),
            // Emulated, and taken as one lane at a time.
            false => (p.m.tile() / p.m.planes * p.k.tile() * self.family.size) as f64,
        };
        let busy = p.planes() as f64 * (60.0 + products * math + 2.0 * self.softmax() as f64);
        let fixed = 900.0 + 12.0 * products * (rows * features) as f64;
        Demand { busy, alone: busy, spill: self.bytes() as f64 / 16.0, in_flight: 0.0, fixed, resident: 1, doubt: 1.0 }
    }

    fn on_gpu(&self) -> Demand {
        let ([rows, columns, features], p, hardware) = (self.cells(), &self.plan.partitioning, self.hardware);
        let (products, planes, bytes) = (self.scoring + self.summing, p.planes() as f64, self.family.element.bytes());
        let terms = products * p.m.tile() * p.k.tile() * Chain::padded(self.family.size);
        let (math, reads, arithmetic) = if self.chain.is_direct() {
            let (values, lines) = (products * columns * features, products * columns * features / p.width);
            let turns = lines * p.k.units * (p.n.units * p.width * bytes).div_ceil(BANK_ROW_BYTES);
            (0.0, turns, values * (rows + usize::from(bytes < 4)) + 2 * lines)
        } else {
            let turns = products * self.bytes() / 2 / BANK_ROW_BYTES;
            // Opaque fragments pass each score and each sum through shared memory, and back.
            let passed = rows * (self.scoring * columns + self.summing * (columns + features));
            let passed = if self.plan.instruction == Instruction::Matrix { 3 * passed } else { 0 };
            let for_each_copy = if self.plan.load.is_asynchronous() { 2 } else { 3 };
            let instructions = self.matrix_instructions() + turns / 4 + for_each_copy * self.copies();
            ((terms * bytes / 2) as f64 / hardware.matrix_rate as f64, turns + passed, instructions + passed)
        };
        // A register that has spilled is stored and loaded in each step.
        let spills = 2 * self.registers().saturating_sub(MAX_REGISTERS);
        let (reads, arithmetic) = (reads + spills, arithmetic + spills);
        let staging = if self.chain.is_direct() { 0 } else { self.bytes() / BANK_ROW_BYTES };
        let (port, l2) = (planes * reads as f64 + staging as f64, self.bytes() as f64 / L2_BYTES);
        let issue = (20 + arithmetic + self.softmax()) as f64 * planes / SCHEDULERS;
        let barriers = match (self.plan.instruction, self.plan.load) {
            (Instruction::Fma, _) => 0.0,
            (Instruction::Matrix, _) => 60.0 * (products + self.summing * features.div_ceil(columns)) as f64,
            (_, load) => 60.0 / load.stages().min(2) as f64,
        };
        let busy = overlapped(&[math, port, l2, issue]) + barriers;
        // A plane's products wait for its softmax, and that for them.
        let serial = busy.max(on_own_schedulers(math + issue, planes));
        let ahead = self.plan.load.stages().saturating_sub(1).max(1);
        let (alone, in_flight) = match self.chain.is_direct() {
            true => (serial + 2.0 * GPU.latency, self.bytes() / 2),
            false => (serial.max(GPU.latency / ahead as f64), ahead * self.bytes()),
        };
        let (units, registers) = (self.chain.ring.units, self.registers().min(MAX_REGISTERS));
        let shared = self.chain.shared_bytes(&self.plan, [self.family.size; 2]) + 1024;
        let resident = resident_cubes(hardware, units, registers, shared).max(1);
        let fixed = 100.0 + (products * rows * features) as f64 * planes;
        Demand { busy, alone, spill: 0.0, in_flight: in_flight as f64, fixed, resident, doubt: 1.0 }
    }
}
