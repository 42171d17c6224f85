//! The launches around a kernel that turn its cubes' partial states into one result, for any kind of state.

use super::{Ragged, RaggedAxis, ScheduleLaunch};
use crate::tile::epilogue::Accumulator;
use crate::tile::executor::Executor;
use crate::tile::layout::{Element, Rows};
use crate::tile::plan::{Grid, Merge, Plan, Refusal, Space};

/// A plan on a device that can run it, and its cubes for one problem.
pub struct Launcher<'a> {
    pub executor: &'a Executor,
    pub plan: Plan,
    pub grid: Grid,
    pub ragged: Option<&'a Ragged>,
}

/// The states that a split left: for each word of a state, for each part, for each cell of the result.
pub struct Partials {
    pub words: Rows,
    pub parts: usize,
}

/// A kernel that reads `Terms` and writes `Results`, and whose long axis can be split.
pub trait Split<Terms, Results> {
    /// The 32-bit words in one cell's partial state. With none, splits have nothing to merge.
    fn state_words(&self) -> usize;
    /// Whether the device can bind the terms together with the `results`.
    fn fits_one_launch(&self, _results: &Results) -> bool {
        true
    }
    /// One launch that finishes every cell.
    fn run_whole(&self, terms: Terms, results: Results) -> Result<(), Refusal>;
    /// Only states that are plain sums are given an atomic plan.
    fn add_partials(&self, terms: Terms, sums: Accumulator) -> Result<(), Refusal>;
    fn store_partials(&self, terms: Terms, partials: &Partials) -> Result<(), Refusal>;
    /// Combines each cell's parts in their order, and finishes it.
    fn merge_partials(&self, partials: &Partials, results: Results) -> Result<(), Refusal>;
}

/// What happens to the values that a result's buffer holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Destination {
    Replace,
    AddTo,
}

impl<'a> Launcher<'a> {
    pub fn new(executor: &'a Executor, space: &Space, plan: Plan) -> Self {
        Self { executor, plan, grid: Grid::new(space, &plan), ragged: None }
    }

    /// With ragged terms, the plan's splits are those of a group of `planned` terms, and a longer one gets more.
    pub fn ragged(
        executor: &'a Executor,
        space: &Space,
        plan: Plan,
        ragged: &'a Ragged,
        planned: usize,
    ) -> Result<Self, Refusal> {
        Refusal::unless(!matches!(plan.merge, Merge::StreamK(_)), "stream-K takes no groups")?;
        let mut grid = Grid::new(space, &plan);
        if ragged.axis == RaggedAxis::Terms {
            let split = Grid { space: *space, ..Grid::new(&Space { k: planned, ..*space }, &plan) };
            let workspace = ragged.slots(&split).saturating_mul(space.m * space.n).saturating_mul(size_of::<f32>());
            let splits = split.merge != Merge::Whole && workspace <= executor.hardware.max_buffer_bytes;
            grid = if splits { split } else { Grid::new(space, &plan.with_merge(Merge::Whole)) };
        }
        let parts = if ragged.axis == RaggedAxis::Terms { 1 } else { grid.merge.parts() };
        grid.cubes = grid.tiles(Some(ragged))[2].saturating_mul(parts);
        grid.check(&executor.hardware).map(|()| Self { executor, plan, grid, ragged: Some(ragged) })
    }

    pub fn schedule(&self) -> ScheduleLaunch {
        self.grid.schedule(self.ragged)
    }

    /// The groups of terms, if a workspace holds a matrix for each of their slots.
    pub fn slotted(&self) -> Option<&Ragged> {
        self.ragged.filter(|it| {
            it.axis == RaggedAxis::Terms && self.grid.space.k > 0 && matches!(self.grid.merge, Merge::Workspace(_))
        })
    }

    /// Room for states of this many `words`.
    pub fn scratch(&self, words: usize, parts: usize) -> Partials {
        let space = &self.grid.space;
        let matrices = self.slotted().map_or(parts * space.batch, |it| it.slots(&self.grid));
        Partials { words: self.executor.rows(words * matrices * space.m, space.n, Element::F32), parts }
    }

    /// Runs `kernel` so that `results` get each finished value exactly once. If all that they do is to put plain sums
    /// in a tensor, that is the `target`: in f32 it is its own accumulator, which saves a pass.
    pub fn split<T, R>(
        &self,
        kernel: &impl Split<T, R>,
        terms: T,
        results: R,
        target: Option<(&Rows, Destination)>,
    ) -> Result<(), Refusal> {
        let (executor, space, words) = (self.executor, &self.grid.space, kernel.state_words());
        let scratch = |parts| self.scratch(words, parts);
        let partials = match (self.grid.merge, target.filter(|(rows, _)| rows.element == Element::F32)) {
            _ if space.cells() == 0 => return Ok(()),
            _ if space.k == 0 => scratch(0),
            (Merge::Atomic(_), Some((rows, Destination::AddTo))) => {
                return kernel.add_partials(terms, Accumulator::seeded(rows.clone()));
            }
            (Merge::Atomic(_), Some((rows, _))) => {
                return kernel.add_partials(terms, Accumulator::zeroed(executor, rows.clone())?);
            }
            (Merge::Atomic(_), None) => {
                let sums = scratch(1);
                kernel.add_partials(terms, Accumulator::zeroed(executor, sums.words.clone())?)?;
                sums
            }
            (merge, _) if words > 0 && (matches!(merge, Merge::Workspace(_)) || !kernel.fits_one_launch(&results)) => {
                let workspace = scratch(merge.parts());
                kernel.store_partials(terms, &workspace)?;
                workspace
            }
            _ => return kernel.run_whole(terms, results),
        };
        kernel.merge_partials(&partials, results)
    }
}
