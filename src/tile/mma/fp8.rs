//! Sums of FP8 terms. A matrix instruction adds up one step, which is then scaled and added to the sums in f32.

use cubecl::prelude::*;

use super::{Mma, ProductTile};
use crate::tile::layout::{Format, Fp8, ReadOnly};
use crate::tile::pipeline::{Scale, Scales, Stage, Step, Words};
use crate::tile::plan::Partitioning;
use crate::tile::ptx::{Sums, lane};
use crate::tile::split_k::Job;

/// A tile that can take such steps.
#[cube]
pub trait ShortSums: ProductTile {
    /// Where the plane's first fragment of its row number `down` lies in the cube's tile. The others follow to its right.
    fn corner_of_fragment(tile: &Self, down: usize) -> (usize, usize);

    fn add_scaled_step<S: Numeric, L: Size, R: Size>(
        tile: &mut Self,
        lhs: &Stage<S, L>,
        rhs: &Stage<S, R>,
        scales: &StepScales,
    );
}

#[derive(CubeType, CubeLaunch)]
pub struct Fp8Scales {
    _format: Format<Scale, Words>,
    lhs: Scales,
    rhs: Scales,
    #[cube(comptime)]
    pub fp8: Fp8,
}

impl Fp8 {
    /// How many of a lane's neighbouring rows share a scale, and how many of its columns. It has two of each in a fragment.
    pub fn sharing(&self, p: &Partitioning) -> (usize, usize) {
        let rows = if self.0[0].sharing(false, p.m.units) == p.m.units { 2 } else { 1 };
        let columns = match self.0[1].sharing(false, p.n.units * p.n.registers) {
            1 => 1,
            columns => 2 * columns.div_ceil(p.n.units),
        };
        (rows, columns)
    }

    /// The scales that a lane loads in each step.
    pub fn scales(&self, p: &Partitioning) -> usize {
        let (rows, columns) = self.sharing(p);
        2 * p.m.registers / rows + 2 * p.n.registers / columns
    }
}

/// Where a lane finds its scales in one job.
#[derive(CubeType)]
pub struct ScaleOrigins {
    rows: Sequence<usize>,
    columns: Sequence<usize>,
    #[cube(comptime)]
    partitioning: Partitioning,
}

/// A lane's scales in one step.
#[derive(CubeType)]
pub struct StepScales {
    rows: Sequence<f32>,
    columns: Sequence<f32>,
    #[cube(comptime)]
    partitioning: Partitioning,
    #[cube(comptime)]
    pub fp8: Fp8,
}

#[cube]
impl Fp8Scales {
    pub fn origins<T: ShortSums>(&self, tile: &T, job: &Job, #[comptime] p: Partitioning) -> ScaleOrigins {
        let sharing = comptime![self.fp8.sharing(&p)];
        let mut rows = Sequence::new();
        let mut columns = Sequence::new();
        #[unroll]
        for nth in 0..comptime![2 * p.m.registers / sharing.0] {
            let own = comptime![nth * sharing.0];
            let top = T::corner_of_fragment(tile, comptime![own / 2].runtime()).0;
            rows.push(self.lhs.origin(job.batch, job.m + top + comptime![own % 2 * 8] + lane() / 4));
        }
        let left = job.n + T::corner_of_fragment(tile, 0usize).1 + lane() % 4 * 2;
        #[unroll]
        for nth in 0..comptime![2 * p.n.registers / sharing.1] {
            let own = comptime![nth * sharing.1];
            columns.push(self.rhs.origin(job.batch, left + comptime![own / 2 * 8 + own % 2]));
        }
        ScaleOrigins { rows, columns, partitioning: p }
    }

    /// `k` counts pairs.
    pub fn of_step(&self, origins: &ScaleOrigins, k: usize) -> StepScales {
        StepScales {
            rows: at_term(&self.lhs, &origins.rows, 2 * k),
            columns: at_term(&self.rhs, &origins.columns, 2 * k),
            partitioning: comptime![origins.partitioning],
            fp8: comptime![self.fp8],
        }
    }
}

#[cube]
fn at_term(scales: &Scales, origins: &Sequence<usize>, term: usize) -> Sequence<f32> {
    let mut values = Sequence::new();
    #[unroll]
    for nth in 0..origins.len() {
        values.push(scales.value(scales.stored(origins[nth], term, false), term, false));
    }
    values
}

#[cube]
impl StepScales {
    /// The factor on each of a lane's sums of a fragment, which are counted in row-major order.
    pub fn of_fragment(&self, #[comptime] fragment: usize) -> Sums {
        let p = comptime![self.partitioning];
        let (sharing, mut factors) = (comptime![self.fp8.sharing(&p)], Sums::empty());
        #[unroll]
        for cell in 0..4usize {
            let row = comptime![(fragment / p.n.registers * 2 + cell / 2) / sharing.0];
            let column = comptime![(fragment % p.n.registers * 2 + cell % 2) / sharing.1];
            factors.insert(cell, self.rows[row] * self.columns[column]);
        }
        factors
    }
}

/// A tile in a ring that its own planes fill.
#[derive(CubeType)]
pub struct ScaledTile<T: ShortSums> {
    pub sums: T,
    pub origins: ScaleOrigins,
}

#[cube]
impl<T: ShortSums, S: Numeric, L: Size, R: Size> Mma<ReadOnly<Fp8Scales>, Stage<S, L>, Stage<S, R>> for ScaledTile<T> {
    fn add_step(tile: &mut Self, context: &mut ReadOnly<Fp8Scales>, lhs: &Stage<S, L>, rhs: &Stage<S, R>, step: &Step) {
        let scales = context.inner.of_step(&tile.origins, step.k);
        T::add_scaled_step::<S, L, R>(&mut tile.sums, lhs, rhs, &scales);
    }
}
