use cubecl::prelude::*;

use super::Stage;
use crate::tile::plan::{Hardware, Instruction, Load, Plan};

/// What all loaders of one mainloop have in common.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Ring {
    pub load: Load,
    /// Units in the cube.
    pub units: usize,
    /// Terms in a step.
    pub depth: usize,
    /// Those that copy asynchronously, if any does.
    pub operands: usize,
    /// Whether `wgmma` reads the stages, and so needs a fence after the units' writes.
    pub is_read_by_proxy: bool,
}

impl Ring {
    pub fn of(plan: &Plan, hardware: &Hardware) -> Self {
        let (units, depth) = (plan.units(hardware), plan.partitioning.k.tile());
        Self { load: plan.load, units, depth, operands: 2, is_read_by_proxy: plan.instruction == Instruction::Wgmma }
    }
}

/// Where a job starts in an operand.
#[derive(CubeType)]
pub struct Start {
    pub batch: usize,
    pub free: usize,
    pub k: usize,
}

/// The step of K that starts at `k`.
#[derive(CubeType)]
pub struct Step {
    pub k: usize,
    /// Terms from here on read as zero.
    pub end: usize,
    /// Whether it may pass that end.
    #[cube(comptime)]
    pub edge: bool,
}

/// Moves one operand's steps from global memory, where it is an `I`, into a stage. Every unit makes each call.
#[cube]
pub trait Loader<I: CubeType, S: Numeric, V: Size>: CubeType + Sized {
    /// The cube meets afterwards.
    fn new(input: &I, stage: &Stage<S, V>, start: &Start, #[comptime] ring: Ring) -> Self;

    /// Starts to load the job's next step into the slot that is being written, while older ones are still being read.
    /// If the ring has more than one slot, nobody reads this one now.
    fn issue(loader: &mut Self, input: &I, stage: &mut Stage<S, V>, step: &Step);

    /// Ends what [`Self::issue`] started. Nobody reads the slot now.
    fn commit(loader: &mut Self, input: &I, stage: &mut Stage<S, V>, step: &Step);

    /// Returns once this unit's part of the oldest step has landed. At least `followers` steps have been committed
    /// after that one. The cube meets afterwards.
    fn wait(loader: &mut Self, input: &I, stage: &mut Stage<S, V>, #[comptime] followers: usize);
}
