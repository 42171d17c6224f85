use cubecl::prelude::*;

use crate::tile::plan::{Load, StageShape};
use crate::tile::ptx::{Address, CubeMemory, shared_address};

/// A ring of *slots* for one operand, each of which holds a step.
#[derive(CubeType)]
pub struct Stage<S: Numeric, V: Size> {
    pub memory: CubeMemory<S, V>,
    /// The bytes before the slot that is read now, and before the one that is filled next.
    read: RuntimeCell<usize>,
    write: RuntimeCell<usize>,
    #[cube(comptime)]
    slots: usize,
    #[cube(comptime)]
    pub shape: StageShape,
}

#[cube]
impl<S: Numeric, V: Size> Stage<S, V> {
    pub fn new(#[comptime] shape: StageShape, #[comptime] load: Load) -> Self {
        let slots = comptime![load.stages()];
        let memory = CubeMemory::new(comptime![slots * shape.elements()], shape.alignment, shape.has_pointers);
        let (read, write) = (RuntimeCell::<usize>::new(0usize), RuntimeCell::<usize>::new(0usize));
        Stage::<S, V> { memory, read, write, slots, shape }
    }

    /// The shared address of the first slot, which only inline PTX can take.
    pub fn start(&self) -> u32 {
        shared_address::<Vector<S, V>>(self.memory.lines())
    }

    pub fn reading(&self) -> usize {
        self.read.read()
    }

    pub fn writing(&self) -> usize {
        self.write.read()
    }

    /// After a step has been loaded.
    pub fn fill(&self) {
        self.write.store(self.after(self.writing()));
    }

    /// After a step has been read.
    pub fn release(&self) {
        self.read.store(self.after(self.reading()));
    }

    /// Both, in a full ring, where the slot that has come free is the next to fill.
    pub fn rotate(&self) {
        self.write.store(self.reading());
        self.release();
    }

    fn after(&self, slot: usize) -> usize {
        let bytes = comptime![self.shape.bytes()];
        if comptime![self.slots == 1] {
            0usize.runtime()
        } else if comptime![self.slots == 2] {
            slot ^ bytes
        } else {
            select(slot == comptime![(self.slots - 1) * bytes], 0usize, slot + bytes)
        }
    }

    pub fn line(&self, free: usize, k: usize) -> Vector<S, V> {
        self.memory.line(self.address(free, k))
    }

    /// The memory from a coordinate on, for a fragment to be loaded from.
    pub fn tail(&self, free: usize, k: usize) -> &[Vector<S, V>] {
        let lines = self.memory.lines();
        &lines[CubeMemory::<S, V>::line_index(self.address(free, k))..lines.len()]
    }

    fn address(&self, free: usize, k: usize) -> Address {
        Address::of(place(free, k, comptime![self.shape])).in_slot(self.reading())
    }
}

/// The line of a slot that holds a coordinate.
#[cube]
pub fn place(free: usize, k: usize, #[comptime] shape: StageShape) -> usize {
    let (row, column) = if shape.along_k { (free, k) } else { (k, free) };
    let offset = if comptime![shape.panel == shape.columns] {
        row * shape.pitch + column
    } else {
        (column / shape.panel * shape.rows + row) * shape.pitch + column % shape.panel
    };
    let line = offset / shape.width;
    line ^ ((line >> shape.swizzle_shift) & comptime![shape.swizzle_mask / shape.width])
}

/// The address of a sum of two coordinates that share no bit, from the [`place`] of the first. Over many constants
/// for the second, a unit's own term takes only a few values.
#[cube]
pub fn moved(from: usize, free: usize, k: usize, #[comptime] shape: StageShape) -> Address {
    let by = place(free, k, shape);
    let flipped = by & comptime![shape.swizzle_mask / shape.width];
    Address { own: from ^ flipped, slot_bytes: 0usize, constant: by - flipped }
}
