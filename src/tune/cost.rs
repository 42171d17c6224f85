//! The cost model: a plan's time from the problem and the device's properties alone.

use crate::report::Signature;
use crate::tile::{Class, Cut, Element, Grid, Hardware, Instruction, Load, Merge, Plan};

/// What a class of device does, in cycles of one processor.
struct Rates {
    hertz: f64,
    /// Bytes from main memory, with all processors asking.
    memory_bytes: f64,
    /// Until a load from main memory arrives.
    latency: f64,
    launch: f64,
    /// To store one sum, and to add one atomically.
    store: f64,
    atomic: f64,
}

/// From NVIDIA's published figures for an H100 SXM; other GPUs are taken to scale with their
/// processor count.
const GPU: Rates =
    Rates { hertz: 1.75e9, memory_bytes: 13.0, latency: 700.0, launch: 4_000.0, store: 0.2, atomic: 0.6 };
/// Measured under lavapipe.
const CPU: Rates = Rates { hertz: 4e9, memory_bytes: 4.0, latency: 0.0, launch: 100_000.0, store: 6.0, atomic: 30.0 };

/// What one cube asks of its processor.
#[derive(Clone, Copy, Debug)]
pub struct Demand {
    /// Cycles of the busiest shared resource, for one step.
    busy: f64,
    /// Cycles that a step takes at least, however idle the processor.
    alone: f64,
    /// Cycles to start and finish a tile, besides writing it.
    fixed: f64,
    /// Cubes that fit on a processor at once.
    resident: usize,
}

pub fn seconds(bucket: &Signature, plan: &Plan, demand: &Demand, hardware: &Hardware) -> f64 {
    let rates = if hardware.class == Class::Gpu { &GPU } else { &CPU };
    let (space, p) = (&bucket.space, &plan.partitioning);
    let grid = Grid::new(space, plan);
    let (steps, cells) = (grid.share as f64, space.cells() as f64);
    let tile_cells = (p.m.tile().min(space.m) * p.n.tile().min(space.n)) as f64;
    let jobs = match grid.merge {
        Merge::StreamK(_) => steps / p.steps(space) as f64 + 1.0,
        _ => 1.0,
    };
    let write = tile_cells * if matches!(grid.merge, Merge::Atomic(_)) { rates.atomic } else { rates.store };

    // The busiest processor runs its cubes in waves of as many as are resident.
    let wave = |cubes: usize| {
        let ends = jobs * (cubes as f64 * (write + demand.fixed) + rates.latency);
        steps * demand.alone.max(cubes as f64 * demand.busy) + ends
    };
    let mine = grid.cubes.div_ceil(hardware.processors);
    let last = mine % demand.resident;
    let compute = (mine / demand.resident) as f64 * wave(demand.resident) + if last > 0 { wave(last) } else { 0.0 };

    let all = hardware.processors as f64;
    let stream = |bytes: f64| bytes / (rates.memory_bytes * all);
    let operands = space.batch as f64 * (space.m + space.n) as f64 * space.k as f64;
    let memory = stream((operands + cells) * bucket.element.bytes() as f64);
    let pass = |parts: f64| rates.launch + (parts + 1.0) * cells * rates.store / all + parts * rates.latency / 8.0;
    let merge = match grid.merge {
        Merge::Whole => 0.0,
        Merge::Atomic(_) if bucket.element == Element::F32 => pass(0.0),
        Merge::Atomic(_) => pass(0.0) + pass(1.0),
        Merge::Workspace(parts) => pass(parts as f64),
        Merge::StreamK(_) => {
            let sharers = (p.steps(space) as f64 / steps).max(1.0) + 1.0;
            rates.launch + sharers * (write + rates.latency)
        }
    };
    // Arithmetic and memory overlap, though never perfectly.
    (rates.launch + compute.max(memory) + 0.25 * compute.min(memory) + merge) / rates.hertz
}

/// `None` for a kernel whose sums would not stay in registers.
pub fn product_step(bucket: &Signature, plan: &Plan, hardware: &Hardware) -> Option<Demand> {
    match hardware.class {
        Class::Gpu => gpu_step(bucket, plan, hardware),
        Class::Cpu => cpu_step(bucket, plan, hardware),
    }
}

fn gpu_step(bucket: &Signature, plan: &Plan, hardware: &Hardware) -> Option<Demand> {
    // A processor issues for four planes at once, and has one port of 128 bytes to L1 and shared
    // memory, and a narrower one to L2.
    const SCHEDULERS: f64 = 4.0;
    const PORT_BYTES: f64 = 128.0;
    const L2_BYTES: f64 = 32.0;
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
    let operands =
        (p.m.registers + p.n.registers) * if plan.instruction == Instruction::Fma { p.k.run(p.width) } else { 4 };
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
    Some(Demand { busy, alone, fixed: 100.0 + 2.0 * collecting as f64, resident })
}

fn cpu_step(bucket: &Signature, plan: &Plan, _hardware: &Hardware) -> Option<Demand> {
    let p = &plan.partitioning;
    let sums = p.m.registers * p.n.registers;
    let load = |free: Cut| {
        (free.registers * p.k.registers) as f64
            * if free.units * p.k.units > 1 || plan.load != Load::Direct { 20.0 } else { 1.5 }
    };
    let mut busy = p.planes() as f64 * ((sums * p.k.registers) as f64 + load(p.m) + load(p.n) + sums as f64);
    if plan.instruction == Instruction::Matrix {
        busy *= 1000.0;
    }
    let _ = bucket;
    (sums <= 128).then_some(Demand { busy, alone: busy, fixed: 200.0, resident: 1 })
}

/// Whether matrix instructions are the fast way to multiply `element` here. A CPU only emulates them.
pub fn favours_fragments(element: Element, hardware: &Hardware) -> bool {
    hardware.class == Class::Gpu && hardware.fragment(element).is_some()
}

/// Whether the device has matrix instructions for `element` that tile kernels cannot use.
pub fn forgoes_fragments(element: Element, hardware: &Hardware) -> bool {
    !hardware.fixed_plane && hardware.fragments.iter().any(|(input, _)| *input == element)
}
