//! What a step costs where a plane is the SIMD lanes of a host core. The figures are cycles, fitted
//! to timings under lavapipe.

use crate::signature::Signature;
use crate::tile::{Instruction, Load, Plan};
use crate::tune::cost::Demand;

/// A longer step takes seconds to compile, and is rarely the faster.
const MAX_INSTRUCTIONS: usize = 1300;
const MAX_SUMS: usize = 128;
/// The instructions that round an f32 to a half type.
const ROUNDING: usize = 12;

/// What a plane spends on one operand in a step.
pub struct Loads {
    pub cycles: f64,
    pub spill: f64,
    pub instructions: usize,
}

pub fn product_step(bucket: &Signature, plan: &Plan) -> Option<Demand> {
    step_with(bucket, plan, loads(bucket, plan, 1))
}

pub fn step_with(bucket: &Signature, plan: &Plan, rhs: Loads) -> Option<Demand> {
    let (p, space, lhs) = (&plan.partitioning, &bucket.space, loads(bucket, plan, 0));
    let sums = p.m.registers * p.n.registers;
    let instructions = sums * p.k.registers + lhs.instructions + rhs.instructions;
    let planes = p.planes() as f64;
    let math = match plan.instruction {
        Instruction::Fma => planes * (sums * p.k.registers) as f64,
        // Emulated, and taken as one lane at a time.
        _ => (p.m.tile() * p.n.tile() * p.k.tile()) as f64,
    };
    // Sums past the vector registers go to the stack at each step.
    let overhead = 30.0 + 0.8 * excess(sums, 24) + 1.2 * excess(instructions, 600);
    let busy = math + planes * (overhead + lhs.cycles + rhs.cycles);

    let scattered = if p.m.units > 1 { p.m.tile().min(space.m) * p.n.tile().min(space.n) } else { 0 };
    let store = (p.m.registers * sums) as f64 + 10.0 * (sums * (p.k.workers() - 1)) as f64;
    // Neighbouring cells of a lane cost much less in one store than each in its own.
    let fixed = 900.0 + store + scattered as f64 * if p.width < p.n.run(4) { 7.0 } else { 2.0 };
    let spill = planes * (lhs.spill + rhs.spill);
    (sums <= MAX_SUMS && instructions <= MAX_INSTRUCTIONS).then_some(Demand {
        busy,
        alone: busy,
        spill,
        in_flight: 0.0,
        fixed,
        resident: 1,
        doubt: 1.0,
    })
}

fn loads(bucket: &Signature, plan: &Plan, nth: usize) -> Loads {
    let (p, along_k) = (&plan.partitioning, bucket.along_k[nth]);
    let bytes = bucket.cast_from(nth).unwrap_or(bucket.element).bytes();
    let (free, extent) = [(p.m, bucket.space.m), (p.n, bucket.space.n)][nth];
    let elements = free.registers * p.k.registers;
    // A load that all lanes share is nearly free. Any other is a gather, which waits out each
    // cache miss, and so costs more the larger its operand.
    let (issue, instructions) = if free.workers() * p.k.workers() == 1 && plan.load == Load::Direct {
        // A value that feeds several sums is kept in a register, where a lone one is part of its multiply-add.
        // Either way, the driver loads a whole step's first, and parks those past the registers.
        let kept = if [p.n, p.m][nth].registers > 1 { elements as f64 } else { excess(elements, 128) };
        (0.6 * (excess(elements, 128) + kept), 4 * elements / if along_k { p.k } else { free }.run(p.width))
    } else {
        let operand = bucket.footprint()[nth] * bucket.space.k as f64 * bucket.element.bytes() as f64;
        let in_pairs = plan.load == Load::Direct && bytes == 2 && if along_k { p.k } else { free }.run(p.width) > 1;
        let gathers = if in_pairs { elements / 2 } else { elements };
        (
            gathers as f64 * (9.0 + 10.0 * operand / (operand + 2e6)) + (elements - gathers) as f64,
            8 * gathers + elements - gathers,
        )
    };
    // Rows that lie a kilobyte apart compete for cache sets and for the prefetcher.
    let (rivals, pitch, spill) = if along_k {
        (2.0 * free.tile().min(extent) as f64, bucket.space.k, 4.0 * (free.tile() * p.k.tile() * bytes) as f64 / 64.0)
    } else {
        let lines = (free.tile() * bytes).div_ceil(64) as f64;
        let sparse = ((extent * bytes) as f64 / 256.0).min(1.0);
        (12.0 * lines * excess(p.k.tile(), 4), extent, 8.0 * lines * sparse * p.k.tile() as f64)
    };
    let rounding = if bytes > bucket.element.bytes() { ROUNDING * elements } else { 0 };
    let cycles = issue + rounding as f64 + if pitch * bytes >= 1024 { rivals } else { 0.0 };
    Loads { cycles, spill, instructions: instructions + rounding }
}

fn excess(count: usize, free: usize) -> f64 {
    count.saturating_sub(free) as f64
}
