//! A plane's sums under `mma.sync`, where each unit knows which cells it holds.

use cubecl::prelude::*;

use super::{Mma, ProductTile, ShortSums, StepScales};
use crate::tile::epilogue::{Line, Sink};
use crate::tile::layout::Element;
use crate::tile::pipeline::{Stage, Step, moved, place};
use crate::tile::plan::{Partitioning, StageShape, digit};
use crate::tile::ptx::{
    Address, Addresses, LANES, OfA, OfB, Registers, Sums, TF32_ROUNDING, lane, mma_sync, mma_sync_fp8,
};
use crate::tile::split_k::{Job, Output};

/// A *slice* is the stretch of a step that one instruction takes. Each is multiplied while the next is read, also
/// across the barrier between two steps.
#[derive(CubeType)]
pub struct MmaTile {
    /// Each fragment's, in row-major order.
    sums: Array<Sums>,
    /// The slice that has been read and not yet multiplied.
    rows: Registers<OfA>,
    columns: Registers<OfB>,
    /// The plane's first coordinates in its cube's tile.
    m: usize,
    n: usize,
    #[cube(comptime)]
    partitioning: Partitioning,
    #[cube(comptime)]
    lhs: StageShape,
}

#[cube]
impl MmaTile {
    pub fn zeroed(#[comptime] p: Partitioning, #[comptime] lhs: StageShape) -> MmaTile {
        let count = comptime![p.m.registers * p.n.registers];
        let mut sums = Array::<Sums>::new(count);
        #[unroll]
        for fragment in 0..count {
            sums[fragment] = Sums::new(0.0f32);
        }
        let mut rows = Registers::new(comptime![p.m.registers]);
        let mut columns = Registers::new(comptime![p.n.registers]);
        rows.clear();
        columns.clear();
        let unit = UNIT_POS as usize;
        MmaTile {
            sums,
            rows,
            columns,
            m: digit(unit, comptime![LANES * p.n.planes], p.m.planes) * comptime![p.m.units * p.m.registers],
            n: digit(unit, LANES, p.n.planes) * comptime![p.n.units * p.n.registers],
            partitioning: p,
            lhs,
        }
    }

    fn multiply(&mut self) {
        let p = comptime![self.partitioning];
        #[unroll]
        for nth in 0..comptime![p.m.registers * p.n.registers] {
            let (i, j) = (nth / p.n.registers, nth % p.n.registers);
            self.sums[nth] = mma_sync(self.sums[nth], &self.rows, i, &self.columns, j, comptime![self.lhs]);
        }
    }

    /// A lane holds pairs of neighbouring sums. For other lines it trades with a neighbour, so that each write by the
    /// plane still fills whole sectors.
    fn write_top_row<K: Sink>(&self, output: &mut Output<K>, job: &Job, top: usize) {
        let width = comptime![output.format.width];
        let (g, t) = (lane() / 4, lane() % 4);
        // Read by word, a lane's two rows of a fragment stand for neighbours, so that one load takes both.
        let apart = comptime![if self.lhs.is_read_by_word() { (2usize, 1usize) } else { (1usize, 8usize) }];
        let at_once = comptime![if width == 4 { 2usize } else { 1usize }];
        #[unroll]
        for nth in 0..comptime![self.partitioning.n.registers / at_once] {
            let (sums, left) = (self.sums[nth * at_once], self.n + nth * at_once * 8);
            #[unroll]
            for half in 0..2usize {
                let (row, mut line) = (top + apart.0 * g + apart.1 * half, Line::empty());
                let pair = (sums.extract(comptime![2 * half]), sums.extract(comptime![2 * half + 1]));
                if comptime![width == 4] {
                    let next = self.sums[2 * nth + 1];
                    let even = trade(pair.0, next.extract(comptime![2 * half]), 1usize);
                    let odd = trade(pair.1, next.extract(comptime![2 * half + 1]), 1usize);
                    line.insert(0usize, even.0);
                    line.insert(1usize, odd.0);
                    line.insert(2usize, even.1);
                    line.insert(3usize, odd.1);
                    output.write(job, row, left + t % 2 * 8 + t / 2 * 4, line);
                } else if comptime![width == 2] {
                    line.insert(0usize, pair.0);
                    line.insert(1usize, pair.1);
                    output.write(job, row, left + 2 * t, line);
                } else {
                    let rows = trade(pair.0, pair.1, 4usize);
                    let (upper, column) = (row - g % 2 * apart.0, left + 2 * t + g % 2);
                    output.write(job, upper, column, Line::new(rows.0));
                    output.write(job, upper + apart.0, column, Line::new(rows.1));
                }
            }
        }
    }
}

