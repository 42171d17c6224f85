//! What a step costs on a GPU, from NVIDIA's published figures for an H100 SXM and from counts of its machine code.

use super::quantized;
use crate::signature::Signature;
use crate::tile::{
    BANK_ROW_BYTES, Cut, Element, Fp8, GROUP_PLANES, Hardware, Instruction, LANES, LINE_BYTES, Load, Plan, Scheme,
    Space,
};
use crate::tune::cost::{
    DOUBT, Demand, GPU, L2_BYTES, MAX_REGISTERS, SCHEDULERS, UNHIDDEN_SHARE, fetched_bytes, on_own_schedulers,
    overlapped, resident_cubes,
};

/// A processor has one port of this many bytes to L1 and shared memory.
const PORT_BYTES: f64 = 128.0;
/// A processor's half-precision multiply-adds in a cycle, by `wgmma`.
const WGMMA_RATE: f64 = 2048.0;
/// With two planes, a scheduler has one to issue while the other waits.
const LEAST_MMA_PLANES: usize = 8;
/// The assembler lets a unit wait for its first load after about three, however many its step has.
const DIRECT_BYTES_IN_FLIGHT: usize = 3 * LINE_BYTES;

pub fn product_step(bucket: &Signature, plan: &Plan, borders: usize, hardware: &Hardware) -> Option<Demand> {
    let (p, bytes) = (&plan.partitioning, bucket.element.bytes());
    let (units, planes) = (plan.units(hardware), p.planes() as f64);
    let sides = [(p.m, bucket.along_k[0]), (p.n, bucket.along_k[1])];
    let step_bytes = (p.m.tile() + p.n.tile()) * p.k.tile() * bytes;

    let accesses = [0, 1].map(|nth| Access {
        along_k: bucket.along_k[nth],
        width: bucket.cast_from(nth).map_or(p.width, |it| p.width.min(LINE_BYTES / it.bytes())),
        borders,
        codes: bucket.scheme().filter(|_| nth == 1),
        cast_from: bucket.cast_from(nth),
    });
    let registers = registers(plan, bucket.element, accesses, bucket.fp8(), units, hardware.registers)?;
    let resident = resident_cubes(hardware, units, registers, plan.shared_bytes(bucket.element) + 512);
    let least_planes = if plan.instruction == Instruction::Mma { LEAST_MMA_PLANES } else { 1 };
    (resident * p.planes() >= least_planes).then_some(())?;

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
    let multiplications = p.m.registers * p.n.registers * p.k.registers;
    let (math, reads) = if plan.instruction == Instruction::Fma {
        (multiplications as f64 * planes / SCHEDULERS, planes * sides.map(turns).iter().sum::<f64>())
    } else if plan.instruction == Instruction::Wgmma {
        // Each instruction reads its own 64 rows, and all the columns.
        let rows = (GROUP_PLANES * p.m.units) as f64;
        let read = p.m.tile() as f64 / rows * (rows + p.n.tile() as f64) * (p.k.tile() * bytes) as f64;
        ((p.m.tile() * p.n.tile() * p.k.tile() * bytes / 2) as f64 / WGMMA_RATE, read / PORT_BYTES)
    } else {
        let read = |(free, along_k): (Cut, bool)| {
            // Read word by word, TMA's swizzle puts two rows on each bank.
            let conflicts = bytes == 4 && !along_k && matches!(plan.load, Load::Tma(_));
            (free.units * free.registers * p.k.tile() * bytes * (1 + usize::from(conflicts))) as f64 / PORT_BYTES
        };
        let math = (p.m.tile() * p.n.tile() * p.k.tile() * bytes / 2) as f64 / hardware.matrix_rate as f64;
        (math, planes * sides.map(read).iter().sum::<f64>())
    };
    let (port, barriers) = match plan.load {
        Load::Direct => (reads, 0.0),
        Load::Staged(stages) => (reads + 2.0 * step_bytes as f64 / PORT_BYTES, 60.0 / stages as f64),
        _ if plan.has_producer() => (reads, 0.0),
        Load::Async(_) | Load::Tma(_) => (reads + step_bytes as f64 / PORT_BYTES, 30.0),
    };
    let right_bits = bucket.scheme().map_or(8 * bucket.cast_from(1).map_or(bytes, Element::bytes), |it| it.bits());
    let fetched = |(free, along_k): (Cut, bool), extent: usize, bits: usize| {
        let free = free.tile().min(extent);
        let (rows, row) = if along_k { (free, p.k.tile() * bits / 8) } else { (p.k.tile(), free * bits / 8) };
        let dense = !along_k && free == extent;
        (rows * if dense { row } else { fetched_bytes(row) }) as f64
    };
    let l2 = (fetched(sides[0], bucket.space.m, 8 * bytes) + fetched(sides[1], bucket.space.n, right_bits)) / L2_BYTES;
    let scaling = bucket.fp8().map_or(0, |it| 4 * p.m.registers * p.n.registers + 5 * it.scales(p));
    let instructions = (instructions(plan, bucket.element, accesses, units) + scaling) as f64;
    let issue = instructions * planes / SCHEDULERS;

    let busy = overlapped(&[math, port, l2, issue]) + barriers;
    let serial = busy.max(on_own_schedulers(math.max(issue), planes));
    let (alone, steps_ahead) = match plan.load {
        Load::Direct => (serial + GPU.latency, 1),
        // Codes and what is cast wait in registers, whatever loads the left operand.
        _ if bucket.scheme().is_some() || bucket.cast_from(1).is_some() => {
            (serial.max(GPU.latency) + 2.0 * barriers, 1)
        }
        Load::Staged(_) => (serial.max(GPU.latency) + 2.0 * barriers, 1),
        // The planes that multiply hold two slots, so the producer has only the others to fill.
        Load::Tma(stages) if plan.has_producer() => {
            (overlapped(&[serial, GPU.latency / (stages - 2).max(1) as f64]) - UNHIDDEN_SHARE * serial, stages - 1)
        }
        Load::Async(stages) | Load::Tma(stages) => (serial.max(GPU.latency / (stages - 1) as f64), stages - 1),
    };
    let row_bits = 8 * bytes * p.m.tile().min(bucket.space.m) + right_bits * p.n.tile().min(bucket.space.n);
    let in_flight = steps_ahead * row_bits * p.k.tile() / 8;
    let in_flight = if plan.load == Load::Direct { in_flight.min(units * DIRECT_BYTES_IN_FLIGHT) } else { in_flight };
    let doubt = if is_lean(bucket, plan, instructions) { 1.0 } else { DOUBT };
    let sums = p.m.registers * p.n.registers;
    let collecting = if plan.instruction == Instruction::Fma { (p.k.workers() - 1) * sums } else { 0 };
    let fixed = 100.0 + 2.0 * collecting as f64;
    Some(Demand { busy, alone, spill: 0.0, in_flight: in_flight as f64, fixed, resident, doubt })
}

