//! What one step of a row reduction asks of a processor.

use super::{RowFamily, Work};
use crate::signature::Signature;
use crate::tile::{Class, Combiner, Hardware, Plan};
use crate::tune::cost::{Demand, GPU, L2_BYTES, SCHEDULERS, UNHIDDEN_SHARE, fetched_bytes, resident_cubes};

/// A unit is taken to hold this many registers on a GPU, whatever its plan.
const REGISTERS: usize = 40;

pub fn step(family: &RowFamily, bucket: &Signature, plan: &Plan, hardware: &Hardware) -> Demand {
    // A sweep reads each term again, and writes one.
    let trips = if family.sweeps { 3.0 } else { 1.0 };
    match hardware.class {
        Class::Gpu => on_gpu(bucket, plan, trips, hardware),
        Class::Cpu | Class::Threads => on_cpu(family, bucket, plan, trips),
    }
}

/// A row reduction does little arithmetic, so its pace is that of L2, and it hides latency with loads in flight.
fn on_gpu(bucket: &Signature, plan: &Plan, trips: f64, hardware: &Hardware) -> Demand {
    let (p, bytes) = (&plan.partitioning, bucket.element.bytes());
    let (rows, terms) = (p.n.tile().min(bucket.space.n), p.k.tile().min(bucket.space.k));
    let (inner, extent) = if bucket.along_k[0] { (p.k, bucket.space.k) } else { (p.n, bucket.space.n) };
    // What a plane reads of one row comes in sectors, unless the rows are short enough to adjoin.
    let stretch = inner.units * p.width * bytes;
    let waste = if inner.tile() >= extent { 1.0 } else { fetched_bytes(stretch) as f64 / stretch as f64 };
    let issue = (p.planes() * (8 + 3 * p.n.registers * p.k.registers)) as f64 / SCHEDULERS;
    let busy = trips * (((rows * terms * bytes) as f64 * waste / L2_BYTES).max(issue) + UNHIDDEN_SHARE * issue);
    let units = p.planes() * p.units_per_plane();
    let fixed = 100.0 + 30.0 * f64::from(p.k.workers().ilog2());
    let in_flight = (rows * terms * bytes) as f64;
    Demand {
        busy,
        alone: busy + trips.min(2.0) * GPU.latency,
        spill: 0.0,
        in_flight,
        fixed,
        resident: resident_cubes(hardware, units, REGISTERS, 0),
        doubt: 1.0,
    }
}

/// The figures are cycles, fitted to timings under lavapipe.
fn on_cpu(family: &RowFamily, bucket: &Signature, plan: &Plan, trips: f64) -> Demand {
    let p = &plan.partitioning;
    let elements = (p.n.registers * p.k.registers) as f64;
    // A lone unit's loads are shared by all lanes, and nearly free, but it does its arithmetic a term at a time.
    let (math, missing, start) = match (p.units_per_plane(), *family) {
        (1, RowFamily { combiner: Combiner::Extreme { .. } | Combiner::LastInOrder, .. }) => {
            (14.0 * elements, 6.0, 330.0)
        }
        (1, _) => (1.7 * elements, 6.0, 330.0),
        // A plain reduction waits on memory, and more than a few gathers at once slow it.
        (_, RowFamily { work: Work::Read | Work::Traced | Work::LightlyTraced, adds, .. }) => {
            let free = if adds && bucket.along_k[0] { 16.0 } else { 8.0 };
            (30.0 * elements + 15.0 * (elements - free).max(0.0), 60.0, 1500.0)
        }
        _ => (37.0 * trips * elements, 60.0, 1500.0),
    };
    // Each tile of columns is one more strided walk through the same memory, which fetches whole cache lines.
    let pitch = if bucket.along_k[0] { 0.0 } else { (bucket.space.n * bucket.element.bytes()) as f64 };
    let lines = p.k.tile() as f64 * (pitch / 64.0).min(1.0);
    let busy = 60.0 * trips + math + 5.0 * lines;
    let spill = (elements * missing * (pitch / 1024.0).min(1.0)).max(14.0 * lines);
    Demand {
        busy,
        alone: busy,
        spill,
        in_flight: 0.0,
        fixed: start + 175.0 * f64::from(p.k.workers().ilog2()),
        resident: 1,
        doubt: 1.0,
    }
}
