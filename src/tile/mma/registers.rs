use cubecl::prelude::*;

use super::{Mma, ProductTile};
use crate::tile::epilogue::{Line, Sink};
use crate::tile::pipeline::{Block, Run, Stage, Step};
use crate::tile::plan::{Partitioning, Place};
use crate::tile::split_k::{Job, Output};

/// The f32 sums that one unit holds in registers. The tuner chooses how many.
///
/// Indices are known when the kernel compiles, so loops over them take `#[unroll]`.
#[derive(CubeType)]
pub struct RegisterTile {
    sums: Array<f32>,
    pub(crate) place: Place,
    #[cube(comptime)]
    pub(crate) partitioning: Partitioning,
}

#[cube]
impl RegisterTile {
    /// How many rows it has.
    pub fn rows(&self) -> comptime_type!(usize) {
        comptime![self.partitioning.m.registers]
    }

    /// How many columns it has.
    pub fn columns(&self) -> comptime_type!(usize) {
        comptime![self.partitioning.n.registers]
    }

    /// Adds a term to one of its cells.
    pub fn add(&mut self, #[comptime] row: usize, #[comptime] column: usize, term: f32) {
        comptime![assert!(column < self.partitioning.n.registers, "the tile has no column {column}")];
        comptime![assert!(row < self.partitioning.m.registers, "the tile has no row {row}")];
        self.sums[comptime![row * self.partitioning.n.registers + column]] += term;
    }

    /// Adds a product to one of its cells, with one rounding.
    pub(crate) fn multiply_add(&mut self, #[comptime] row: usize, #[comptime] column: usize, left: f32, right: f32) {
        let cell = comptime![row * self.partitioning.n.registers + column];
        self.sums[cell] = fma(left, right, self.sums[cell]);
    }

    pub(crate) fn zeroed(#[comptime] p: Partitioning) -> RegisterTile {
        let count = comptime![p.m.registers * p.n.registers];
        let mut sums = Array::<f32>::new(count);
        #[unroll]
        for i in 0..count {
            sums[i] = 0.0f32;
        }
        RegisterTile { sums, place: Place::of_unit(p), partitioning: p }
    }

    /// Zeroes the sums from a column on, where the job's tile starts at `first`.
    pub(crate) fn clear_from(&mut self, end: usize, first: usize) {
        let p = comptime![self.partitioning];
        #[unroll]
        for cell in 0..comptime![p.m.registers * p.n.registers] {
            let column = first + self.place.n + comptime![p.n.register_offset(cell % p.n.registers, p.width)];
            self.sums[cell] = select(column < end, self.sums[cell], 0.0f32);
        }
    }

    /// Each sum takes its terms in the order of `k`, whatever the tile's shape.
    pub(crate) fn add_products<L: Size, R: Size>(&mut self, rows: &Block<L>, columns: &Block<R>) {
        let p = comptime![self.partitioning];
        let depth = comptime![p.k.run(p.width)];
        let mut right = Sequence::<f32>::new();
        #[unroll]
        for index in 0..comptime![p.n.registers * depth] {
            right.push(columns.value(comptime![index / depth], comptime![index % depth]));
        }
        #[unroll]
        for i in 0..p.m.registers {
            let mut left = Sequence::<f32>::new();
            #[unroll]
            for k in 0..depth {
                left.push(rows.value(i, k));
            }
            #[unroll]
            for j in 0..p.n.registers {
                let cell = comptime![i * p.n.registers + j];
                let mut sum = self.sums[cell];
                #[unroll]
                for k in 0..depth {
                    sum = fma(left[k], right[comptime![j * depth + k]], sum);
                }
                self.sums[cell] = sum;
            }
        }
    }

    fn write_top_row<K: Sink>(&mut self, output: &mut Output<K>, job: &Job, row: usize) {
        let p = comptime![self.partitioning];
        let width = comptime![output.format.width];
        if comptime![p.k.workers() > 1] {
            self.collect_top_row();
        }
        if self.place.sharer == 0 {
            #[unroll]
            for nth in 0..comptime![p.n.registers / width] {
                let mut line = Line::empty();
                #[unroll]
                for lane in 0..width {
                    line.insert(lane, self.sums[comptime![nth * width + lane]]);
                }
                output.write(job, row, self.place.n + comptime![p.n.register_offset(nth * width, p.width)], line);
            }
        }
    }

    /// Gives the first of the units that share cells the sum over all of them, in a fixed order.
    /// Shared memory does it on every device; plane shuffles do not.
    fn collect_top_row(&mut self) {
        let p = comptime![self.partitioning];
        let sharers = comptime![p.k.workers()];
        let units = comptime![p.planes() * p.units_per_plane()];
        let mut parts = Shared::<[f32]>::new_slice(comptime![units * p.n.registers]);
        let mine = self.place.owner * sharers + self.place.sharer;
        #[unroll]
        for j in 0..p.n.registers {
            parts[j * units + mine] = self.sums[j];
        }
        sync_cube();
        if self.place.sharer == 0 {
            for other in 1..sharers {
                #[unroll]
                for j in 0..p.n.registers {
                    self.sums[j] += parts[j * units + mine + other];
                }
            }
        }
        sync_cube();
    }
}

#[cube]
impl ProductTile for RegisterTile {
    /// Writes the top row and moves the others up, again and again. That keeps the loop rolled, so
    /// that a fused epilogue is compiled once a line of a row, and the indices constant.
    fn store<K: Sink>(tile: &mut Self, output: &mut Output<K>, job: &Job) {
        let p = comptime![tile.partitioning];
        let run = comptime![p.m.run(p.width)];
        for register in 0..p.m.registers {
            let row = tile.place.m + register / run * comptime![run * p.m.units] + register % run;
            tile.write_top_row::<K>(output, job, row);
            #[unroll]
            for cell in 0..comptime![(p.m.registers - 1) * p.n.registers] {
                tile.sums[cell] = tile.sums[comptime![cell + p.n.registers]];
            }
        }
    }
}

#[cube]
impl<S: Numeric, L: Size, R: Size> Mma<(), Stage<S, L>, Stage<S, R>> for RegisterTile {
    fn add_step(tile: &mut Self, _context: &mut (), lhs: &Stage<S, L>, rhs: &Stage<S, R>, _step: &Step) {
        let p = comptime![tile.partitioning];
        let place = tile.place;
        // Unrolled, AMD's compiler reads the whole step before it multiplies, and spills.
        for nth in 0..comptime![p.k.registers / p.k.run(p.width)] {
            let k = place.k + nth * comptime![p.k.run(p.width) * p.k.units];
            let run = Run { k, start: 0usize, terms: comptime![p.k.tile()].runtime(), nth: 0usize, edge: false };
            let rows = Block::<L>::from_stage::<S>(lhs, place.m, &run, p.m, p);
            let columns = Block::<R>::from_stage::<S>(rhs, place.n, &run, p.n, p);
            tile.add_products::<L, R>(&rows, &columns);
        }
    }
}