/// Of two lanes that differ in `bit`, the lower gets both their `first`, and the upper both their `second`.
#[cube]
fn trade(first: f32, second: f32, #[comptime] bit: usize) -> (f32, f32) {
    let is_upper = lane() & bit != 0;
    // The shuffle takes only the lanes that are together now, and the last write may have parted them.
    sync_plane();
    let received = plane_shuffle_xor(select(is_upper, first, second), comptime![bit as u32]);
    (select(is_upper, received, first), select(is_upper, second, received))
}

#[cube]
impl ProductTile for MmaTile {
    /// Writes the top row of fragments and moves the others up, again and again. That keeps the loop rolled, so that a
    /// fused epilogue is compiled for one row only.
    fn store<K: Sink>(tile: &mut Self, output: &mut Output<K>, job: &Job) {
        let p = comptime![tile.partitioning];
        tile.multiply();
        for nth in 0..p.m.registers {
            tile.write_top_row::<K>(output, job, tile.m + nth * p.m.units);
            #[unroll]
            for fragment in 0..comptime![(p.m.registers - 1) * p.n.registers] {
                tile.sums[fragment] = tile.sums[fragment + p.n.registers];
            }
        }
    }
}

#[cube]
impl<S: Numeric, L: Size, R: Size> Mma<(), Stage<S, L>, Stage<S, R>> for MmaTile {
    fn add_step(tile: &mut Self, _context: &mut (), lhs: &Stage<S, L>, rhs: &Stage<S, R>, _step: &Step) {
        let p = comptime![tile.partitioning];
        #[unroll]
        for slice in 0..p.k.registers {
            let k = comptime![slice * p.k.units].runtime();
            let rows = read::<S, L, OfA>(lhs, (tile.m, k), comptime![p.m.registers], false);
            let columns = read::<S, R, OfB>(rhs, (tile.n, k), comptime![p.n.registers], false);
            tile.multiply();
            tile.rows.replace(&rows);
            tile.columns.replace(&columns);
        }
    }
}

/// It leaves no slice for later, so the one that [`ProductTile::store`] multiplies is zero.
#[cube]
impl ShortSums for MmaTile {
    fn corner_of_fragment(tile: &Self, down: usize) -> (usize, usize) {
        (tile.m + down * comptime![tile.partitioning.m.units], tile.n)
    }

    fn add_scaled_step<S: Numeric, L: Size, R: Size>(
        tile: &mut Self,
        lhs: &Stage<S, L>,
        rhs: &Stage<S, R>,
        scales: &StepScales,
    ) {
        let p = comptime![tile.partitioning];
        let count = comptime![p.m.registers * p.n.registers];
        let mut parts = Array::<Sums>::new(count);
        #[unroll]
        for slice in 0..p.k.registers {
            let k = comptime![slice * p.k.units].runtime();
            let rows = read::<S, L, OfA>(lhs, (tile.m, k), comptime![p.m.registers], false);
            let columns = read::<S, R, OfB>(rhs, (tile.n, k), comptime![p.n.registers], false);
            #[unroll]
            for nth in 0..count {
                let before = if comptime![slice == 0] { Sums::new(0.0f32) } else { parts[nth] };
                parts[nth] = mma_sync_fp8(
                    before,
                    &rows,
                    nth / p.n.registers,
                    &columns,
                    nth % p.n.registers,
                    comptime![scales.fp8],
                );
            }
        }
        #[unroll]
        for nth in 0..count {
            tile.sums[nth] += parts[nth] * scales.of_fragment(nth);
        }
    }
}

