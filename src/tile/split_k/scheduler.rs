use cubecl::prelude::*;

use crate::tile::plan::{Hardware, Merge, Partitioning, Plan, Refusal, Space};

/// Consecutive cubes go down this many rows of tiles before moving right, so that those in flight
/// together cover a squarish patch and find each other's operands in the last-level cache.
const BAND_ROWS: usize = 8;

/// The cubes of one launch, and how many steps each walks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Grid {
    pub space: Space,
    pub partitioning: Partitioning,
    /// The plan's merge, cut down so that no cube is left without a step.
    pub merge: Merge,
    pub cubes: usize,
    /// The most steps that a cube walks.
    pub share: usize,
}

impl Grid {
    pub fn new(space: &Space, plan: &Plan) -> Self {
        let partitioning = plan.partitioning;
        let (tiles, steps) = (partitioning.tiles(space), partitioning.steps(space));
        let split = |merge: fn(usize) -> Merge, splits: usize| {
            let splits = splits.min(steps).max(1);
            let merge = if splits == 1 { Merge::Whole } else { merge(splits) };
            (merge, tiles.saturating_mul(splits), steps.div_ceil(splits))
        };
        let (merge, cubes, share) = match plan.merge {
            Merge::Whole => (Merge::Whole, tiles, steps),
            Merge::Atomic(splits) => split(Merge::Atomic, splits),
            Merge::Workspace(splits) => split(Merge::Workspace, splits),
            Merge::StreamK(cubes) => {
                let work = tiles.saturating_mul(steps);
                let share = work.div_ceil(cubes).max(1);
                (Merge::StreamK(work.div_ceil(share)), work.div_ceil(share), share)
            }
        };
        Self { space: *space, partitioning, merge, cubes, share }
    }

    pub fn check(&self, hardware: &Hardware) -> Result<(), Refusal> {
        let most = hardware.max_grid.iter().fold(1usize, |all, side| all.saturating_mul(*side));
        Refusal::unless_within("cubes", self.cubes, most.min(i32::MAX as usize))?;
        if let Merge::StreamK(_) = self.merge {
            Refusal::unless_within("steps in all", self.cubes.saturating_mul(self.share), i32::MAX as usize)?;
        }
        Ok(())
    }

    pub fn argument(&self) -> ScheduleLaunch {
        let (p, space) = (&self.partitioning, &self.space);
        let short_splits = match self.merge {
            Merge::Atomic(splits) | Merge::Workspace(splits) => splits * self.share - p.steps(space),
            Merge::Whole | Merge::StreamK(_) => 0,
        };
        ScheduleLaunch::new(
            self.cubes,
            self.share,
            short_splits,
            p.tiles(space),
            space.m.div_ceil(p.m.tile()),
            space.n.div_ceil(p.n.tile()),
            p.steps(space),
            space.k / p.k.tile(),
            *p,
            matches!(self.merge, Merge::StreamK(_)),
        )
    }
}

/// Folds `cubes` into the device's grid. It may round up, so kernels compare [`cube_index`] with it.
pub fn spread(cubes: usize, hardware: &Hardware) -> CubeCount {
    let [max_x, max_y, _] = hardware.max_grid;
    let z = cubes.div_ceil(max_x.saturating_mul(max_y)).max(1);
    let y = cubes.div_ceil(z).div_ceil(max_x).max(1);
    CubeCount::Static(cubes.div_ceil(y * z) as u32, y as u32, z as u32)
}

#[cube]
pub fn cube_index() -> usize {
    CUBE_POS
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
    /// The split, or under stream-K the slot that an unfinished sum is left in.
    pub part: usize,
    /// Whether these are all of the tile's steps.
    pub whole: bool,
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
    full_steps: usize,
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
            let start = cube_index() * self.share;
            let end = min(start + self.share, self.tiles * self.steps);
            (end - 1) / self.steps - start / self.steps + 1
        } else {
            1usize.runtime()
        }
    }

    pub fn job(&self, nth: usize) -> Job {
        let cube = cube_index();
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
            edge: self.full_steps,
            part,
            whole: end - first == self.steps,
        }
    }
}
