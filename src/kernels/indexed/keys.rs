//! Indices of any integer type and layout, as keys that are safe to use.

use cubecl::prelude::*;
use cubecl::server::Handle;

use crate::tile::{Axis, AxisMap, Format, Index, Single};

/// An entry's key is `bases[entry] + index * step`, or `end` if its index is outside `0..extent`.
#[derive(Clone, Debug)]
pub struct Indices {
    pub buffer: Handle,
    pub stored: ElemType,
    /// Where each entry's index lies.
    pub entries: Axis,
    pub extent: usize,
    pub bases: Axis,
    pub step: usize,
    /// Above every other key, and below 2³¹.
    pub end: usize,
}

impl Indices {
    pub fn count(&self) -> usize {
        self.entries.extent()
    }

    pub fn index_range(&self) -> usize {
        self.len().max(self.count()).max(self.end)
    }

    fn len(&self) -> usize {
        self.buffer.size_in_used() as usize / self.stored.size()
    }

    pub fn argument(&self) -> KeysLaunch {
        // SAFETY: the length is the buffer's own.
        let indices = unsafe { BufferArg::from_raw_parts(self.buffer.clone(), self.len()) };
        let (entries, bases) = (self.entries.argument(), self.bases.argument());
        KeysLaunch::new(
            (self.stored, 1),
            indices,
            entries,
            bases,
            self.extent as u32,
            self.step as u32,
            self.end as u32,
            self.stored.size() > 4,
        )
    }
}

/// [`Indices`] on the device.
#[derive(CubeType, CubeLaunch)]
pub struct Keys {
    _format: Format<Index, Single>,
    indices: Box<[Index]>,
    entries: AxisMap,
    bases: AxisMap,
    extent: u32,
    step: u32,
    pub end: u32,
    #[cube(comptime)]
    is_wide: bool,
}

#[cube]
impl Keys {
    pub fn at(&self, entry: usize) -> u32 {
        let stored = self.indices[self.entries.offset(entry)];
        let index = u32::cast_from(stored);
        let mut is_inside = index < self.extent;
        if comptime![self.is_wide] {
            is_inside &= Index::cast_from(index) == stored;
        }
        select(is_inside, self.bases.offset(entry) as u32 + index * self.step, self.end)
    }
}
