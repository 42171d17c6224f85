//! How cubes share one processor of a GPU. Every family's cost model takes these formulas from here.

use crate::tile::Hardware;

/// A processor issues instructions for this many planes at once.
pub const SCHEDULERS: f64 = 4.0;
/// A processor reads this many bytes from L2 in a cycle.
pub const L2_BYTES: f64 = 32.0;
/// No unit has more registers than this, however few cubes share its processor.
pub const MAX_REGISTERS: usize = 255;
/// Resources never overlap perfectly, so a step also pays this share of the cycles of each.
pub const UNHIDDEN_SHARE: f64 = 0.15;

/// Counts the cubes that fit on a processor at once, which may be none. Each has `units` units of `registers` registers,
/// and takes `shared_bytes` of shared memory.
pub fn resident_cubes(hardware: &Hardware, units: usize, registers: usize, shared_bytes: usize) -> usize {
    const MAX_CUBES: usize = 32;
    const MAX_UNITS: usize = 2048;
    const REGISTER_FILE: usize = 1 << 16;
    // A device reports the shared memory that one cube may take, and a processor may have more than that.
    const LEAST_SHARED_BYTES: usize = 96 << 10;

    let by_registers = REGISTER_FILE / (registers.next_multiple_of(8) * units);
    let by_shared_memory = hardware.shared_bytes.max(LEAST_SHARED_BYTES) / shared_bytes.max(1);
    MAX_CUBES.min(MAX_UNITS / units).min(by_registers).min(by_shared_memory)
}

/// Gives the cycles of a step whose resources work side by side, from the cycles that each of them is busy.
pub fn overlapped(resources: &[f64]) -> f64 {
    resources.iter().copied().fold(0.0, f64::max) + UNHIDDEN_SHARE * resources.iter().sum::<f64>()
}

/// Stretches `cycles` that assume a plane on every scheduler to what they take for a lone cube of `planes` planes.
pub fn on_own_schedulers(cycles: f64, planes: f64) -> f64 {
    cycles * SCHEDULERS / planes
}

/// Gives the bytes that it costs to read a `stretch` of neighbouring bytes. Memory comes in sectors of 32 bytes, and
/// comes fastest in stretches of 128.
pub fn fetched_bytes(stretch: usize) -> usize {
    stretch.max(32) + 16 * usize::from(stretch < 128)
}
