use cubecl::prelude::*;

use super::partitioning::Place;
use super::schedule::Job;
use super::stage::Stage;
use super::walk::Sums;
use super::{Cut, Input, Line, Output, Partitioning, Sink, StageShape};

/// Which lines hold a unit's values of one operand, for one run of `k`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Footprint {
    free: Cut,
    partitioning: Partitioning,
    along_k: bool,
    width: usize,
}

impl Footprint {
    fn new(free: Cut, partitioning: Partitioning, shape: StageShape) -> Self {
        Self { free, partitioning, along_k: shape.along_k, width: shape.width }
    }

    fn depth(&self) -> usize {
        self.partitioning.k.run(self.partitioning.width)
    }

    /// How many coordinates one line covers, on the free axis and on `k`.
    fn line(&self) -> (usize, usize) {
        if self.along_k { (1, self.width) } else { (self.width, 1) }
    }

    fn lines_across(&self) -> usize {
        self.free.registers / self.line().0
    }

    fn lines_deep(&self) -> usize {
        self.depth() / self.line().1
    }

    /// How far the `nth` line across lies past the unit's first free coordinate.
    fn free_reach(&self, nth: usize) -> usize {
        self.free.reach(nth * self.line().0, self.partitioning.width)
    }

    /// How far the `nth` line deep, in the given run, lies past the unit's first `k`.
    fn k_reach(&self, run: usize, nth: usize) -> usize {
        self.partitioning.k.reach(run * self.depth() + nth * self.line().1, self.partitioning.width)
    }

    /// The line and the lane of a value.
    fn locate(&self, register: usize, k: usize) -> (usize, usize) {
        let (across, deep) = self.line();
        (register / across * self.lines_deep() + k / deep, register % across + k % deep)
    }
}

/// A unit's values of one operand for one run of `k`.
#[derive(CubeType)]
struct Block<V: Size> {
    lines: Sequence<Vector<f32, V>>,
    #[cube(comptime)]
    footprint: Footprint,
}

#[cube]
impl<V: Size> Block<V> {
    fn from_stage<S: Numeric>(
        stage: &Stage<S, V>,
        slot: usize,
        free: usize,
        k: usize,
        #[comptime] run: usize,
        #[comptime] footprint: Footprint,
    ) -> Self {
        let mut lines = Sequence::new();
        #[unroll]
        for across in 0..comptime![footprint.lines_across()] {
            #[unroll]
            for deep in 0..comptime![footprint.lines_deep()] {
                let line = stage.line(
                    slot,
                    free + comptime![footprint.free_reach(across)],
                    k + comptime![footprint.k_reach(run, deep)],
                );
                lines.push(Vector::<f32, V>::cast_from(line));
            }
        }
        Block::<V> { lines, footprint }
    }

    fn from_input<E: Numeric, S: Numeric>(
        input: &Input<E, S, V>,
        reader: &Reader,
        k: usize,
        #[comptime] run: usize,
        #[comptime] edge: bool,
    ) -> Self {
        let footprint = comptime![reader.footprint];
        let mut lines = Sequence::new();
        #[unroll]
        for across in 0..comptime![footprint.lines_across()] {
            #[unroll]
            for deep in 0..comptime![footprint.lines_deep()] {
                let line = input.line(reader.origins[across], k + comptime![footprint.k_reach(run, deep)], edge);
                lines.push(Vector::<f32, V>::cast_from(line));
            }
        }
        Block::<V> { lines, footprint }
    }

    fn value(&self, #[comptime] register: usize, #[comptime] k: usize) -> f32 {
        let at = comptime![self.footprint.locate(register, k)];
        let line = *self.lines.index(comptime![at.0]);
        line.extract(comptime![at.1])
    }
}

/// Where a unit's lines of one operand start in global memory.
#[derive(CubeType)]
pub struct Reader {
    origins: Sequence<usize>,
    #[cube(comptime)]
    footprint: Footprint,
}

