//! The cost model: a plan's time from the problem and the device's properties alone.

mod cpu;
mod gpu;

use crate::signature::{Family, Signature};
use crate::tile::{Class, Element, Grid, Hardware, Merge, Plan};

/// What a class of device does, in cycles of one processor.
struct Rates {
    hertz: f64,
    /// Bytes from main memory, with all processors asking.
    memory_bytes: f64,
    /// The bytes of a cube's operands at which half of a step's [spill](Demand::spill) is paid.
    cache: f64,
    /// Until a load from main memory arrives.
    latency: f64,
    launch: f64,
    /// To store one sum, and to add one atomically.
    store: f64,
    atomic: f64,
}

/// What one cube asks of its processor.
#[derive(Clone, Copy, Debug)]
pub struct Demand {
    /// Cycles of the busiest shared resource, for one step.
    busy: f64,
    /// Cycles that a step takes at least, however idle the processor.
    alone: f64,
    /// Further cycles of a step whose operands have left the cache since the last tile.
    spill: f64,
    /// Cycles to start and finish a tile, besides writing it.
    fixed: f64,
    /// Cubes that fit on a processor at once.
    resident: usize,
}

pub fn seconds(bucket: &Signature, plan: &Plan, demand: &Demand, hardware: &Hardware) -> f64 {
    let rates = if hardware.class == Class::Gpu { &gpu::RATES } else { &cpu::RATES };
    let (space, p) = (&bucket.space, &plan.partitioning);
    let grid = Grid::new(space, plan);
    let (share, cells, bytes) = (grid.share as f64, space.cells() as f64, bucket.element.bytes() as f64);
    let tile_cells = (p.m.tile().min(space.m) * p.n.tile().min(space.n)) as f64;
    // Streaming cubes are at different places along `k`, so they share less through the caches.
    let (jobs, steps) = match grid.merge {
        Merge::StreamK(_) => (share / p.steps(space) as f64 + 1.0, 1.1 * share),
        _ => (1.0, share),
    };
    let write = tile_cells * if matches!(grid.merge, Merge::Atomic(_)) { rates.atomic } else { rates.store };
    let walked = (space.m + space.n) as f64 * (grid.share * p.k.tile()).min(space.k) as f64 * bytes;
    let busy = demand.busy + demand.spill * walked / (walked + rates.cache);

    // The busiest processor runs its cubes in waves of as many as are resident.
    let wave = |cubes: usize| {
        let ends = jobs * (cubes as f64 * (write + demand.fixed) + rates.latency);
        steps * demand.alone.max(cubes as f64 * busy) + ends
    };
    let mine = grid.cubes.div_ceil(hardware.processors);
    let last = mine % demand.resident;
    let compute = (mine / demand.resident) as f64 * wave(demand.resident) + if last > 0 { wave(last) } else { 0.0 };

    let all = hardware.processors as f64;
    let operands = space.batch as f64 * (space.m + space.n) as f64 * space.k as f64;
    let memory = (operands + cells) * bytes / (rates.memory_bytes * all);
    let pass = |parts: f64| rates.launch + (parts + 1.0) * cells * rates.store / all + parts * rates.latency / 8.0;
    let merge = match grid.merge {
        Merge::Whole => 0.0,
        Merge::Atomic(_) if bucket.element == Element::F32 => pass(0.0),
        Merge::Atomic(_) => pass(0.0) + pass(1.0),
        Merge::Workspace(parts) => pass(parts as f64),
        Merge::StreamK(_) => {
            let sharers = (p.steps(space) as f64 / share).max(1.0) + 1.0;
            rates.launch + sharers * (write + rates.latency)
        }
    };
    // Arithmetic and memory overlap, though never perfectly.
    (rates.launch + compute.max(memory) + 0.25 * compute.min(memory) + merge) / rates.hertz
}

/// `None` for a kernel whose sums would not stay in registers.
pub fn product_step(bucket: &Signature, plan: &Plan, hardware: &Hardware) -> Option<Demand> {
    match hardware.class {
        Class::Gpu => gpu::product_step(bucket, plan, hardware),
        Class::Cpu => cpu::product_step(bucket, plan),
    }
}

pub fn reduction_step(bucket: &Signature, plan: &Plan, hardware: &Hardware) -> Demand {
    // A sweep reads each term again, and writes one.
    let trips = if matches!(bucket.family, Family::RowReduction { sweeps: true, .. }) { 3.0 } else { 1.0 };
    match hardware.class {
        Class::Gpu => gpu::reduction_step(bucket, plan, trips),
        Class::Cpu => cpu::reduction_step(bucket, plan, trips),
    }
}

/// Whether matrix instructions are the fast way to multiply `element` here. A CPU only emulates them.
pub fn favours_fragments(element: Element, hardware: &Hardware) -> bool {
    hardware.class == Class::Gpu && hardware.fragment(element).is_some()
}

/// Whether the device has matrix instructions for `element` that tile kernels cannot use.
pub fn forgoes_fragments(element: Element, hardware: &Hardware) -> bool {
    !hardware.fixed_plane && hardware.fragments.iter().any(|(input, _)| *input == element)
}
