use cubecl::prelude::*;

use crate::tile::layout::{AxisMap, Format, ReadOnly, Rows};
use crate::tile::plan::{Hardware, Refusal};

define_scalar!(pub Stored);
define_size!(pub Width);

/// Finished sums of neighbouring cells.
pub type Line = Vector<f32, Width>;
pub type LineFormat = Format<Stored, Width>;
/// Lines that a sink reads.
pub type ReadOnlyLines<E> = ReadOnly<Box<[Vector<E, Width>]>>;

/// Where a kernel's results go. It is write-only, so that a tensor, an accumulator and a fused
/// epilogue all fit.
#[cube]
pub trait Sink: LaunchArg + CubeType + Sized + Send + Sync {
    /// `index` counts lines.
    fn write(sink: &mut Self, index: usize, line: Line);
}

/// A sink's launch argument, with what a kernel must know of it.
pub struct SinkArg<K: Sink> {
    pub sink: K::RuntimeArg,
    /// The type that [`Store`] rounds to.
    pub stored: ElemType,
    /// Elements in a line; it divides both the rows and their pitch.
    pub width: usize,
    /// Elements from one row to the next.
    pub pitch: usize,
    /// The narrowest index type that reaches all of the sink's buffers.
    pub address: AddressType,
    pub bindings: usize,
}

impl Rows {
    /// A sink that writes these rows in lines of at most `most`, and binds this many buffers. `sink` is told the lines'
    /// width.
    pub fn sink<K: Sink>(
        &self,
        most: usize,
        bindings: usize,
        hardware: &Hardware,
        sink: impl FnOnce(usize) -> K::RuntimeArg,
    ) -> Result<SinkArg<K>, Refusal> {
        let (address, width) = (hardware.address_type(self.len())?, self.width(most));
        Ok(SinkArg { sink: sink(width), stored: self.element.stored(), width, pitch: self.pitch, address, bindings })
    }

    /// A sink that replaces each cell, or with `add` adds to it, in lines of at most `most`.
    pub fn store(&self, add: bool, most: usize, hardware: &Hardware) -> Result<SinkArg<Store>, Refusal> {
        self.sink(most, 1, hardware, |_| StoreLaunch::new(self.argument(), add))
    }
}

/// Rounds each line into a tensor. With `add`, the tensor's value joins the sum first, which is
/// sound because each cell is written once.
#[derive(CubeType, CubeLaunch)]
pub struct Store {
    lines: Box<[Vector<Stored, Width>]>,
    #[cube(comptime)]
    add: bool,
}

#[cube]
impl Sink for Store {
    fn write(sink: &mut Self, index: usize, line: Line) {
        let total = if comptime![sink.add] { line + Line::cast_from(sink.lines[index]) } else { line };
        sink.lines[index] = Vector::cast_from(total);
    }
}

/// Multiplies each sum on its way to a tensor.
#[derive(CubeType, CubeLaunch)]
pub struct Scaled {
    store: Store,
    factor: f32,
}

#[cube]
impl Sink for Scaled {
    fn write(sink: &mut Self, index: usize, line: Line) {
        Store::write(&mut sink.store, index, line * Line::new(sink.factor));
    }
}

/// Sends each line to where an axis over the result's row-major cells puts it, in another sink.
#[derive(CubeType, CubeLaunch)]
pub struct Scatter<K: Sink> {
    sink: K,
    cells: AxisMap,
    start: usize,
}

#[cube]
impl<K: Sink> Sink for Scatter<K> {
    fn write(scatter: &mut Self, index: usize, line: Line) {
        let width = Width::value().comptime();
        K::write(&mut scatter.sink, (scatter.start + scatter.cells.offset(index * width)) / width, line);
    }
}
