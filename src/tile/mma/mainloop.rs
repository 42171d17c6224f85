//! The loop over a job's steps: straight from global memory, or through stages that any [`Loader`] fills.

use cubecl::prelude::*;

use super::{Mma, RegisterTile};
use crate::tile::pipeline::{Block, Input, Loader, Reader, Run, Stage, Step};
use crate::tile::plan::Load;
use crate::tile::split_k::Job;

/// The two operands of a product, stored as `A` and `B`, staged as `S`, and read in lines of `L` and `R`.
#[derive(CubeType, CubeLaunch)]
pub struct Factors<A: Numeric, B: Numeric, S: Numeric, L: Size, R: Size> {
    lhs: Input<A, S, L>,
    rhs: Input<B, S, R>,
}

#[cube]
impl<A: Numeric, B: Numeric, S: Numeric, L: Size, R: Size> Factors<A, B, S, L, R> {
    /// The cube loads each step once, while it multiplies an earlier one. A job has at least one step.
    pub fn staged_mainloop<T: Mma, Left: Loader<A, S, L>, Right: Loader<B, S, R>>(
        &self,
        tile: &mut T,
        job: &Job,
        #[comptime] load: Load,
        #[comptime] depth: usize,
        #[comptime] units: usize,
    ) {
        let (slots, ahead) = (comptime![load.stages()], comptime![(load.stages() - 1).max(1)]);
        let mut left = Stage::<S, L>::new(comptime![self.lhs.shape], slots);
        let mut right = Stage::<S, R>::new(comptime![self.rhs.shape], slots);
        let mut to_left = Left::new(&self.lhs, (job.batch, job.m), slots, units);
        let mut to_right = Right::new(&self.rhs, (job.batch, job.n), slots, units);
        for turn in 0..job.end - job.first + ahead {
            let (step, slot) = (job.first + turn, turn % slots);
            if step < min(job.end, job.edge) {
                Left::issue(&mut to_left, &self.lhs, &mut left, &Step { k: step * depth, slot, edge: false });
                Right::issue(&mut to_right, &self.rhs, &mut right, &Step { k: step * depth, slot, edge: false });
            } else if step < job.end {
                Left::issue(&mut to_left, &self.lhs, &mut left, &Step { k: step * depth, slot, edge: true });
                Right::issue(&mut to_right, &self.rhs, &mut right, &Step { k: step * depth, slot, edge: true });
            }
            if turn >= ahead {
                let due = turn - ahead;
                Left::wait(&to_left, due % slots, due / slots);
                Right::wait(&to_right, due % slots, due / slots);
                T::add_step::<S, L, R>(tile, &left, &right, due % slots);
            }
            if comptime![slots == 1] {
                sync_cube();
            }
            if step < job.end {
                Left::commit(&to_left, &mut left, slot);
                Right::commit(&to_right, &mut right, slot);
            }
            sync_cube();
        }
    }
}

/// What a unit does with operands `O` that it reads itself.
#[cube]
pub trait Arithmetic<O: CubeType> {
    fn readers(operands: &O, tile: &RegisterTile, job: &Job) -> Sequence<Reader>;

    fn add_run(operands: &O, readers: &Sequence<Reader>, tile: &mut RegisterTile, run: &Run);
}

/// No memory is shared and no unit waits, which suits an operand that is read once.
#[cube]
pub fn direct_mainloop<O: CubeType, F: Arithmetic<O>>(tile: &mut RegisterTile, operands: &O, job: &Job) {
    let readers = F::readers(operands, &*tile, job);
    // The test comes last because lavapipe runs the rest of a loop's body after its exit, with every
    // lane off, and still makes the loads that all lanes share. Those would pass the end of `k`.
    let end = min(job.end, job.edge);
    let mut step = job.first;
    if step < end {
        loop {
            add_step::<O, F>(tile, operands, &readers, step, false);
            step += 1;
            if step == end {
                break;
            }
        }
    }
    if job.end > job.edge {
        add_step::<O, F>(tile, operands, &readers, job.edge, true);
    }
}

#[cube]
fn add_step<O: CubeType, F: Arithmetic<O>>(
    tile: &mut RegisterTile,
    operands: &O,
    readers: &Sequence<Reader>,
    step: usize,
    #[comptime] edge: bool,
) {
    let p = comptime![tile.partitioning];
    let k = step * comptime![p.k.tile()] + tile.place.k;
    #[unroll]
    for nth in 0..comptime![p.k.registers / p.k.run(p.width)] {
        F::add_run(operands, readers, tile, &Run { k, nth, edge });
    }
}

/// The product's arithmetic.
pub struct MultiplyAdd;

#[cube]
impl<A: Numeric, B: Numeric, S: Numeric, L: Size, R: Size> Arithmetic<Factors<A, B, S, L, R>> for MultiplyAdd {
    fn readers(operands: &Factors<A, B, S, L, R>, tile: &RegisterTile, job: &Job) -> Sequence<Reader> {
        let p = comptime![tile.partitioning];
        let mut readers = Sequence::new();
        readers.push(Reader::new::<A, S, L>(&operands.lhs, job.batch, job.m + tile.place.m, p.m, p));
        readers.push(Reader::new::<B, S, R>(&operands.rhs, job.batch, job.n + tile.place.n, p.n, p));
        readers
    }

    fn add_run(operands: &Factors<A, B, S, L, R>, readers: &Sequence<Reader>, tile: &mut RegisterTile, run: &Run) {
        let rows = Block::<L>::from_input::<A, S>(&operands.lhs, readers.index(0usize), run);
        let columns = Block::<R>::from_input::<B, S>(&operands.rhs, readers.index(1usize), run);
        tile.add_products::<L, R>(&rows, &columns);
    }
}
