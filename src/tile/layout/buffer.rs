//! Buffers that kernels write, on the host.

use std::ops::Range;

use cubecl::prelude::*;
use cubecl::server::Handle;

use super::{Element, launch};
use crate::tile::epilogue::{AtomicAdd, AtomicAddLaunch, SinkArg, Store, StoreLaunch};
use crate::tile::plan::{Hardware, Refusal};
use crate::tile::split_k::spread;

/// Units in a cube of the kernels that treat each line alike. Every device allows this many.
pub const FLAT_UNITS: usize = 256;

/// Memory for `elements`, rounded up so that the widest line divides it.
pub fn allocate(client: &Client, elements: usize, element: Element) -> Handle {
    let bytes = (elements.max(1) * element.bytes()).next_multiple_of(16);
    #[cfg(test)]
    if crate::tile::guards::are_watched() {
        return crate::tile::guards::poisoned(client, bytes);
    }
    client.empty(bytes)
}

/// A row-major result. Rows may be pitched, and the padding is not part of it.
#[derive(Clone, Debug)]
pub struct Rows {
    pub buffer: Handle,
    pub element: Element,
    pub columns: usize,
    pub pitch: usize,
}

impl Rows {
    pub fn dense(client: &Client, rows: usize, columns: usize, element: Element) -> Self {
        Self { buffer: allocate(client, rows * columns, element), element, columns, pitch: columns }
    }

    /// Laid out as the runtime lays out its own tensors, so that the next kernel finds aligned rows.
    pub fn pitched(client: &Client, rows: usize, columns: usize, element: Element) -> Self {
        let layout = client.empty_tensor([rows, columns].into(), element.bytes());
        Self { buffer: layout.memory, element, columns, pitch: layout.strides[0] }
    }

    /// The buffer's length, which with pitched rows is more than the shape's.
    pub fn len(&self) -> usize {
        self.buffer.size_in_used() as usize / self.element.bytes()
    }

    /// The widest line, up to `most`, that tiles every row.
    pub fn width(&self, most: usize) -> usize {
        let start = self.buffer.offset_start.unwrap_or(0) as usize / self.element.bytes();
        1 << (self.columns | self.pitch | start | most).trailing_zeros()
    }

    pub fn argument(&self) -> BufferArg {
        // SAFETY: the length is the buffer's own.
        unsafe { BufferArg::from_raw_parts(self.buffer.clone(), self.len()) }
    }

    /// Some of the columns. The first must lie where the device can bind a buffer.
    pub fn columns(&self, range: &Range<usize>) -> Self {
        let buffer = self.buffer.clone().offset_start((range.start * self.element.bytes()) as u64);
        Self { buffer, columns: range.len(), ..*self }
    }

    /// A sink that writes these rows in lines of at most `most`. `sink` is told their width.
    pub fn sink<K: crate::tile::Sink>(
        &self,
        most: usize,
        hardware: &Hardware,
        sink: impl FnOnce(usize) -> K::RuntimeArg,
    ) -> Result<SinkArg<K>, Refusal> {
        let (address, width) = (hardware.address_type(self.len())?, self.width(most));
        Ok(SinkArg { sink: sink(width), stored: self.element.stored(), width, pitch: self.pitch, address })
    }

    /// A sink that replaces each cell, or with `add` adds to it, in lines of at most `most`.
    pub fn store(&self, add: bool, most: usize, hardware: &Hardware) -> Result<SinkArg<Store>, Refusal> {
        self.sink(most, hardware, |_| StoreLaunch::new(self.argument(), add))
    }
}

/// An f32 buffer that is only added to. The two constructors are the only ways to one, so it never
/// starts from whatever the memory held, and one launch consumes it.
pub struct Accumulator(Rows);

impl Accumulator {
    pub fn zeroed(client: &Client, hardware: &Hardware, rows: Rows) -> Result<Self, Refusal> {
        clear(client, hardware, &rows.buffer)?;
        Ok(Self::seeded(rows))
    }

    /// Keeps the values in `rows` as the first term of each sum.
    pub fn seeded(rows: Rows) -> Self {
        assert_eq!(rows.element, Element::F32, "partial sums are f32");
        Self(rows)
    }

    pub fn into_sink(self, most: usize, hardware: &Hardware) -> Result<SinkArg<AtomicAdd>, Refusal> {
        self.0.sink(most.min(hardware.atomic_lanes), hardware, |_| AtomicAddLaunch::new(self.0.argument()))
    }
}

/// Sets every bit of a buffer to zero.
pub fn clear(client: &Client, hardware: &Hardware, buffer: &Handle) -> Result<(), Refusal> {
    fill(client, hardware, buffer, 0)
}

/// Sets every 32-bit word of a buffer.
pub fn fill(client: &Client, hardware: &Hardware, buffer: &Handle, word: u32) -> Result<(), Refusal> {
    let words = buffer.size_in_used() as usize / size_of::<u32>();
    let width = 1 << (words | hardware.line(Element::F32)).trailing_zeros();
    // SAFETY: the length is the buffer's own, and the kernel writes no line past the count it is given.
    unsafe {
        launch!(fill_words(
            client,
            spread((words / width).div_ceil(FLAT_UNITS), hardware),
            CubeDim::new_1d(FLAT_UNITS as u32),
            hardware.address_type(words)?,
            width,
            BufferArg::from_raw_parts(buffer.clone(), words),
            words / width,
            word,
        ));
    }
    Ok(())
}

#[cube(launch, launch_unchecked, address_type = "dynamic")]
fn fill_words<V: Size>(lines: &mut [Vector<u32, V>], count: usize, word: u32) {
    let index = CUBE_POS * FLAT_UNITS + UNIT_POS as usize;
    if index < count {
        lines[index] = Vector::new(word);
    }
}