/// How an operand is read, as far as a kernel's registers go.
#[derive(Clone, Copy)]
pub struct Access {
    pub along_k: bool,
    pub width: usize,
    /// Those of a window, each of which takes a position for every line.
    pub borders: usize,
    pub codes: Option<Scheme>,
    pub cast_from: Option<Element>,
}

impl Access {
    /// What is cast passes through registers.
    fn load(&self, plan: &Plan) -> Load {
        if self.cast_from.is_some() && plan.load != Load::Direct { Load::FALLBACK } else { plan.load }
    }
}

/// The lines that a unit copies in a step, and how many addresses they take.
fn copies(plan: &Plan, free: Cut, access: Access, element: Element, units: usize) -> (usize, usize) {
    let depth = plan.partitioning.k.tile();
    let lines = (free.tile() * depth / access.width).div_ceil(units);
    let is_dense = access.along_k && access.borders == 0 && plan.instruction.is_ptx();
    (lines, lines.div_ceil(if is_dense { (depth * element.bytes()).div_ceil(BANK_ROW_BYTES) } else { 1 }))
}

/// Whether an `mma` plan keeps everything in registers.
pub fn fits_registers(plan: &Plan, element: Element, accesses: [Access; 2], fp8: Option<Fp8>) -> bool {
    registers(plan, element, accesses, fp8, plan.partitioning.planes() * LANES, MAX_REGISTERS).is_some()
}

fn wgmma_registers(plan: &Plan) -> usize {
    32 + 4 * plan.partitioning.m.registers * plan.partitioning.n.registers
}

/// A step's own sums, and its scales with their addresses.
fn fp8_registers(Plan { partitioning: p, .. }: &Plan, fp8: Option<Fp8>) -> usize {
    fp8.map_or(0, |it| 4 * p.m.registers * p.n.registers + 2 * it.scales(p))
}

/// The cubes of a plan with a producer that a processor holds at once.
pub fn resident(plan: &Plan, element: Element, fp8: Option<Fp8>, hardware: &Hardware) -> usize {
    resident_cubes(
        hardware,
        plan.units(hardware),
        wgmma_registers(plan) + fp8_registers(plan, fp8),
        plan.shared_bytes(element) + 512,
    )
    .max(1)
}

