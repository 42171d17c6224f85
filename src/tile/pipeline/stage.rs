use cubecl::prelude::barrier::Barrier;
use cubecl::prelude::*;
use cubecl::std::Swizzle;

use super::Input;
use crate::tile::layout::{Displacement, Element};
use crate::tile::plan::{Cut, Instruction, Plan};
use crate::tile::split_k::Job;

/// Shared memory serves this many bytes at once, one word from each bank.
const BANK_ROW_BYTES: usize = 128;

/// One step of one operand in shared memory. It keeps the operand's own order, so that lines are
/// stored as they were loaded.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct StageShape {
    /// Whether rows, and so lines, run along `k`.
    pub along_k: bool,
    /// Elements in a line.
    pub width: usize,
    pub rows: usize,
    pub columns: usize,
    /// Elements from one row to the next.
    pub pitch: usize,
    /// A line's index has its low `swizzle_bits` flipped by the bits `swizzle_shift` above them.
    swizzle_bits: u32,
    swizzle_shift: u32,
}

impl StageShape {
    pub fn new(free: Cut, plan: &Plan, element: Element, along_k: bool, width: usize) -> Self {
        let p = &plan.partitioning;
        let (rows, columns) = if along_k { (free.tile(), p.k.tile()) } else { (p.k.tile(), free.tile()) };
        let mut shape = Self { along_k, width, rows, columns, pitch: columns, swizzle_bits: 0, swizzle_shift: 0 };
        match plan.instruction {
            // A fragment is loaded by address and stride, so its rows cannot be permuted; padding
            // them puts consecutive rows on different banks all the same.
            Instruction::Matrix => shape.pitch += Self::skew(element),
            // Neighbouring units read the same column a run of rows apart, which is one bank.
            Instruction::Fma if along_k => {
                shape.swizzle_shift = (columns / width * free.run(p.width)).trailing_zeros();
                let lines_across_banks = BANK_ROW_BYTES / (width * element.bytes());
                shape.swizzle_bits = lines_across_banks.ilog2().min(shape.swizzle_shift);
            }
            Instruction::Fma => {}
        }
        shape
    }

    /// Elements of padding after each row of a stage that feeds fragments.
    pub fn skew(element: Element) -> usize {
        16 / element.bytes()
    }

    pub fn elements(&self) -> usize {
        self.rows * self.pitch
    }

    /// Lines that hold data.
    fn lines(&self) -> usize {
        self.rows * self.columns / self.width
    }
}

/// A ring of stages for one operand.
#[derive(CubeType)]
pub struct Stage<S: Numeric, V: Size> {
    lines: Shared<[Vector<S, V>]>,
    #[cube(comptime)]
    pub shape: StageShape,
}

#[cube]
impl<S: Numeric, V: Size> Stage<S, V> {
    pub fn new(#[comptime] shape: StageShape, #[comptime] slots: usize) -> Self {
        let lines = comptime![slots * shape.elements() / shape.width];
        Stage::<S, V> { lines: Shared::new_aligned_slice(lines, BANK_ROW_BYTES), shape }
    }

    fn index(&self, slot: usize, free: usize, k: usize) -> usize {
        let shape = comptime![self.shape];
        let offset = if shape.along_k { free * shape.pitch + k } else { k * shape.pitch + free };
        let swizzle = Swizzle::new(shape.swizzle_bits, 0u32, comptime![shape.swizzle_shift as i32]);
        let line = swizzle.apply((offset / shape.width) as u32, 1usize) as usize;
        slot * comptime![shape.elements() / shape.width] + line
    }

    pub fn line(&self, slot: usize, free: usize, k: usize) -> Vector<S, V> {
        self.lines[self.index(slot, free, k)]
    }

    /// The memory from a coordinate on, for a fragment to be loaded from.
    pub fn tail(&self, slot: usize, free: usize, k: usize) -> &[Vector<S, V>] {
        let start = self.index(slot, free, k);
        &self.lines[start..self.lines.len()]
    }

    /// Starts the bulk copy of one step, which `barrier` counts in bytes. The accelerator fills
    /// what lies past the operand's edges with zeros.
    pub fn request<E: Numeric>(
        &mut self,
        input: &Input<E, S, V>,
        barrier: &Barrier,
        slot: usize,
        batch: usize,
        free: usize,
        k: usize,
    ) {
        let shape = comptime![self.shape];
        let lines = comptime![shape.elements() / shape.width];
        #[comptime]
        if let ComptimeOption::Some(source) = &input.bulk {
            let (row, column) = if shape.along_k { (free, k) } else { (k, free) };
            let target = &mut self.lines[slot * lines..(slot + 1) * lines];
            barrier.tma_load_3d(&source.map, target, (batch % source.batches) as i32, row as i32, column as i32);
        }
    }
}

/// One unit's part in copying an operand's steps to a stage: neighbouring units take neighbouring
/// lines. The lines wait in registers between the two halves, so that arithmetic can overlap the load.
#[derive(CubeType)]
pub struct StagedLoader<E: Numeric, V: Size> {
    origins: Sequence<Displacement>,
    frees: Sequence<usize>,
    ks: Sequence<usize>,
    in_flight: Array<Vector<E, V>>,
    #[cube(comptime)]
    copies: usize,
}

#[cube]
impl<E: Numeric, V: Size> StagedLoader<E, V> {
    /// `corner` is the tile's first coordinate on the operand's free axis.
    pub fn new<S: Numeric>(input: &Input<E, S, V>, job: &Job, corner: usize, #[comptime] units: usize) -> Self {
        let shape = comptime![input.shape];
        let copies = comptime![shape.lines().div_ceil(units)];
        let mut origins = Sequence::new();
        let mut frees = Sequence::new();
        let mut ks = Sequence::new();
        #[unroll]
        for copy in 0..copies {
            let mut line = UNIT_POS as usize + copy * units;
            if comptime![(copy + 1) * units > shape.lines()] {
                // Spare units copy the last line again, which is harmless and needs no branch.
                line = min(line, comptime![shape.lines() - 1].runtime());
            }
            let row = line * shape.width / shape.columns;
            let column = line * shape.width % shape.columns;
            let (free, k) = if shape.along_k { (row, column) } else { (column, row) };
            origins.push(input.origin(job.batch, corner + free));
            frees.push(free);
            ks.push(k);
        }
        StagedLoader::<E, V> { origins, frees, ks, in_flight: Array::new(copies), copies }
    }

    pub fn issue<S: Numeric>(&mut self, input: &Input<E, S, V>, k: usize, #[comptime] edge: bool) {
        #[unroll]
        for copy in 0..self.copies {
            self.in_flight[copy] = input.line(self.origins.index(copy), &input.depth(k + self.ks[copy], edge));
        }
    }

    pub fn commit<S: Numeric>(&self, stage: &mut Stage<S, V>, slot: usize) {
        #[unroll]
        for copy in 0..self.copies {
            let index = stage.index(slot, self.frees[copy], self.ks[copy]);
            stage.lines[index] = Vector::cast_from(self.in_flight[copy]);
        }
    }
}