#[cube]
impl Reader {
    /// `first` is the unit's first coordinate on the free axis, which `free` cuts.
    pub fn new<E: Numeric, S: Numeric, V: Size>(
        input: &Input<E, S, V>,
        job: &Job,
        first: usize,
        #[comptime] free: Cut,
        #[comptime] p: Partitioning,
    ) -> Reader {
        let footprint = comptime![Footprint::new(free, p, input.shape)];
        let mut origins = Sequence::new();
        #[unroll]
        for across in 0..comptime![footprint.lines_across()] {
            origins.push(input.origin(job.batch, first + comptime![footprint.free_reach(across)]));
        }
        Reader { origins, footprint }
    }
}

/// A unit's sums, row-major. Every index into them is a constant, which keeps them in registers.
#[derive(CubeType)]
pub struct RegisterTile {
    sums: Array<f32>,
    pub place: Place,
    #[cube(comptime)]
    pub partitioning: Partitioning,
}

#[cube]
impl RegisterTile {
    pub fn zeroed(#[comptime] p: Partitioning) -> RegisterTile {
        let count = comptime![p.m.registers * p.n.registers];
        let mut sums = Array::<f32>::new(count);
        #[unroll]
        for i in 0..count {
            sums[i] = 0.0f32;
        }
        RegisterTile { sums, place: Place::of_unit(p), partitioning: p }
    }

    /// Adds the step that starts at `k`, straight from global memory.
    pub fn add_direct<E: Numeric, S: Numeric, L: Size, R: Size>(
        &mut self,
        lhs: &Input<E, S, L>,
        rhs: &Input<E, S, R>,
        readers: &(Reader, Reader),
        k: usize,
        #[comptime] edge: bool,
    ) {
        let p = comptime![self.partitioning];
        let k = k + self.place.k;
        #[unroll]
        for run in 0..comptime![p.k.registers / p.k.run(p.width)] {
            let rows = Block::<L>::from_input::<E, S>(lhs, &readers.0, k, run, edge);
            let columns = Block::<R>::from_input::<E, S>(rhs, &readers.1, k, run, edge);
            self.add_products::<L, R>(&rows, &columns);
        }
    }

    /// Each sum takes its terms in the order of `k`, whatever the tile's shape.
    fn add_products<L: Size, R: Size>(&mut self, rows: &Block<L>, columns: &Block<R>) {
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

    /// Writes the top row and moves the others up, again and again. That keeps the loop rolled, so
    /// that a fused epilogue is compiled once a line of a row, and the indices constant.
    pub fn drain<K: Sink>(&mut self, output: &mut Output<K>, job: &Job) {
        let p = comptime![self.partitioning];
        let run = comptime![p.m.run(p.width)];
        for register in 0..p.m.registers {
            let row = self.place.m + register / run * comptime![run * p.m.units] + register % run;
            self.write_top_row::<K>(output, job, row);
            #[unroll]
            for cell in 0..comptime![(p.m.registers - 1) * p.n.registers] {
                self.sums[cell] = self.sums[comptime![cell + p.n.registers]];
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
                output.write(job, row, self.place.n + comptime![p.n.reach(nth * width, p.width)], line);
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
impl Sums for RegisterTile {
    fn add_step<S: Numeric, L: Size, R: Size>(tile: &mut Self, lhs: &Stage<S, L>, rhs: &Stage<S, R>, slot: usize) {
        let p = comptime![tile.partitioning];
        let place = tile.place;
        #[unroll]
        for run in 0..comptime![p.k.registers / p.k.run(p.width)] {
            let rows = Block::<L>::from_stage::<S>(
                lhs,
                slot,
                place.m,
                place.k,
                run,
                comptime![Footprint::new(p.m, p, lhs.shape)],
            );
            let columns = Block::<R>::from_stage::<S>(
                rhs,
                slot,
                place.n,
                place.k,
                run,
                comptime![Footprint::new(p.n, p, rhs.shape)],
            );
            tile.add_products::<L, R>(&rows, &columns);
        }
    }
}
