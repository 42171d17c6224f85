//! Which rows, columns and features of a chain each unit holds.

use cubecl::prelude::*;

use crate::tile::epilogue::{Line, Sink};
use crate::tile::layout::Element;
use crate::tile::mma::Planes;
use crate::tile::pipeline::Ring;
use crate::tile::plan::{BANK_ROW_BYTES, Cut, Hardware, Instruction, Partitioning, Plan, StageShape, digit};
use crate::tile::ptx::LANES;
use crate::tile::split_k::{Job, Output};

/// Under matrix instructions, this many neighbouring units share a row. Each holds pairs of neighbouring cells.
pub const QUAD: usize = 4;

/// What is compiled into a chain. Rows are its plan's `m`, features its `n`, and columns its `k`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Chain {
    pub partitioning: Partitioning,
    pub instruction: Instruction,
    pub element: Element,
    pub ring: Ring,
    pub planes: Planes,
}

impl Chain {
    pub fn new(plan: &Plan, element: Element, hardware: &Hardware) -> Self {
        let (Plan { partitioning, instruction, .. }, ring) = (*plan, Ring::of(plan, hardware));
        Self { partitioning, instruction, element, ring, planes: Planes::of(hardware) }
    }

    /// The free axis of the stage of a stream with `size` features.
    pub fn stage_cut(size: usize) -> Cut {
        Cut::new(1, 1, Self::padded(size).next_power_of_two())
    }

    /// For streams of these sizes.
    pub fn shared_bytes(&self, plan: &Plan, sizes: [usize; 2]) -> usize {
        let stage = |size| StageShape::new(Self::stage_cut(size), plan, self.element, false, 1).bytes();
        let exchanges = if self.instruction == Instruction::Matrix { self.exchange_bytes() } else { 0 };
        // Two votes among the units take two words of each.
        let votes = 16 * self.ring.units;
        plan.load.stages() * sizes.map(stage).iter().sum::<usize>() + exchanges + votes + 2 * BANK_ROW_BYTES
    }

    pub fn is_direct(&self) -> bool {
        self.instruction == Instruction::Fma
    }

    /// A unit's rows.
    pub fn rows(&self) -> usize {
        let m = self.partitioning.m;
        if self.is_direct() { m.registers } else { m.tile() * QUAD / self.ring.units }
    }

    /// A unit's columns of a step. Without stages, an edge is taken a column at a time.
    pub fn columns(&self, edge: bool) -> usize {
        if self.is_direct() && edge { 1 } else { self.ring.depth / self.sharers() }
    }

    /// A unit's features, of `size`. The last may lie past the end.
    pub fn features(&self, size: usize) -> usize {
        match self.is_direct() {
            true => (0..).take_while(|nth| self.feature_offset(*nth) < size).count(),
            false => Self::padded(size) / QUAD,
        }
    }

    /// Every fragment's sides divide it.
    pub fn padded(size: usize) -> usize {
        size.next_multiple_of(16)
    }

    /// How many neighbouring features a unit holds.
    pub fn run(&self) -> usize {
        if self.is_direct() { self.partitioning.width } else { 2 }
    }

    /// The units that hold different columns of one row.
    pub fn sharers(&self) -> usize {
        if self.is_direct() { self.partitioning.k.units } else { QUAD }
    }

    pub fn is_tf32(&self) -> bool {
        self.instruction == Instruction::Mma && self.element == Element::F32
    }

    pub fn row_offset(&self, nth: usize) -> usize {
        match self.instruction {
            Instruction::Fma => nth,
            Instruction::Mma | Instruction::Wgmma => nth * LANES / QUAD,
            Instruction::Matrix => nth * self.ring.units / QUAD,
        }
    }

    pub fn column_offset(&self, nth: usize) -> usize {
        if self.is_direct() || self.is_tf32() { nth * self.sharers() } else { self.feature_offset(nth) }
    }

    pub fn feature_offset(&self, nth: usize) -> usize {
        let holders = if self.is_direct() { self.partitioning.n.units } else { QUAD };
        nth / self.run() * self.run() * holders + nth % self.run()
    }
}

