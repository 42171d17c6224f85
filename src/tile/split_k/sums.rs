//! Splits of a kernel whose partial state is one sum, such as a product.

use cubecl::prelude::*;

use super::{Destination, Fixup, Groups, Launcher, OutputLaunch, Partials, Split};
use crate::tile::epilogue::{Accumulator, Line, LineFormat, Sink, SinkArg};
use crate::tile::executor::launch;
use crate::tile::layout::{Optional, Rows};
use crate::tile::plan::{Class, Hardware, Merge, Refusal};

/// A kernel that computes the jobs of a grid and writes them to any sink.
pub trait Producer: Sized {
    fn launcher(&self) -> &Launcher<'_>;
    /// The widest line that it can write.
    fn width(&self) -> usize;
    /// The buffers that it binds besides its sink's.
    fn bindings(&self) -> usize;
    fn launch<K: Sink>(&self, output: OutputLaunch<K>, address: AddressType) -> Result<(), Refusal>;

    /// Whether it has TMA add its sums to an accumulator, where a tensor map can describe that.
    fn adds_boxes(&self) -> bool {
        false
    }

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

    fn fits_one_launch(&self, sink: &SinkArg<K>) -> bool {
        self.bindings() + sink.bindings <= self.launcher().executor.hardware.max_bindings
    }

    fn run_whole(&self, (): (), sink: SinkArg<K>) -> Result<(), Refusal> {
        let (Launcher { executor, grid, .. }, address) = (self.launcher(), sink.address);
        let fixup = matches!(grid.merge, Merge::StreamK(_)).then(|| Fixup::argument(executor, grid, sink.width));
        self.launch(sink.into_output(grid, fixup.transpose()?, None), address)
    }

    fn add_partials(&self, (): (), sums: Accumulator) -> Result<(), Refusal> {
        let Launcher { executor, grid, .. } = self.launcher();
        let boxes = self.adds_boxes().then(|| sums.box_map(grid)).flatten();
        let sink = sums.into_sink(self.width(), &executor.hardware)?;
        let address = sink.address;
        self.launch(sink.into_output(grid, None, boxes), address)
    }

    fn store_partials(&self, (): (), partials: &Partials) -> Result<(), Refusal> {
        self.run_whole((), partials.words.store(false, self.width(), &self.launcher().executor.hardware)?)
    }

    fn merge_partials(&self, Partials { words, parts }: &Partials, sink: SinkArg<K>) -> Result<(), Refusal> {
        let Launcher { executor, grid, .. } = self.launcher();
        let address = executor.hardware.address_type(words.len())?.max(sink.address);
        let [lines, row, pitch] = [grid.space.cells(), words.columns, sink.pitch].map(|it| it / sink.width);
        let format = (sink.stored, sink.width);
        let sharers = merge_sharers(lines, *parts, &executor.hardware);
        let units = executor.hardware.flat_units();
        let on = (executor, lines.div_ceil(units / sharers), units);
        let (groups, shared) =
            (self.launcher().slotted().map(|it| it.argument(grid)), (sharers > 1).then_some(sharers));
        let part_lines = if groups.is_some() { lines / grid.space.batch } else { lines };
        let workspace = WorkspaceLaunch::new(words.argument(), *parts, lines, part_lines, groups.into(), shared.into());
        // SAFETY: `words` holds `parts` dense copies of the result or a matrix for each slot, the sink holds its rows at its own pitch, in a
        // width that divides both, and the kernel stops at `lines`.
        unsafe { launch!(on, add_parts::<K>(address, format, sink.sink, workspace, row, pitch, units)) };
        Ok(())
    }
}

/// How many units share the parts of one line, so that a small result still fills a GPU.
pub fn merge_sharers(lines: usize, parts: usize, hardware: &Hardware) -> usize {
    // A cube then still reads eight neighbouring lines of each part.
    let most = hardware.flat_units() / 8;
    let to_fill = (2 * hardware.processors * hardware.flat_units()).div_ceil(lines).next_power_of_two();
    if hardware.class == Class::Gpu { to_fill.min(1 << (parts / 2).max(1).ilog2()).min(most) } else { 1 }
}

/// All counts are in lines.
#[derive(CubeType, CubeLaunch)]
struct Workspace {
    sums: Box<[Line]>,
    parts: usize,
    lines: usize,
    part_lines: usize,
    /// If each matrix of the result has parts of its own, which are its group's slots.
    groups: Optional<Groups>,
    sharers: Optional<usize>,
}

#[cube(launch, launch_unchecked, address_type = "dynamic")]
fn add_parts<K: Sink>(
    _format: &LineFormat,
    sink: &mut K,
    workspace: &Workspace,
    row: usize,
    pitch: usize,
    #[comptime] units: usize,
) {
    let (unit, sharers) = (UNIT_POS as usize, workspace.sharers.value.unwrap_or(1usize.runtime()));
    let owners = units / sharers;
    let sharer = if comptime![workspace.sharers.is_some] { unit / owners } else { 0usize.runtime() };
    let index = CUBE_POS * owners + unit - sharer * owners;
    let mut sum = Line::new(0.0f32);
    if index < workspace.lines {
        let mut first = 0usize;
        let mut end = workspace.parts;
        let mut cell = index;
        #[comptime]
        if let ComptimeOption::Some(groups) = &workspace.groups.value {
            first = groups.first_slot(index / workspace.part_lines);
            end = groups.first_slot(index / workspace.part_lines + 1);
            cell = index % workspace.part_lines;
        }
        let each = (end - first).div_ceil(sharers);
        for part in first + sharer * each..min(first + (sharer + 1) * each, end) {
            sum += workspace.sums[part * workspace.part_lines + cell];
        }
    }
    if comptime![workspace.sharers.is_some] {
        let mut shares = Shared::<[Line]>::new_slice(units);
        shares[unit] = sum;
        sync_cube();
        if sharer == 0 {
            for other in 1..sharers {
                sum += shares[other * owners + unit];
            }
        }
    }
    if sharer == 0 && index < workspace.lines {
        K::write(sink, index / row * pitch + index % row, sum);
    }
}
