//! `wgmma`: four planes add the product of two matrices in shared memory to 64 rows of sums, asynchronously.
//!
//! Each plane holds 16 of those rows, as `mma.sync` would. The sums are PTX registers with names, and no values of the
//! kernel. A compiler may copy a value, and one copy while a `wgmma` is in flight makes the assembler run them one by one.
//! Under FP8 each step starts afresh in a second set of registers, the *parts*, which are then scaled into the sums.

use std::fmt::Write;

use cubecl::prelude::*;

use super::{Sums, terms_and_types};
use crate::tile::layout::{Element, Fp8};
use crate::tile::plan::{GROUP_PLANES, Partitioning, Patch, StageShape};

/// A descriptor counts addresses and strides in this many bytes.
const CHUNK_BYTES: usize = 16;
/// An instruction takes this many bytes along `k`.
const SLICE_BYTES: usize = 32;

impl StageShape {
    /// A matrix descriptor of this stage, but for its address.
    fn descriptor(&self) -> u64 {
        let span = self.panel * self.element.bytes();
        let mode = match span {
            128 => 1,
            64 => 2,
            32 => 3,
            _ => 0,
        };
        // One stride leads to the next eight rows, and the other to the next panel. With no swizzle they change places.
        let eight_rows = 8 * span;
        let leading = if mode == 0 { eight_rows } else { self.panel_bytes() };
        ((leading / CHUNK_BYTES) as u64) << 16 | ((eight_rows / CHUNK_BYTES) as u64) << 32 | mode << 62
    }

    /// The chunks before a coordinate that starts an instruction's operand.
    pub fn chunks_before(&self, free: usize, k: usize) -> usize {
        let (row, column) = if self.along_k { (free, k) } else { (k, free) };
        let within = (row * self.pitch + column % self.panel) * self.element.bytes();
        (column / self.panel * self.panel_bytes() + within) / CHUNK_BYTES
    }
}

/// Describes the slot at a shared `address`, from this many `chunks` on.
#[cube]
pub fn descriptor(address: u32, chunks: u32, #[comptime] shape: StageShape) -> u64 {
    // The address of a cube's own shared memory may carry its rank in a cluster in the upper bits.
    let start = (address & 0x3ffff) / comptime![CHUNK_BYTES as u32] + chunks;
    u64::cast_from(start) | comptime![shape.descriptor()]
}

/// The descriptor of the `nth` slot of a stage, from that of its first.
#[cube]
pub fn in_slot(first: u64, nth: usize, #[comptime] shape: StageShape) -> u64 {
    first + u64::cast_from(nth as u32) * comptime![(shape.bytes() / CHUNK_BYTES) as u64]
}

/// Names a unit's sums. A kernel calls it once, before any branch or loop that a compiler could copy it with.
#[cube]
pub fn declare_sums(#[comptime] p: Partitioning) {
    let count = comptime![p.m.registers * sums_in_row(&p)];
    gpu_asm!(".reg .f32 sum<{count}>, part<{count}>;", count = const count, options(nomem));
}

#[cube]
pub fn clear_sums(#[comptime] p: Partitioning) {
    let text = comptime![clearing(&p)];
    gpu_asm!("{text}", text = const text, options(nomem));
}

/// Starts to add one step to the sums, as one group of instructions. `left` describes the planes' own rows.
#[cube]
pub fn start_step(
    left: u64,
    right: u64,
    #[comptime] p: Partitioning,
    #[comptime] shapes: (StageShape, StageShape),
    #[comptime] fp8: Option<Fp8>,
) {
    let text = comptime![step(&p, shapes.0, shapes.1, fp8)];
    gpu_asm!(
        "{{ .reg .b64 left, right, a, b; mov.b64 left, {left}; mov.b64 right, {right};",
        "wgmma.fence.sync.aligned;",
        "{text}wgmma.commit_group.sync.aligned; }}",
        left = in(_) left, right = in(_) right, text = const text, options(explicit_mem, reads_address_space shared)
    );
}

