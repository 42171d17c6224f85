//! What a step costs on a GPU. The figures are NVIDIA's published ones for an H100 SXM, and other
//! GPUs are taken to scale with their processor count.

use super::{Demand, Rates};
use crate::signature::Signature;
use crate::tile::{Cut, Element, Hardware, Instruction, Load, Plan};

pub const RATES: Rates =
    Rates { hertz: 1.75e9, memory_bytes: 13.0, cache: 50e6, latency: 700.0, launch: 4_000.0, store: 0.2, atomic: 0.6 };

// A processor issues for four planes at once, and has one port of 128 bytes to L1 and shared
// memory, and a narrower one to L2.
const SCHEDULERS: f64 = 4.0;
const PORT_BYTES: f64 = 128.0;
const L2_BYTES: f64 = 32.0;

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
        Load::Direct => serial + RATES.latency,
        Load::Staged(_) => serial.max(RATES.latency) + 2.0 * barriers,
        Load::Tma(stages) => serial.max(RATES.latency / (stages - 1) as f64),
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

/// A row reduction does little arithmetic, so its pace is that of L2, and it hides latency with loads in flight.
pub fn reduction_step(bucket: &Signature, plan: &Plan, trips: f64) -> Demand {
    let (p, bytes) = (&plan.partitioning, bucket.element.bytes());
    let (rows, terms) = (p.n.tile().min(bucket.space.n), p.k.tile().min(bucket.space.k));
    let (inner, extent) = if bucket.along_k[0] { (p.k, bucket.space.k) } else { (p.n, bucket.space.n) };
    // What a plane reads of one row comes in sectors, unless the rows are short enough to adjoin.
    let stretch = inner.units * p.width * bytes;
    let waste = if inner.tile() >= extent {
        1.0
    } else {
        (stretch.max(32) + 16 * usize::from(stretch < 128)) as f64 / stretch as f64
    };
    let issue = (p.planes() * (8 + 3 * p.n.registers * p.k.registers)) as f64 / SCHEDULERS;
    let busy = trips * (((rows * terms * bytes) as f64 * waste / L2_BYTES).max(issue) + 0.15 * issue);
    let units = p.planes() * p.units_per_plane();
    let fixed = 100.0 + 30.0 * f64::from(p.k.workers().ilog2());
    Demand { busy, alone: busy + trips.min(2.0) * RATES.latency, spill: 0.0, fixed, resident: (1536 / units).min(32) }
}