/// A unit's first row in its cube's tile, its first column in a step, and its first feature.
#[derive(CubeType, Clone, Copy)]
#[expand(derive(Clone, Copy))]
pub struct Cells {
    pub row: usize,
    pub column: usize,
    pub feature: usize,
    #[cube(comptime)]
    pub chain: Chain,
}

#[cube]
impl Cells {
    pub fn of_unit(#[comptime] chain: Chain) -> Cells {
        let (unit, p) = (UNIT_POS as usize, comptime![chain.partitioning]);
        if comptime![chain.is_direct()] {
            let row = digit(unit, comptime![p.k.units * p.n.units], comptime![p.m.workers()]) * p.m.registers;
            let feature = digit(unit, p.k.units, p.n.units) * p.width;
            Cells { row, column: digit(unit, 1usize, p.k.units), feature, chain }
        } else {
            let row = if comptime![chain.instruction == Instruction::Mma] {
                unit / LANES * comptime![p.m.units * p.m.registers] + unit % LANES / QUAD
            } else {
                unit / QUAD
            };
            Cells {
                row,
                column: unit % QUAD * comptime![if chain.is_tf32() { 1usize } else { 2 }],
                feature: unit % QUAD * 2,
                chain,
            }
        }
    }

    /// The `nth` feature that it gives [`Engine::left`](super::Engine::left) of a row.
    pub fn contracted(&self, #[comptime] nth: usize) -> usize {
        if comptime![self.chain.is_direct()] {
            self.feature + comptime![self.chain.feature_offset(nth)]
        } else {
            self.column + comptime![self.chain.column_offset(nth)]
        }
    }

    /// Whether it is the first of the units that hold the same scores.
    pub fn owns_scores(&self) -> bool {
        if comptime![self.chain.is_direct()] { self.feature == 0 } else { true.runtime() }
    }

    /// Call it before shuffles, which take only the units that are together now.
    pub fn converge(&self) {
        if comptime![self.chain.planes.sync && self.chain.sharers() * self.chain.partitioning.n.units > 1] {
            sync_plane();
        }
    }

    pub fn greatest_of_row(&self, own: f32) -> f32 {
        let mut greatest = own;
        #[unroll]
        for bit in 0..comptime![self.chain.sharers().ilog2()] {
            greatest = max(greatest, plane_shuffle_xor(greatest, comptime![1u32 << bit]));
        }
        greatest
    }

    pub fn sum_of_row(&self, own: f32) -> f32 {
        sum_of_lanes(own, 1usize, comptime![self.chain.sharers()])
    }

    /// Writes each row's `size` sums, times that row's factor, from the result's column `left` on.
    pub fn store<K: Sink>(
        &self,
        output: &mut Output<K>,
        job: &Job,
        sums: &Array<f32>,
        factors: &Array<f32>,
        #[comptime] columns: (usize, usize),
    ) {
        let (chain, width) = (comptime![self.chain], comptime![output.format.width]);
        let (left, size) = (comptime![columns.0], comptime![columns.1]);
        let features = comptime![chain.features(size)];
        // Without matrix instructions, each of a row's units has summed its own columns.
        let sharers = comptime![if chain.is_direct() { chain.sharers() } else { 1 }];
        #[unroll]
        for i in 0..comptime![chain.rows()] {
            #[unroll]
            for nth in 0..comptime![features / width] {
                let mut line = Line::empty();
                if comptime![sharers > 1] {
                    self.converge();
                }
                #[unroll]
                for lane in 0..width {
                    let sum = sum_of_lanes(sums[comptime![i * features + nth * width + lane]], 1usize, sharers);
                    line.insert(lane, sum * factors[i]);
                }
                let feature = self.feature + comptime![chain.feature_offset(nth * width)];
                if feature < size && self.column.is_multiple_of(sharers) {
                    output.write(job, self.row + comptime![chain.row_offset(i)], left + feature, line);
                }
            }
        }
    }
}

/// Gives each of `count` units that lie `apart` in a plane the same sum of their values.
#[cube]
pub fn sum_of_lanes(own: f32, #[comptime] apart: usize, #[comptime] count: usize) -> f32 {
    let mut sum = own;
    #[unroll]
    for bit in 0..comptime![count.ilog2()] {
        sum += plane_shuffle_xor(sum, comptime![(apart as u32) << bit]);
    }
    sum
}
