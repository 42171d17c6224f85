use cubecl::prelude::*;

use super::{Groups, Ragged, RaggedAxis};
use crate::tile::layout::Optional;
use crate::tile::plan::{Grid, Merge, Partitioning};

/// Consecutive cubes go down this many rows of tiles before moving right, so that those in flight
/// together cover a squarish patch and find each other's operands in the last-level cache.
const BAND_ROWS: usize = 8;

impl Grid {
    pub fn argument(&self) -> ScheduleLaunch {
        self.schedule(None)
    }

    /// Rows and columns of tiles in one matrix of the result, and the tiles of a launch before any split of a plain `k`.
    pub(super) fn tiles(&self, ragged: Option<&Ragged>) -> [usize; 3] {
        let (p, space) = (&self.partitioning, &self.space);
        let [down, across] = [space.m.div_ceil(p.m.tile()), space.n.div_ceil(p.n.tile())];
        let (matrices, down) = match ragged {
            None => (space.batch, down),
            Some(it) if it.axis == RaggedAxis::Terms => (it.slots(self), down),
            Some(it) => (1, it.slots(self)),
        };
        [down, across, matrices.saturating_mul(down * across)]
    }

    pub(super) fn schedule(&self, ragged: Option<&Ragged>) -> ScheduleLaunch {
        let (Self { cubes, share, partitioning: p, space, merge, .. }, [down, across, tiles]) =
            (*self, self.tiles(ragged));
        let short_splits = if self.is_balanced { (merge.parts() * share).saturating_sub(p.steps(&space)) } else { 0 };
        // A plain split shares its kernel with a whole run.
        let kind = match merge {
            Merge::Atomic(_) if ragged.is_some() => Merge::Atomic(1),
            Merge::Workspace(_) if ragged.is_some() => Merge::Workspace(1),
            Merge::StreamK(_) => Merge::StreamK(1),
            _ => Merge::Whole,
        };
        let counts = CountsLaunch::new(tiles, down, across, p.steps(&space), space.m, space.k);
        ScheduleLaunch::new(cubes, share, short_splits, counts, ragged.map(|it| it.argument(self)).into(), p, kind)
    }
}

/// A stretch of steps at one output tile.
#[derive(CubeType)]
pub struct Job {
    pub tile: usize,
    /// That of the operands, and that of the result.
    pub batch: usize,
    pub matrix: usize,
    /// The tile's first coordinates.
    pub m: usize,
    pub n: usize,
    /// Rows from here on are not its own.
    pub end_m: usize,
    /// The coordinate on `k` that its tile's terms count from, and how many they are.
    pub start: usize,
    pub terms: usize,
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

#[derive(CubeType, CubeLaunch)]
pub struct Counts {
    tiles: usize,
    tiles_m: usize,
    tiles_n: usize,
    steps: usize,
    rows: usize,
    terms: usize,
}

/// A [`Grid`] on the device.
#[derive(CubeType, CubeLaunch)]
pub struct Schedule {
    pub cubes: usize,
    share: usize,
    /// The first this many splits walk one step less.
    short_splits: usize,
    counts: Counts,
    groups: Optional<Groups>,
    #[cube(comptime)]
    partitioning: Partitioning,
    /// Its kind alone.
    #[cube(comptime)]
    merge: Merge,
}

/// Where a tile lies.
#[derive(CubeType)]
struct Corner {
    batch: usize,
    m: usize,
    n: usize,
}

#[cube]
impl Schedule {
    /// How many tiles this cube works on.
    pub fn jobs(&self) -> usize {
        if comptime![matches!(self.merge, Merge::StreamK(_))] {
            let (start, steps) = (CUBE_POS * self.share, self.counts.steps);
            let end = min(start + self.share, self.counts.tiles * steps);
            (end - 1) / steps - start / steps + 1
        } else {
            1usize.runtime()
        }
    }

    /// Whether a job may have no step.
    pub fn is_ragged(&self) -> comptime_type!(bool) {
        comptime![self.groups.is_some]
    }

    /// Whether this cube has nothing to write.
    pub fn is_idle(&self) -> bool {
        let mut is_idle = CUBE_POS >= self.cubes;
        #[comptime]
        if let ComptimeOption::Some(groups) = &self.groups.value {
            let job = self.job(0);
            if comptime![!groups.cuts_terms] {
                is_idle |= job.m >= job.end_m;
            } else if comptime![matches!(self.merge, Merge::Atomic(_))] {
                is_idle |= job.first == job.end;
            }
        }
        is_idle
    }

    pub fn job(&self, nth: usize) -> Job {
        let (cube, steps) = (CUBE_POS, self.counts.steps);
        if comptime![matches!(self.merge, Merge::StreamK(_))] {
            let start = cube * self.share;
            let tile = start / steps + nth;
            let base = tile * steps;
            self.plain_job(tile, max(start, base) - base, min(start + self.share - base, steps), self.slot(cube, tile))
        } else {
            self.job_of_cube(cube)
        }
    }

