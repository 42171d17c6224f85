//! The values that a unit takes from one operand in one step.

use cubecl::prelude::*;

use super::{Depth, Input, Stage};
use crate::tile::layout::Displacement;
use crate::tile::plan::{Cut, Partitioning, StageShape};

/// Which lines hold a unit's values of one operand, for one run of `k`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Footprint {
    free: Cut,
    partitioning: Partitioning,
    along_k: bool,
    width: usize,
}

impl Footprint {
    pub fn new(free: Cut, partitioning: Partitioning, shape: StageShape) -> Self {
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
    fn free_offset(&self, nth: usize) -> usize {
        self.free.register_offset(nth * self.line().0, self.partitioning.width)
    }

    /// How far the `nth` line deep, in the given run, lies past the unit's first `k`.
    fn k_offset(&self, run: usize, nth: usize) -> usize {
        self.partitioning.k.register_offset(run * self.depth() + nth * self.line().1, self.partitioning.width)
    }

    /// The line and the lane of a value.
    fn locate(&self, register: usize, k: usize) -> (usize, usize) {
        let (across, deep) = self.line();
        (register / across * self.lines_deep() + k / deep, register % across + k % deep)
    }
}

/// The `nth` run of neighbouring terms that a unit takes in the step where its first term is `k`.
#[derive(CubeType)]
pub struct Run {
    pub k: usize,
    /// The coordinate that the job's terms count from, and how many there are.
    pub start: usize,
    pub terms: usize,
    #[cube(comptime)]
    pub nth: usize,
    /// Whether the step may pass the end of K.
    #[cube(comptime)]
    pub edge: bool,
}

/// A unit's values of one operand for one run of `k`.
#[derive(CubeType)]
pub struct Block<V: Size> {
    lines: Sequence<Vector<f32, V>>,
    #[cube(comptime)]
    footprint: Footprint,
}

#[cube]
impl<V: Size> Block<V> {
    /// `first` is the unit's first coordinate on the free axis, which `free` cuts.
    pub fn from_stage<S: Numeric>(
        stage: &Stage<S, V>,
        first: usize,
        run: &Run,
        #[comptime] free: Cut,
        #[comptime] p: Partitioning,
    ) -> Self {
        let footprint = comptime![Footprint::new(free, p, stage.shape)];
        let mut lines = Sequence::new();
        #[unroll]
        for across in 0..comptime![footprint.lines_across()] {
            #[unroll]
            for deep in 0..comptime![footprint.lines_deep()] {
                let k = run.k + comptime![footprint.k_offset(run.nth, deep)];
                let line = stage.line(first + comptime![footprint.free_offset(across)], k);
                lines.push(Vector::<f32, V>::cast_from(line));
            }
        }
        Block::<V> { lines, footprint }
    }

    pub fn from_input<E: Numeric, S: Numeric>(input: &Input<E, S, V>, reader: &Reader, run: &Run) -> Self {
        let footprint = comptime![reader.footprint];
        let mut depths = Sequence::<Depth>::new();
        #[unroll]
        for deep in 0..comptime![footprint.lines_deep()] {
            let k = run.k + comptime![footprint.k_offset(run.nth, deep)];
            depths.push(input.depth(run.start, k, run.terms, comptime![run.edge]));
        }
        let mut lines = Sequence::new();
        #[unroll]
        for across in 0..comptime![footprint.lines_across()] {
            #[unroll]
            for deep in 0..comptime![footprint.lines_deep()] {
                lines.push(input.values(reader.origins.index(across), depths.index(deep)));
            }
        }
        Block::<V> { lines, footprint }
    }

    pub fn value(&self, #[comptime] register: usize, #[comptime] k: usize) -> f32 {
        let at = comptime![self.footprint.locate(register, k)];
        let line = *self.lines.index(comptime![at.0]);
        line.extract(comptime![at.1])
    }
}

/// Where a unit's lines of one operand start in global memory.
#[derive(CubeType)]
pub struct Reader {
    origins: Sequence<Displacement>,
    #[cube(comptime)]
    footprint: Footprint,
}

#[cube]
impl Reader {
    /// `first` is the unit's first coordinate on the free axis, which `free` cuts.
    pub fn new<E: Numeric, S: Numeric, V: Size>(
        input: &Input<E, S, V>,
        batch: usize,
        first: usize,
        #[comptime] free: Cut,
        #[comptime] p: Partitioning,
    ) -> Reader {
        let footprint = comptime![Footprint::new(free, p, input.shape)];
        let mut origins = Sequence::new();
        #[unroll]
        for across in 0..comptime![footprint.lines_across()] {
            origins.push(input.origin(batch, first + comptime![footprint.free_offset(across)]));
        }
        Reader { origins, footprint }
    }
}
