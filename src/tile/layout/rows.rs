use std::ops::Range;

use cubecl::prelude::*;
use cubecl::server::Handle;

use super::Element;

/// A row-major result. Rows may be pitched, and the padding is not part of it.
#[derive(Clone, Debug)]
pub struct Rows {
    pub buffer: Handle,
    pub element: Element,
    pub columns: usize,
    pub pitch: usize,
}

impl Rows {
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
}
