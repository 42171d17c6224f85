//! What a step costs where a plane is the SIMD lanes of a host core. The figures are fitted to
//! timings under lavapipe.

use super::{Demand, Rates};
use crate::report::Signature;
use crate::tile::{Cut, Hardware, Instruction, Load, Plan};

pub const RATES: Rates =
    Rates { hertz: 4e9, memory_bytes: 8.0, latency: 0.0, launch: 100_000.0, store: 16.0, atomic: 56.0 };

pub fn product_step(bucket: &Signature, plan: &Plan, hardware: &Hardware) -> Option<Demand> {
    let (p, space, bytes) = (&plan.partitioning, &bucket.space, bucket.element.bytes());
    let sums = p.m.registers * p.n.registers;
    let far = (space.m + space.n) * space.k * bytes > 1 << 20;
    let mut code = sums * p.k.registers;
    let mut load = |free: Cut, along_k: bool, extent: usize| {
        let elements = free.registers * p.k.registers;
        let lines = elements / if along_k { p.k.run(p.width) } else { free.run(p.width) };
        let uniform = free.workers() * p.k.workers() == 1 && plan.load == Load::Direct;
        code += if uniform { 4 * lines } else { 8 * elements };
        let issue =
            if uniform { elements as f64 + 2.0 * lines as f64 } else { 27.0 * elements as f64 + 0.5 * lines as f64 };
        let cache_lines = if along_k { 0 } else { p.k.tile() * (free.tile() * bytes).div_ceil(64) };
        issue + cache_lines as f64 * if far { 10.8 * ((extent * bytes) as f64 / 256.0).min(1.0) } else { 3.8 }
    };
    let loads = load(p.m, bucket.along_k[0], space.m) + load(p.n, bucket.along_k[1], space.n);
    let carried = 1.3 * sums.min(24) as f64 + 3.2 * sums.saturating_sub(24) as f64;
    let mut busy = p.planes() as f64 * (70.0 + 0.5 * (sums * p.k.registers) as f64 + carried + loads);
    if plan.instruction == Instruction::Matrix {
        busy *= 1000.0;
    }
    let _ = hardware;
    let fixed = 200.0 + 1.3 * (p.m.registers * sums) as f64 + (30 * sums * (p.k.workers() - 1)) as f64;
    (sums <= 128 && code <= 2000).then_some(Demand { busy, alone: busy, fixed, resident: 1 })
}
