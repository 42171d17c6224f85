use cubecl::prelude::*;

use super::{Line, Sink, SinkArg};
use crate::tile::executor::Executor;
use crate::tile::layout::{Element, Rows};
use crate::tile::plan::{Grid, Hardware, Patch, Refusal};
use crate::tile::ptx::BoxMapLaunch;

/// An f32 buffer that is only added to. The two constructors are the only ways to one, so it never
/// starts from whatever the memory held, and one launch consumes it.
pub struct Accumulator(Rows);

impl Accumulator {
    pub fn zeroed(executor: &Executor, rows: Rows) -> Result<Self, Refusal> {
        executor.fill(&rows.buffer, 0)?;
        Ok(Self::seeded(rows))
    }

    /// Keeps the values in `rows` as the first term of each sum.
    pub fn seeded(rows: Rows) -> Self {
        assert_eq!(rows.element, Element::F32, "partial sums are f32");
        Self(rows)
    }

    pub fn box_map(&self, grid: &Grid) -> Option<BoxMapLaunch<f32>> {
        self.0.box_map(&grid.space, Patch::of_box(&grid.partitioning))
    }

    pub fn into_sink(self, most: usize, hardware: &Hardware) -> Result<SinkArg<AtomicAdd>, Refusal> {
        self.0.sink(most.min(hardware.atomic_lanes), 1, hardware, |_| AtomicAddLaunch::new(self.0.argument()))
    }
}

/// Adds each line to a buffer with one atomic. Lines are as wide as the device's atomics.
#[derive(CubeType, CubeLaunch)]
pub struct AtomicAdd {
    lines: Box<[Atomic<Line>]>,
}

#[cube]
impl Sink for AtomicAdd {
    fn write(sink: &mut Self, index: usize, line: Line) {
        sink.lines[index].fetch_add(line);
    }
}
