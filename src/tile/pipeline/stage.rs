use cubecl::prelude::*;
use cubecl::std::Swizzle;

use super::Input;
use crate::tile::plan::{BANK_ROW_BYTES, StageShape};

/// A ring of stages for one operand.
#[derive(CubeType)]
pub struct Stage<S: Numeric, V: Size> {
    pub lines: Shared<[Vector<S, V>]>,
    #[cube(comptime)]
    pub shape: StageShape,
}

#[cube]
impl<S: Numeric, V: Size> Stage<S, V> {
    pub fn new(#[comptime] shape: StageShape, #[comptime] slots: usize) -> Self {
        let lines = comptime![slots * shape.elements() / shape.width];
        Stage::<S, V> { lines: Shared::new_aligned_slice(lines, BANK_ROW_BYTES), shape }
    }

    fn index(&self, slot: usize, free: usize, k: usize) -> usize {
        let shape = comptime![self.shape];
        let offset = if shape.along_k { free * shape.pitch + k } else { k * shape.pitch + free };
        let swizzle = Swizzle::new(shape.swizzle_bits, 0u32, comptime![shape.swizzle_shift as i32]);
        let line = swizzle.apply((offset / shape.width) as u32, 1usize) as usize;
        slot * comptime![shape.elements() / shape.width] + line
    }

    pub fn line(&self, slot: usize, free: usize, k: usize) -> Vector<S, V> {
        self.lines[self.index(slot, free, k)]
    }

    /// The memory from a coordinate on, for a fragment to be loaded from.
    pub fn tail(&self, slot: usize, free: usize, k: usize) -> &[Vector<S, V>] {
        let start = self.index(slot, free, k);
        &self.lines[start..self.lines.len()]
    }

    pub fn set_line(&mut self, slot: usize, free: usize, k: usize, line: Vector<S, V>) {
        let index = self.index(slot, free, k);
        self.lines[index] = line;
    }
}

/// The step of K that starts at `k`, and the slot that it goes to.
#[derive(CubeType)]
pub struct Step {
    pub k: usize,
    pub slot: usize,
    /// Whether it may pass the end of K.
    #[cube(comptime)]
    pub edge: bool,
}

/// Moves one operand's steps from global memory, where it is stored as `E`, into a stage.
#[cube]
pub trait Loader<E: Numeric, S: Numeric, V: Size>: CubeType + Sized {
    /// `corner` is the tile's batch, and its first coordinate on the operand's free axis. Every unit calls this.
    fn new(input: &Input<E, S, V>, corner: (usize, usize), #[comptime] slots: usize, #[comptime] units: usize) -> Self;

    /// Starts to load a step, while older ones are still being read.
    fn issue(loader: &mut Self, input: &Input<E, S, V>, stage: &mut Stage<S, V>, step: &Step);

    /// Ends what [`Self::issue`] started. Nobody reads the slot now, and the cube meets afterwards.
    fn commit(loader: &Self, stage: &mut Stage<S, V>, slot: usize);

    /// Returns once the slot holds its step for the `round`-th time, counting from 0.
    fn wait(loader: &Self, slot: usize, round: usize);
}
