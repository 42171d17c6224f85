//! Splits of a kernel whose partial state is one sum, such as a product.

use cubecl::prelude::*;

use super::{Destination, Fixup, Launcher, OutputLaunch, Partials, Split};
use crate::tile::epilogue::{Accumulator, Line, LineFormat, Sink, SinkArg};
use crate::tile::executor::{FLAT_UNITS, launch};
use crate::tile::layout::Rows;
use crate::tile::plan::{Merge, Refusal};

/// A kernel that computes the jobs of a grid and writes them to any sink.
pub trait Producer: Sized {
    fn launcher(&self) -> &Launcher<'_>;
    /// The widest line that it can write.
    fn width(&self) -> usize;
    fn launch<K: Sink>(&self, output: OutputLaunch<K>, address: AddressType) -> Result<(), Refusal>;

    /// Runs it so that `sink` gets each finished sum exactly once.
    fn store<K: Sink>(&self, sink: SinkArg<K>) -> Result<(), Refusal> {
        self.launcher().split(self, (), sink, None)
    }

    fn store_rows(&self, rows: &Rows, destination: Destination) -> Result<(), Refusal> {
        let sink = rows.store(destination == Destination::AddTo, self.width(), &self.launcher().executor.hardware)?;
        self.launcher().split(self, (), sink, Some((rows, destination)))
    }
}

impl<P: Producer, K: Sink> Split<(), SinkArg<K>> for P {
    fn state_words(&self) -> usize {
        1
    }

    fn run_whole(&self, (): (), sink: SinkArg<K>) -> Result<(), Refusal> {
        let (Launcher { executor, grid, .. }, address) = (self.launcher(), sink.address);
        let fixup = matches!(grid.merge, Merge::StreamK(_)).then(|| Fixup::argument(executor, grid, sink.width));
        self.launch(sink.into_output(grid, fixup.transpose()?), address)
    }

    fn add_partials(&self, (): (), sums: Accumulator) -> Result<(), Refusal> {
        self.run_whole((), sums.into_sink(self.width(), &self.launcher().executor.hardware)?)
    }

    fn store_partials(&self, (): (), partials: &Partials) -> Result<(), Refusal> {
        self.run_whole((), partials.words.store(false, self.width(), &self.launcher().executor.hardware)?)
    }

    fn merge_partials(&self, Partials { words, parts }: &Partials, sink: SinkArg<K>) -> Result<(), Refusal> {
        let Launcher { executor, grid, .. } = self.launcher();
        let address = executor.hardware.address_type(words.len())?.max(sink.address);
        let [lines, row, pitch] = [grid.space.cells(), words.columns, sink.pitch].map(|it| it / sink.width);
        let format = (sink.stored, sink.width);
        let on = (executor, lines.div_ceil(FLAT_UNITS), FLAT_UNITS);
        // SAFETY: `words` holds `parts` dense copies of the result, the sink holds its rows at its own pitch, in a
        // width that divides both, and the kernel stops at `lines`.
        unsafe { launch!(on, add_parts::<K>(address, format, sink.sink, words.argument(), *parts, lines, row, pitch)) };
        Ok(())
    }
}

/// All counts are in lines.
#[cube(launch, launch_unchecked, address_type = "dynamic")]
fn add_parts<K: Sink>(
    _format: &LineFormat,
    sink: &mut K,
    sums: &[Line],
    parts: usize,
    lines: usize,
    row: usize,
    pitch: usize,
) {
    let index = CUBE_POS * FLAT_UNITS + UNIT_POS as usize;
    if index < lines {
        let mut sum = Line::new(0.0f32);
        for part in 0..parts {
            sum += sums[part * lines + index];
        }
        K::write(sink, index / row * pitch + index % row, sum);
    }
}
