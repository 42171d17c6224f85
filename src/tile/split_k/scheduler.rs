use cubecl::prelude::*;

use crate::tile::plan::{Grid, Merge, Partitioning};

/// Consecutive cubes go down this many rows of tiles before moving right, so that those in flight
/// together cover a squarish patch and find each other's operands in the last-level cache.
const BAND_ROWS: usize = 8;

impl Grid {
    pub fn argument(&self) -> ScheduleLaunch {
        let (p, space) = (&self.partitioning, &self.space);
        let short_splits = match self.merge {
            Merge::Atomic(splits) | Merge::Workspace(splits) => splits * self.share - p.steps(space),
            Merge::Whole | Merge::StreamK(_) => 0,
        };
        let (tiles_m, tiles_n) = (space.m.div_ceil(p.m.tile()), space.n.div_ceil(p.n.tile()));
        let (tiles, steps) = (p.tiles(space), p.steps(space));
        let (Self { cubes, share, .. }, streamed) = (*self, matches!(self.merge, Merge::StreamK(_)));
        ScheduleLaunch::new(cubes, share, short_splits, tiles, tiles_m, tiles_n, steps, space.k, *p, streamed)
    }
}

/// A stretch of steps at one output tile.
#[derive(CubeType)]
pub struct Job {
    pub tile: usize,
    pub batch: usize,
    /// The tile's first coordinates.
    pub m: usize,
    pub n: usize,
    pub first: usize,
    pub end: usize,
    /// Steps from here on reach past the end of `k`. There is at most one.
    pub edge: usize,
    /// The terms of those steps.
    pub first_k: usize,
    pub end_k: usize,
    /// The split, or under stream-K the slot that an unfinished sum is left in.
    pub part: usize,
    /// Whether these are all of the tile's steps.
    pub whole: bool,
}

#[cube]
impl Job {
    pub fn in_later_batch(&self, by: usize) -> Job {
        Job {
            tile: self.tile,
            batch: self.batch + by,
            m: self.m,
            n: self.n,
            first: self.first,
            end: self.end,
            edge: self.edge,
            first_k: self.first_k,
            end_k: self.end_k,
            part: self.part,
            whole: self.whole,
        }
    }
}

/// A [`Grid`] on the device.
#[derive(CubeType, CubeLaunch)]
pub struct Schedule {
    pub cubes: usize,
    share: usize,
    /// The first this many splits walk one step less.
    short_splits: usize,
    tiles: usize,
    tiles_m: usize,
    tiles_n: usize,
    steps: usize,
    terms: usize,
    #[cube(comptime)]
    partitioning: Partitioning,
    #[cube(comptime)]
    streamed: bool,
}

#[cube]
impl Schedule {
    /// How many tiles this cube works on.
    pub fn jobs(&self) -> usize {
        if comptime![self.streamed] {
            let start = CUBE_POS * self.share;
            let end = min(start + self.share, self.tiles * self.steps);
            (end - 1) / self.steps - start / self.steps + 1
        } else {
            1usize.runtime()
        }
    }

    pub fn job(&self, nth: usize) -> Job {
        let cube = CUBE_POS;
        if comptime![self.streamed] {
            let start = cube * self.share;
            let tile = start / self.steps + nth;
            let base = tile * self.steps;
            let first = max(start, base) - base;
            let end = min(start + self.share - base, self.steps);
            self.locate(tile, first, end, self.slot(cube, tile))
        } else {
            // Tiles vary fastest, so cubes in flight together read the same stretch of `k`.
            let split = cube / self.tiles;
            let first = split * self.share - min(split, self.short_splits);
            let end = (split + 1) * self.share - min(split + 1, self.short_splits);
            self.locate(cube % self.tiles, first, end, split)
        }
    }

    /// This cube's job with the tiles taken from the last, for work that grows with the row.
    pub fn job_from_the_end(&self) -> Job {
        let job = self.job(0);
        self.locate(self.tiles - 1 - job.tile, job.first, job.end, job.part)
    }

    /// Under stream-K, the first and last cube with steps of `tile`.
    pub fn sharers(&self, tile: usize) -> (usize, usize) {
        (tile * self.steps / self.share, ((tile + 1) * self.steps - 1) / self.share)
    }

    /// Only a cube's first and last tile can be shared, so it has two slots.
    pub fn slot(&self, cube: usize, tile: usize) -> usize {
        2 * cube + select(cube * self.share < tile * self.steps, 1usize, 0usize)
    }

    fn locate(&self, tile: usize, first: usize, end: usize, part: usize) -> Job {
        let p = comptime![self.partitioning];
        let per_batch = self.tiles_m * self.tiles_n;
        let per_band = self.tiles_n * BAND_ROWS;
        let top = tile % per_batch / per_band * BAND_ROWS;
        let within = tile % per_batch % per_band;
        let rows = min(self.tiles_m - top, BAND_ROWS.runtime());
        Job {
            tile,
            batch: tile / per_batch,
            m: (top + within % rows) * comptime![p.m.tile()],
            n: within / rows * comptime![p.n.tile()],
            first,
            end,
            edge: self.terms / comptime![p.k.tile()],
            first_k: first * comptime![p.k.tile()],
            end_k: min(end * comptime![p.k.tile()], self.terms),
            part,
            whole: end - first == self.steps,
        }
    }
}