    /// The one job of any cube of the grid, under any merge but stream-K.
    pub fn job_of_cube(&self, cube: usize) -> Job {
        // Tiles vary fastest, so cubes in flight together read the same stretch of `k`.
        let (split, tile) = (cube / self.counts.tiles, cube % self.counts.tiles);
        let first = split * self.share - min(split, self.short_splits);
        let end = (split + 1) * self.share - min(split + 1, self.short_splits);
        #[comptime]
        match &self.groups.value {
            ComptimeOption::None => self.plain_job(tile, first, end, split),
            ComptimeOption::Some(groups) => {
                if comptime![groups.cuts_terms] {
                    self.job_among_terms(groups, tile)
                } else {
                    self.job_among_rows(groups, tile, (first, end), split)
                }
            }
        }
    }

    /// This cube's job with the tiles taken from the last, for work that grows with the row.
    pub fn job_from_the_end(&self) -> Job {
        let job = self.job(0);
        self.plain_job(self.counts.tiles - 1 - job.tile, job.first, job.end, job.part)
    }

    /// This cube's job, `by` entries further on in the batch.
    pub fn job_in_later_batch(&self, by: usize) -> Job {
        let job = self.job(0);
        self.plain_job(job.tile + by * self.counts.tiles_m * self.counts.tiles_n, job.first, job.end, job.part)
    }

    /// Under stream-K, the first and last cube with steps of `tile`.
    pub fn sharers(&self, tile: usize) -> (usize, usize) {
        (tile * self.counts.steps / self.share, ((tile + 1) * self.counts.steps - 1) / self.share)
    }

    /// Only a cube's first and last tile can be shared, so it has two slots.
    pub fn slot(&self, cube: usize, tile: usize) -> usize {
        2 * cube + select(cube * self.share < tile * self.counts.steps, 1usize, 0usize)
    }

    fn plain_job(&self, tile: usize, first: usize, end: usize, part: usize) -> Job {
        let corner = self.corner(tile);
        self.job_at(
            tile,
            &corner,
            (corner.batch, self.counts.rows),
            (0usize.runtime(), self.counts.terms),
            (first, end),
            part,
        )
    }

    /// The rows after the last group have no terms.
    fn job_among_rows(&self, groups: &Groups, tile: usize, steps: (usize, usize), part: usize) -> Job {
        let slot = self.corner(tile);
        let (group, ahead) = groups.find(slot.m / comptime![self.partitioning.m.tile()]);
        let corner = Corner { batch: min(group, groups.count - 1), m: groups.start(group) + ahead, n: slot.n };
        let (rows, end) = ((0usize.runtime(), groups.start(group + 1)), select(group < groups.count, steps.1, steps.0));
        self.job_at(tile, &corner, rows, (0usize.runtime(), self.counts.terms), (steps.0, end), part)
    }

    /// A workspace has a matrix for each slot.
    fn job_among_terms(&self, groups: &Groups, tile: usize) -> Job {
        let (slot, depth) = (self.corner(tile), comptime![self.partitioning.k.tile()]);
        let (group, ahead) = groups.find(slot.batch);
        let (start, terms) = (groups.start(group), groups.start(group + 1) - groups.start(group));
        let steps = (min(ahead / depth, terms.div_ceil(depth)), min(ahead / depth + self.share, terms.div_ceil(depth)));
        let matrix = if comptime![matches!(self.merge, Merge::Workspace(_))] { slot.batch } else { group };
        let corner = Corner { batch: 0usize, m: slot.m, n: slot.n };
        self.job_at(tile, &corner, (matrix, self.counts.rows), (start, terms), steps, 0usize)
    }

    /// `rows` are the result's matrix and the end of its rows, and `terms` their start and their count.
    fn job_at(
        &self,
        tile: usize,
        corner: &Corner,
        rows: (usize, usize),
        terms: (usize, usize),
        steps: (usize, usize),
        part: usize,
    ) -> Job {
        let depth = comptime![self.partitioning.k.tile()];
        Job {
            tile,
            batch: corner.batch,
            matrix: rows.0,
            m: corner.m,
            n: corner.n,
            end_m: rows.1,
            start: terms.0,
            terms: terms.1,
            first: steps.0,
            end: steps.1,
            edge: terms.1 / depth,
            first_k: steps.0 * depth,
            end_k: min(steps.1 * depth, terms.1),
            part,
            whole: steps.1 - steps.0 == self.counts.steps,
        }
    }

    fn corner(&self, tile: usize) -> Corner {
        let (p, down, across) = (comptime![self.partitioning], self.counts.tiles_m, self.counts.tiles_n);
        let (per_batch, per_band) = (down * across, across * BAND_ROWS);
        let top = tile % per_batch / per_band * BAND_ROWS;
        let within = tile % per_batch % per_band;
        let rows = min(down - top, BAND_ROWS.runtime());
        Corner {
            batch: tile / per_batch,
            m: (top + within % rows) * comptime![p.m.tile()],
            n: within / rows * comptime![p.n.tile()],
        }
    }
}
