//! The launches around a kernel that turn its cubes' sums into one result.

use cubecl::prelude::*;

use super::{Fixup, Grid, OutputLaunch, spread};
use crate::tile::epilogue::{Line, LineFormat, Sink, SinkArg};
use crate::tile::layout::{Accumulator, Element, FLAT_UNITS, Rows, launch};
use crate::tile::plan::{Hardware, Merge, Refusal};

/// A kernel that computes the jobs of a grid and writes them to any sink.
pub trait Producer {
    fn client(&self) -> &Client;
    fn hardware(&self) -> &Hardware;
    fn grid(&self) -> &Grid;
    /// The widest line that it can write.
    fn width(&self) -> usize;
    fn launch<K: Sink>(&self, output: OutputLaunch<K>, address: AddressType) -> Result<(), Refusal>;
}

/// Anything that gives each of its finished values to a sink exactly once.
pub trait EpilogueSource {
    fn client(&self) -> &Client;
    /// The widest line that it can write.
    fn width(&self) -> usize;
    /// Cells in a row of the result.
    fn columns(&self) -> usize;
    fn store<K: Sink>(&self, sink: SinkArg<K>) -> Result<(), Refusal>;
}

impl<P: Producer> EpilogueSource for P {
    fn client(&self) -> &Client {
        Producer::client(self)
    }

    fn width(&self) -> usize {
        Producer::width(self)
    }

    fn columns(&self) -> usize {
        self.grid().space.n
    }

    fn store<K: Sink>(&self, sink: SinkArg<K>) -> Result<(), Refusal> {
        merge_into(self, sink)
    }
}

/// What happens to the values that a result's buffer holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Destination {
    Replace,
    AddTo,
}

/// Runs `producer` into a tensor. An f32 tensor is its own accumulator, which saves a pass.
pub fn merge_into_rows(producer: &impl Producer, rows: &Rows, destination: Destination) -> Result<(), Refusal> {
    let (client, hardware, grid) = (producer.client(), producer.hardware(), producer.grid());
    if matches!(grid.merge, Merge::Atomic(_)) && rows.element == Element::F32 && grid.cubes > 0 {
        let accumulator = match destination {
            Destination::Replace => Accumulator::zeroed(client, hardware, rows.clone())?,
            Destination::AddTo => Accumulator::seeded(rows.clone()),
        };
        return produce(producer, accumulator.into_sink(producer.width(), hardware)?);
    }
    merge_into(producer, rows.store(destination == Destination::AddTo, producer.width(), hardware)?)
}

/// Runs `producer` so that `sink` gets each finished sum exactly once.
pub fn merge_into<K: Sink>(producer: &impl Producer, sink: SinkArg<K>) -> Result<(), Refusal> {
    let (client, hardware, grid) = (producer.client(), producer.hardware(), producer.grid());
    let space = &grid.space;
    let scratch = |parts: usize| Rows::dense(client, parts * space.batch * space.m, space.n, Element::F32);
    match grid.merge {
        _ if space.cells() == 0 => Ok(()),
        _ if space.k == 0 => finish(producer, &scratch(0), 0, sink),
        Merge::Whole | Merge::StreamK(_) => produce(producer, sink),
        Merge::Atomic(_) => {
            let sums = scratch(1);
            merge_into_rows(producer, &sums, Destination::Replace)?;
            finish(producer, &sums, 1, sink)
        }
        Merge::Workspace(parts) => {
            let sums = scratch(parts);
            produce(producer, sums.store(false, producer.width(), hardware)?)?;
            finish(producer, &sums, parts, sink)
        }
    }
}

/// The main launch alone.
pub fn produce<K: Sink>(producer: &impl Producer, sink: SinkArg<K>) -> Result<(), Refusal> {
    let grid = producer.grid();
    let fixup = matches!(grid.merge, Merge::StreamK(_))
        .then(|| Fixup::argument(producer.client(), producer.hardware(), grid, sink.width))
        .transpose()?;
    let address = sink.address;
    producer.launch(sink.into_output(grid, fixup), address)
}

fn finish<K: Sink>(producer: &impl Producer, sums: &Rows, parts: usize, sink: SinkArg<K>) -> Result<(), Refusal> {
    let hardware = producer.hardware();
    let lines = producer.grid().space.cells() / sink.width;
    // SAFETY: `sums` holds `parts` dense copies of the result, the sink holds its rows at its own pitch, in a width
    // that divides both, and the kernel stops at `lines`.
    unsafe {
        launch!(add_parts::<K>(
            producer.client(),
            spread(lines.div_ceil(FLAT_UNITS), hardware),
            CubeDim::new_1d(FLAT_UNITS as u32),
            hardware.address_type(sums.len())?.max(sink.address),
            (sink.stored, sink.width),
            sink.sink,
            sums.argument(),
            parts,
            lines,
            sums.columns / sink.width,
            sink.pitch / sink.width,
        ));
    }
    Ok(())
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