/// A unit's registers, unless it would spill.
fn registers(
    plan: &Plan,
    element: Element,
    accesses: [Access; 2],
    fp8: Option<Fp8>,
    units: usize,
    budget: usize,
) -> Option<usize> {
    let p = &plan.partitioning;
    let for_loads = |nth: usize| {
        let (free, access) = ([p.m, p.n][nth], accesses[nth]);
        if let Some(scheme) = access.codes {
            return quantized::staging(plan, scheme, access.along_k, units).0;
        }
        let ((lines, addresses), bytes) =
            (copies(plan, free, access, element, units), access.cast_from.unwrap_or(element).bytes());
        match access.load(plan) {
            Load::Direct => (free.registers * p.k.registers * bytes).min(DIRECT_BYTES_IN_FLIGHT) / 4,
            Load::Staged(_) => lines * (access.width * bytes).div_ceil(4) + addresses * (2 + access.borders),
            Load::Async(_) => addresses * (1 + access.borders),
            Load::Tma(_) => 0,
        }
    };
    let (fragments, sides) = (p.m.registers * p.n.registers, p.m.registers + p.n.registers);
    let (own, most) = match plan.instruction {
        // One operand passes by a value at a time.
        Instruction::Fma if plan.load == Load::Direct => {
            (16 + fragments + sides + p.m.registers.min(p.n.registers) * p.k.run(p.width), budget)
        }
        Instruction::Fma => (32 + fragments + sides * p.k.run(p.width), budget),
        // The driver's fragments may hold each value more than once.
        Instruction::Matrix => (32 + p.m.tile() * p.n.tile() / units + sides * p.m.units / 2, budget),
        // This count takes in the addresses, so it may reach all of a unit's registers.
        Instruction::Mma => (24 + 4 * fragments + 2 * (4 * p.m.registers + 2 * p.n.registers), MAX_REGISTERS),
        // A producer makes it three planes on one scheduler, which share its registers equally.
        Instruction::Wgmma if plan.has_producer() && p.planes() > GROUP_PLANES => (wgmma_registers(plan), 168),
        Instruction::Wgmma => (wgmma_registers(plan), MAX_REGISTERS),
    };
    // The assembler keeps an asynchronous copy's target and size too, and would rather spill than recompute them.
    let kept = |free: Cut, access: Access| match access.load(plan) {
        Load::Async(_) if access.codes.is_none() => 2 * copies(plan, free, access, element, units).1,
        _ => 0,
    };
    Some(own + fp8_registers(plan, fp8) + for_loads(0) + for_loads(1))
        .filter(|count| count + kept(p.m, accesses[0]) + kept(p.n, accesses[1]) <= most)
}

/// Whether a loop loads whole lines, and spends no more instructions than a good one does.
fn is_lean(bucket: &Signature, plan: &Plan, instructions: f64) -> bool {
    let (p, Space { m, n, .. }) = (&plan.partitioning, bucket.space);
    // For each `mma.sync`. A narrow result reuses less of what it loads, and a vector nothing.
    let budget = match (m.min(n), bucket.element) {
        (..=1, _) if plan.load != Load::Direct => return false,
        _ if bucket.scheme().is_some() || bucket.fp8().is_some() || bucket.cast_from(1).is_some() => return true,
        (128.., Element::F32) => 3.0,
        (_, Element::F32) => f64::INFINITY,
        (128.., _) => 2.25,
        (17.., _) => 4.0,
        _ => 6.0,
    };
    let sides = [(p.m, m, bucket.along_k[0]), (p.n, n, bucket.along_k[1])];
    match plan.instruction {
        Instruction::Fma => sides.into_iter().all(|(free, extent, along_k)| {
            (if along_k { p.k } else { free }).run(p.width) == p.width || (!along_k && extent < p.width)
        }),
        Instruction::Matrix | Instruction::Wgmma => true,
        Instruction::Mma => {
            let [down, across] = sides.map(|(free, extent, _)| free.tile().min(extent).div_ceil(free.units));
            instructions * p.planes() as f64 <= budget * (down * across * p.k.registers) as f64
        }
    }
}

/// About how many instructions a plane issues in a step.
fn instructions(plan: &Plan, element: Element, accesses: [Access; 2], units: usize) -> usize {
    const LOOP: usize = 16;
    let (p, bytes) = (&plan.partitioning, element.bytes());
    let is_tf32 = plan.instruction == Instruction::Mma && element == Element::F32;
    let side = |free: Cut, access @ Access { along_k, .. }: Access| {
        let (copies, addresses) = copies(plan, free, access, element, units);
        let panels = (if along_k { p.k } else { free }.tile() * bytes).div_ceil(BANK_ROW_BYTES);
        let words = free.units * free.registers * p.k.tile() * bytes / (4 * LANES);
        let reads = match plan.instruction {
            Instruction::Fma => free.registers * p.k.registers / if along_k { p.k } else { free }.run(p.width),
            Instruction::Wgmma => 0,
            _ if is_tf32 && !along_k => words * 8 / free.units,
            _ => p.k.registers * (words / p.k.registers).div_ceil(LINE_BYTES / 4),
        };
        if let Some(scheme) = access.codes {
            return reads + copies + quantized::staging(plan, scheme, along_k, units).1;
        }
        match access.load(plan) {
            Load::Direct => 3 * reads,
            Load::Staged(_) if access.cast_from.is_some() => reads + 2 * addresses + copies * (2 + access.width / 2),
            Load::Staged(_) => reads + 2 * addresses + copies * (2 + if is_tf32 { p.width } else { 0 }),
            Load::Async(_) => reads + 2 * addresses + 2 * copies + 8 + if is_tf32 { words } else { 0 },
            Load::Tma(_) => reads + 25 + 10 * panels + if is_tf32 { words } else { 0 },
        }
    };
    // A `wgmma` takes all the columns, and its descriptors a few instructions more.
    let in_row = if plan.instruction == Instruction::Wgmma { 6 } else { p.n.registers };
    let loads = if plan.has_producer() { 0 } else { side(p.m, accesses[0]) + side(p.n, accesses[1]) };
    LOOP + p.m.registers * in_row * p.k.registers + loads
}
