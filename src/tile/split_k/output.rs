use cubecl::prelude::*;

use super::{Fixup, FixupLaunch, Job, Schedule};
use crate::tile::epilogue::{Line, LineFormat, Sink, SinkArg};
use crate::tile::layout::Optional;
use crate::tile::plan::{Grid, Merge, Partitioning, Space};
use crate::tile::ptx::{BoxMap, BoxMapLaunch};

/// A kernel's result: a sink, seen as tiles.
///
/// It is a kernel's first argument, because a fused sink refers to its buffers by position.
#[derive(CubeType, CubeLaunch)]
pub struct Output<K: Sink> {
    pub format: LineFormat,
    sink: K,
    m: usize,
    n: usize,
    pitch: usize,
    /// Rows from one split's sums to the next; 0 where all go to the same cells.
    part_rows: usize,
    fixup: Optional<Fixup>,
    /// The accumulator, if TMA adds the sums to it in the sink's place.
    pub boxes: Optional<BoxMap<f32>>,
    #[cube(comptime)]
    partitioning: Partitioning,
    #[cube(comptime)]
    streamed: bool,
}

impl<K: Sink> SinkArg<K> {
    pub fn into_output(
        self,
        grid: &Grid,
        fixup: Option<FixupLaunch>,
        boxes: Option<BoxMapLaunch<f32>>,
    ) -> OutputLaunch<K> {
        let Grid { space: Space { batch, m, n, .. }, partitioning, merge, .. } = *grid;
        let part_rows = if matches!(merge, Merge::Workspace(_)) { batch * m } else { 0 };
        let (format, streamed) = ((self.stored, self.width), fixup.is_some());
        OutputLaunch::new(
            format,
            self.sink,
            m,
            n,
            self.pitch,
            part_rows,
            fixup.into(),
            boxes.into(),
            partitioning,
            streamed,
        )
    }
}

#[cube]
impl<K: Sink> Output<K> {
    /// Takes the job's sums for the line at `row` and `column` of its tile, unless it lies past an edge.
    pub fn write(&mut self, job: &Job, row: usize, column: usize, line: Line) {
        if self.holds(job, row, column) {
            if comptime![self.streamed] {
                if job.whole {
                    self.emit(job, row, column, line);
                } else {
                    let index = (row * comptime![self.partitioning.n.tile()] + column) / comptime![self.format.width];
                    self.fixup.value.as_mut().unwrap().leave(job.part, index, line);
                }
            } else {
                self.emit(job, row, column, line);
            }
        }
    }

    /// Ends a job. Under stream-K, the last cube to end its part of a tile writes the tile.
    #[allow(clippy::collapsible_if, reason = "each condition decides whether the next is evaluated, or even expanded")]
    pub fn close(&mut self, schedule: &Schedule, job: &Job) {
        if comptime![self.streamed] {
            if !job.whole {
                if self.fixup.value.as_ref().unwrap().arrive(schedule, job.tile) {
                    self.emit_totals(schedule, job);
                }
            }
        }
    }

    fn emit_totals(&mut self, schedule: &Schedule, job: &Job) {
        let width = comptime![self.format.width];
        let columns = comptime![self.partitioning.n.tile()];
        let lines = comptime![self.partitioning.m.tile() * columns / width];
        for index in range_stepped(UNIT_POS as usize, lines, CUBE_DIM as usize) {
            let (row, column) = (index * width / columns, index * width % columns);
            if self.holds(job, row, column) {
                let line = self.fixup.value.as_ref().unwrap().total(schedule, job.tile, index);
                self.emit(job, row, column, line);
            }
        }
    }

    fn holds(&self, job: &Job, row: usize, column: usize) -> bool {
        job.m + row < job.end_m && job.n + column < self.n
    }

    fn emit(&mut self, job: &Job, row: usize, column: usize, line: Line) {
        let row = job.part * self.part_rows + job.matrix * self.m + job.m + row;
        let index = (row * self.pitch + job.n + column) / comptime![self.format.width];
        K::write(&mut self.sink, index, line);
    }
}