/// Returns once all steps have been read and added, but for the latest `pending`.
#[cube]
pub fn wait_for_steps(#[comptime] pending: usize) {
    gpu_asm!("wgmma.wait_group.sync.aligned {pending};", pending = const pending, options(explicit_mem, reads_address_space shared));
}

/// Adds the parts of one fragment to its sums, each times its scale.
#[cube]
pub fn add_parts(#[comptime] fragment: usize, scales: Sums) {
    #[unroll]
    for cell in 0..4usize {
        let (nth, scale) = (comptime![4 * fragment + cell], scales.extract(cell));
        gpu_asm!("fma.rn.f32 sum{nth}, part{nth}, {scale}, sum{nth};", nth = const nth, scale = in(_) scale, options(nomem));
    }
}

/// Stores a lane's sums of the `nth` such `patch`, where its first pair goes to the shared address `first`. Patches are
/// counted across the tile, then down.
#[cube]
pub fn store_patch(
    first: u32,
    #[comptime] nth: usize,
    #[comptime] p: Partitioning,
    #[comptime] patch: Patch,
    #[comptime] is_swizzled: bool,
) {
    let text = comptime![storing(&p, patch, nth, is_swizzled)];
    gpu_asm!(
        "{{ .reg .b32 first, at; mov.b32 first, {first};\n{text}}}",
        first = in(_) first, text = const text, options(explicit_mem, writes_address_space shared)
    );
}

/// A unit's sums in one instruction.
fn sums_in_row(p: &Partitioning) -> usize {
    4 * p.n.registers
}

fn clearing(p: &Partitioning) -> String {
    (0..p.m.registers * sums_in_row(p)).map(|nth| format!("mov.f32 sum{nth}, 0f00000000;\n")).collect()
}

fn step(p: &Partitioning, left: StageShape, right: StageShape, fp8: Option<Fp8>) -> String {
    let (columns, depth, each) = (p.n.tile(), SLICE_BYTES / left.element.bytes(), sums_in_row(p));
    let (terms, inputs) = terms_and_types(left.element, fp8);
    let can_transpose = fp8.is_none() && left.element != Element::F32;
    let transposes = [left, right].map(|it| format!(", {}", u8::from(!it.along_k))).concat();
    let transposes = if can_transpose { &transposes } else { "" };
    let opcode = format!("wgmma.mma_async.sync.aligned.m64n{columns}k{terms}.f32.{inputs}");
    let name = if fp8.is_some() { "part" } else { "sum" };
    let mut text = String::new();
    for (slice, row) in (0..p.k.registers).flat_map(|slice| (0..p.m.registers).map(move |row| (slice, row))) {
        let a = left.chunks_before(row * GROUP_PLANES * p.m.units, slice * depth);
        let b = right.chunks_before(0, slice * depth);
        let sums = Vec::from_iter((row * each..(row + 1) * each).map(|nth| format!("{name}{nth}"))).join(", ");
        let keeps_sums = u8::from(fp8.is_none() || slice > 0);
        let _ = writeln!(text, "add.s64 a, left, {a}; add.s64 b, right, {b};");
        let _ = writeln!(text, "{opcode} {{{sums}}}, a, b, {keeps_sums}, 1, 1{transposes};");
    }
    text
}

fn storing(p: &Partitioning, patch: Patch, nth: usize, is_swizzled: bool) -> String {
    let fragments = patch.columns / p.n.units;
    let (down, across) = (nth / (p.n.registers / fragments), nth % (p.n.registers / fragments));
    let store = |fragment: usize| {
        let sum = down / 2 * sums_in_row(p) + 4 * (across * fragments + fragment) + 2 * (down % 2);
        let (moving, bytes) =
            (if is_swizzled { "xor.b32" } else { "add.u32" }, fragment * p.n.units * size_of::<f32>());
        format!("{moving} at, first, {bytes}; st.shared.v2.f32 [at], {{sum{sum}, sum{}}};\n", sum + 1)
    };
    (0..fragments).map(store).collect()
}
