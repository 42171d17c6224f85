//! The cost model: a plan's time from the problem and the device's properties alone.

mod processor;

use std::time::Duration;

pub use processor::*;

use crate::signature::Signature;
use crate::tile::{Class, Element, Grid, Hardware, Merge, Plan};

/// What a class of device does, in cycles of one processor.
pub struct Rates {
    hertz: f64,
    /// Bytes from main memory, with all processors asking.
    memory_bytes: f64,
    /// The bytes of a cube's operands at which half of a step's [spill](Demand::spill) is paid.
    cache: f64,
    /// Until a load from main memory arrives.
    pub latency: f64,
    launch: f64,
    /// To store one sum, and to add one atomically.
    store: f64,
    atomic: f64,
}

/// NVIDIA's published figures for an H100 SXM. Other GPUs are taken to scale with their processor count.
pub const GPU: Rates =
    Rates { hertz: 1.75e9, memory_bytes: 13.0, cache: 50e6, latency: 700.0, launch: 4_000.0, store: 0.2, atomic: 0.6 };
/// A GPU's rates are unmeasured, whereas instructions can be counted. So a loop that spends more of them than a good one
/// has to lead by this factor.
pub const DOUBT: f64 = 1.3;
/// Memory reaches its full rate only with this many bytes in flight from each processor.
const SATURATING_BYTES: f64 = 32_768.0;
/// Fitted to timings under lavapipe.
const CPU: Rates =
    Rates { hertz: 4e9, memory_bytes: 16.0, cache: 280e3, latency: 0.0, launch: 1e6, store: 8.0, atomic: 54.0 };

/// What one cube asks of its processor.
#[derive(Clone, Copy, Debug)]
pub struct Demand {
    /// Cycles of the busiest shared resource, for one step.
    pub busy: f64,
    /// Cycles that a step takes at least, however idle the processor.
    pub alone: f64,
    /// Further cycles of a step whose operands have left the cache since the last tile.
    pub spill: f64,
    /// Bytes that it has asked of memory at once.
    pub in_flight: f64,
    /// Cycles to start and finish a tile, besides writing it.
    pub fixed: f64,
    /// Cubes that fit on a processor at once.
    pub resident: usize,
    /// A factor on the estimate of a kernel that the model may flatter.
    pub doubt: f64,
}

impl Demand {
    /// Where a cube's planes run side by side.
    pub fn shared_among(self, planes: usize) -> Self {
        let share = |cycles: f64| cycles / planes as f64;
        Self { busy: share(self.busy), alone: share(self.alone), spill: share(self.spill), ..self }
    }
}

/// Writing this much pushes everything else out of the last-level cache.
pub fn eviction_bytes(hardware: &Hardware) -> usize {
    hardware.max_buffer_bytes.min(if hardware.class == Class::Gpu { 128 << 20 } else { 32 << 20 })
}

pub fn launch_cycles(hardware: &Hardware) -> f64 {
    rates(hardware).launch
}

pub fn launch(hardware: &Hardware) -> Duration {
    Duration::from_secs_f64(rates(hardware).launch / rates(hardware).hertz)
}

fn rates(hardware: &Hardware) -> &'static Rates {
    if hardware.class == Class::Gpu { &GPU } else { &CPU }
}

pub fn seconds(bucket: &Signature, plan: &Plan, demand: &Demand, hardware: &Hardware) -> f64 {
    let rates = rates(hardware);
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
    let footprint: f64 = bucket.footprint().iter().sum();
    let walked = footprint * (grid.share * p.k.tile()).min(space.k) as f64 * bytes;
    let busy = demand.busy + demand.spill * walked / (walked + rates.cache);

    // A unit's ordered atomics take a trip to memory each, one after another.
    let is_ordered = hardware.ordered_atomics && matches!(grid.merge, Merge::Atomic(_));
    let trips = 1.0 + if is_ordered { (tile_cells / plan.units(hardware) as f64).ceil() } else { 0.0 };
    // The busiest processor runs its cubes in waves of as many as are resident.
    let wave = |cubes: usize| {
        let ends = jobs * (cubes as f64 * (write + demand.fixed) + trips * rates.latency);
        steps * demand.alone.max(cubes as f64 * busy) + ends
    };
    let mine = grid.cubes.div_ceil(hardware.processors);
    let last = mine % demand.resident;
    let compute = (mine / demand.resident) as f64 * wave(demand.resident) + if last > 0 { wave(last) } else { 0.0 };

    let all = hardware.processors as f64;
    let operands = space.batch as f64 * footprint * space.k as f64;
    let at_once = demand.in_flight * (grid.cubes as f64 / all).min(demand.resident as f64);
    let saturation = if hardware.class == Class::Gpu { (at_once / SATURATING_BYTES).min(1.0) } else { 1.0 };
    let memory = (operands + cells) * bytes / (rates.memory_bytes * all * saturation);
    let pass = |parts: f64| rates.launch + (parts + 1.0) * cells * rates.store / all + parts * rates.latency / 8.0;
    let merge = match grid.merge {
        Merge::Whole => 0.0,
        Merge::Atomic(_) if bucket.element == Element::F32 => pass(0.0),
        Merge::Atomic(_) | Merge::TmaAtomic(_) => pass(0.0) + pass(1.0),
        Merge::Workspace(parts) => pass(parts as f64),
        Merge::StreamK(_) => {
            let sharers = (p.steps(space) as f64 / share).max(1.0) + 1.0;
            rates.launch + sharers * (write + rates.latency)
        }
    };
    // Arithmetic and memory overlap, though never perfectly.
    demand.doubt * (rates.launch + compute.max(memory) + 0.25 * compute.min(memory) + merge) / rates.hertz
}
