//! What a step costs on a GPU, from NVIDIA's published figures for an H100 SXM.

use crate::signature::Signature;
use crate::tile::{Cut, Element, Hardware, Instruction, Load, Plan};
use crate::tune::cost::{Demand, GPU, L2_BYTES, SCHEDULERS};

/// A processor has one port of this many bytes to L1 and shared memory.
const PORT_BYTES: f64 = 128.0;

pub fn product_step(bucket: &Signature, plan: &Plan, hardware: &Hardware) -> Option<Demand> {
    /// Half-precision multiply-adds of a cycle, at the rate of warp-level matrix instructions.
    const MATRIX_RATE: f64 = 1_400.0;
    const REGISTER_FILE: usize = 1 << 16;

    let (p, bytes) = (&plan.partitioning, bucket.element.bytes());
    let (units, planes) = (plan.units(hardware), p.planes() as f64);
    let sides = [(p.m, bucket.along_k[0]), (p.n, bucket.along_k[1])];
    let step_bytes = (p.m.tile() + p.n.tile()) * p.k.tile() * bytes;
    let sums = p.m.tile() * p.n.tile() * if plan.instruction == Instruction::Fma { p.k.workers() } else { 1 } / units;
    let in_flight = match plan.load {
        Load::Direct => (p.m.registers + p.n.registers) * p.k.registers * bytes / 4,
        Load::Staged(_) => step_bytes / 4 / units + step_bytes / (p.width * bytes * units) * 2,
        Load::Tma(_) => 0,
    };
    let held = match (plan.instruction, bucket.element) {
        (Instruction::Fma, _) => p.k.run(p.width),
        // The assembler loads tf32 fragments several deep.
        (Instruction::Matrix, Element::F32) => 4 * (p.k.registers - 1).clamp(1, 3),
        (Instruction::Matrix, _) => 4,
    };
    let operands = (p.m.registers + p.n.registers) * held;
    let registers = 32 + sums + in_flight + operands;

    // A plane's load costs one turn of the port for each stretch of memory that it touches.
    let turns = |(free, along_k): (Cut, bool)| {
        let (inner, outer) = if along_k { (p.k, free) } else { (free, p.k) };
        let run = inner.run(p.width);
        let stretch = (inner.units * run * bytes) as f64 / PORT_BYTES;
        let each = if plan.load == Load::Direct {
            outer.units as f64 * stretch.ceil()
        } else {
            (outer.units as f64 * stretch).ceil()
        };
        (free.registers * p.k.registers / run) as f64 * each
    };
    let (math, reads) = match plan.instruction {
        Instruction::Fma => {
            ((sums * p.k.registers) as f64 * planes / SCHEDULERS, planes * sides.map(turns).iter().sum::<f64>())
        }
        Instruction::Matrix => {
            let read = (p.m.tile() * p.n.planes + p.n.tile() * p.m.planes) * p.k.tile() * bytes;
            ((p.m.tile() * p.n.tile() * p.k.tile() * bytes / 2) as f64 / MATRIX_RATE, read as f64 / PORT_BYTES)
        }
    };
    let (port, barriers) = match plan.load {
        Load::Direct => (reads, 0.0),
        Load::Staged(stages) => (reads + 2.0 * step_bytes as f64 / PORT_BYTES, 60.0 / stages as f64),
        Load::Tma(_) => (reads + step_bytes as f64 / PORT_BYTES, 30.0),
    };
    // Memory comes in sectors of 32 bytes, and fastest in stretches of 128.
    let fetched = |(free, along_k): (Cut, bool), extent: usize| {
        let free = free.tile().min(extent);
        let (rows, row) = if along_k { (free, p.k.tile() * bytes) } else { (p.k.tile(), free * bytes) };
        let dense = !along_k && free == extent;
        (rows * if dense { row } else { row.max(32) + 16 * usize::from(row < 128) }) as f64
    };
    let l2 = (fetched(sides[0], bucket.space.m) + fetched(sides[1], bucket.space.n)) / L2_BYTES;

    let busy = math.max(port).max(l2) + 0.15 * (math + port + l2) + barriers;
    let serial = busy.max(math * SCHEDULERS / planes);
    let alone = match plan.load {
        Load::Direct => serial + GPU.latency,
        Load::Staged(_) => serial.max(GPU.latency) + 2.0 * barriers,
        Load::Tma(stages) => serial.max(GPU.latency / (stages - 1) as f64),
    };
    let fits = [
        2048 / units,
        REGISTER_FILE / (registers * units),
        hardware.shared_bytes.max(96 << 10) / plan.shared_bytes(bucket.element),
        32,
    ];
    let resident = fits.into_iter().min().filter(|cubes| *cubes > 0 && registers <= 232)?;
    let collecting = if plan.instruction == Instruction::Fma { (p.k.workers() - 1) * sums } else { 0 };
    Some(Demand { busy, alone, spill: 0.0, fixed: 100.0 + 2.0 * collecting as f64, resident })
}