/// `count` fragments of the slice from `corner` on.
///
/// If `transposed`, the stage's free axis is the one that is contracted. Under tf32 a fragment's columns are then
/// interleaved, so that each lane gets the sums that it holds as the left of a further product.
#[cube]
pub(super) fn read<S: Numeric, V: Size, N: Size>(
    stage: &Stage<S, V>,
    corner: (usize, usize),
    #[comptime] count: usize,
    #[comptime] transposed: bool,
) -> Registers<N> {
    let seen = comptime![StageShape { along_k: stage.shape.along_k != transposed, ..stage.shape }];
    let interleaves = comptime![transposed && seen.element == Element::F32];
    let (by_word, each) = (comptime![seen.is_read_by_word()], N::value().comptime());
    let shape = comptime![StageShape { width: if by_word { each / 2 } else { 1 }, ..seen }];
    let at_once = comptime![if by_word { 1 } else { count.min(4 / each) }];
    let mut registers = Registers::<N>::new(count);
    #[unroll]
    for nth in 0..comptime![count / at_once] {
        let (slot_bytes, first) = (stage.reading(), comptime![nth * at_once].runtime());
        let matrices = comptime![if by_word { 0 } else { at_once * each }];
        let at = Blocks { slot_bytes, free: corner.0, k: corner.1, first, each, matrices, interleaves, shape };
        if by_word {
            let size!(W) = comptime![shape.width];
            registers.load_words::<S, V, W, Blocks>(first, &stage.memory, &at);
        } else {
            registers.load_matrices::<S, V, Blocks>(first, &stage.memory, &at, at_once, shape);
        }
    }
    if comptime![shape.element == Element::F32 && !shape.is_rounded] {
        registers.scale(TF32_ROUNDING);
    }
    registers
}

/// Where loads find the fragments from the `first` on. Across the plane, a register is a block of eight free
/// coordinates by half a slice.
#[derive(CubeType)]
struct Blocks {
    slot_bytes: usize,
    /// The corner of fragment 0.
    free: usize,
    k: usize,
    first: usize,
    /// Registers in a fragment.
    #[cube(comptime)]
    each: usize,
    /// Registers that one `ldmatrix` fills. With none, each lane loads its own words.
    #[cube(comptime)]
    matrices: usize,
    #[cube(comptime)]
    interleaves: bool,
    #[cube(comptime)]
    shape: StageShape,
}

#[cube]
impl Blocks {
    fn corner(&self, register: usize) -> (usize, usize) {
        let (strips, half) = (comptime![self.each / 2], comptime![16 / self.shape.element.bytes()]);
        (8 * (register / self.each * strips + register % strips), register / strips % 2 * half)
    }
}

#[cube]
impl Addresses for Blocks {
    fn of_lane(blocks: &Self, lane: usize, #[comptime] register: usize) -> Address {
        let shape = comptime![blocks.shape];
        let (free, k) = if comptime![blocks.matrices == 0] {
            (lane / 4 * shape.width, lane % 4)
        } else {
            let own = blocks.corner(lane / 8 % blocks.matrices);
            let row = if comptime![blocks.interleaves] { lane % 8 / 2 + lane % 2 * 4 } else { lane % 8 };
            if shape.along_k { (own.0 + row, own.1) } else { (own.0, own.1 + row) }
        };
        let block = blocks.corner(blocks.first * blocks.each + register);
        moved(place(blocks.free + free, k, shape), block.0, blocks.k + block.1, shape).in_slot(blocks.slot_bytes)
    }
}
