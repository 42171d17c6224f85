//! What a step costs if the right operand is quantized.

use super::cpu;
use crate::signature::Signature;
use crate::tile::{BANK_ROW_BYTES, Hardware, LINE_BYTES, Load, Partitioning, Plan, Scheme};
use crate::tune::cost::{
    DOUBT, Demand, GPU, L2_BYTES, SCHEDULERS, fetched_bytes, on_own_schedulers, overlapped, resident_cubes,
};

/// Instructions to get a code's value from its word.
const DECODING: f64 = 2.2;
/// And to scale it, round it and store it in a stage.
const STAGING: f64 = DECODING + 1.7;
/// To load a scale and convert it.
const SCALE: f64 = 4.0;

/// What one unit does in a step of a direct plan.
struct Direct {
    codes: usize,
    words: usize,
    /// Codes in one load.
    line: usize,
    /// The numbers that it loads for its scales.
    scales: usize,
    /// With those that apply the scales.
    multiplications: usize,
}

impl Direct {
    fn of(bucket: &Signature, plan: &Plan, scheme: Scheme) -> Self {
        let p = Partitioning { width: scheme.per_line().max(plan.partitioning.width), ..plan.partitioning };
        let (codes, packed) = (p.n.registers * p.k.registers, if bucket.along_k[1] { p.k } else { p.n });
        let scales = codes / scheme.scaled_together(&p).iter().product::<usize>();
        let (line, for_offsets) =
            (packed.run(scheme.per_line()), usize::from(scheme.has_minima()) * (scales + p.k.registers));
        Self {
            codes,
            words: codes / scheme.per_word() + codes / line * (line * scheme.high_bits()).div_ceil(32),
            line,
            scales: scales * scheme.scale_loads(),
            multiplications: p.m.registers * (codes + scales + for_offsets),
        }
    }
}

/// A unit's registers for its share of a stage's codes, and the instructions that it spends on them in a step.
pub fn staging(plan: &Plan, scheme: Scheme, along_k: bool, units: usize) -> (usize, usize) {
    let codes = (plan.partitioning.n.tile() * plan.partitioning.k.tile()).div_ceil(units).max(scheme.per_word());
    let (lines, scales) = (
        codes.div_ceil(scheme.per_line()),
        codes.div_ceil(scheme.sharing(along_k, scheme.per_line())) * scheme.scale_loads(),
    );
    (
        codes / scheme.per_word() + (4 + scheme.high_bits()) * lines + scales.min(16) + 16,
        (STAGING * codes as f64 + SCALE * (lines + scales) as f64) as usize,
    )
}

pub fn on_cpu(bucket: &Signature, plan: &Plan, scheme: Scheme) -> Option<Demand> {
    let p = &plan.partitioning;
    if plan.load != Load::Direct {
        let (float, decoding) = (cpu::product_step(bucket, plan)?, STAGING * (p.n.tile() * p.k.tile()) as f64);
        return Some(Demand { busy: float.busy + decoding, alone: float.alone + decoding, ..float });
    }
    let Direct { codes, words, scales, multiplications, .. } = Direct::of(bucket, plan, scheme);
    // As for floats, a load that all lanes share is nearly free, and any other is a gather.
    let (load, length) = if p.n.workers() * p.k.workers() == 1 { (1.0, 2) } else { (12.0, 8) };
    let scaling = multiplications - p.m.registers * codes;
    let cycles = DECODING * codes as f64 + load * (words + 2 * scales) as f64 + scaling as f64;
    let spill = (p.n.tile() * p.k.tile() * scheme.bits()) as f64 / 128.0;
    cpu::step_with(
        bucket,
        plan,
        cpu::Loads { cycles, spill, instructions: 2 * codes + length * (words + scales) + scaling },
    )
}

/// For a direct plan. Under any other, dequantizing is one more part of a float product's step.
pub fn on_gpu(bucket: &Signature, plan: &Plan, scheme: Scheme, hardware: &Hardware) -> Option<Demand> {
    let (p, bytes, along_k) = (&plan.partitioning, bucket.element.bytes(), bucket.along_k[1]);
    let (units, planes) = (plan.units(hardware), p.planes() as f64);
    let step_bytes = p.n.tile().min(bucket.space.n) * p.k.tile() * scheme.bits() / 8;
    let stretch = if along_k { p.k } else { p.n }.tile() * scheme.bits() / 8;
    let waste = fetched_bytes(stretch) as f64 / stretch.max(1) as f64;
    let l2 = (step_bytes as f64 * waste + (p.m.tile().min(bucket.space.m) * p.k.tile() * bytes) as f64) / L2_BYTES;
    let Direct { codes, words, line, scales, multiplications } = Direct::of(bucket, plan, scheme);
    let (terms, lines) = (p.m.registers * p.k.registers, codes / line);
    let registers = 40 + p.m.registers * (p.n.registers + 1) + words + 2 * (lines + scales.min(16)) + terms * bytes / 4;
    (registers <= hardware.registers && multiplications <= 2048).then_some(())?;
    let left_loads = terms.div_ceil(if bucket.along_k[0] { p.k } else { p.m }.run(p.width));
    let loads = 16 + 3 * (lines + left_loads) + terms * usize::from(bytes < 4);
    let issue =
        ((loads + multiplications) as f64 + DECODING * codes as f64 + SCALE * scales as f64) * planes / SCHEDULERS;
    // A plane's load takes a turn of the port for each stretch of memory that it touches.
    let (inner, outer) = if along_k { (p.k, p.n) } else { (p.n, p.k) };
    let turns = outer.units * (inner.units * line * scheme.bits() / 8).div_ceil(BANK_ROW_BYTES);
    let left_turns = p.m.units * (p.k.units * p.k.run(scheme.per_line()) * bytes).div_ceil(BANK_ROW_BYTES);
    let port = planes * (lines * turns + scales * outer.units + left_loads * left_turns) as f64;
    let busy = overlapped(&[issue, port, l2]);
    let resident = resident_cubes(hardware, units, registers, 0).max(1);
    Some(Demand {
        busy,
        alone: busy.max(on_own_schedulers(issue, planes)) + GPU.latency,
        spill: 0.0,
        in_flight: step_bytes.min(units * 4 * LINE_BYTES) as f64,
        fixed: 100.0 + (2 * (p.k.workers() - 1) * p.m.registers * p.n.registers) as f64,
        resident,
        doubt: if line == scheme.per_line() { 1.0 } else { DOUBT },
    })
}
