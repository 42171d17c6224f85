//! The loop over a job's steps, straight from global memory.

use cubecl::prelude::*;

use super::{Factors, RegisterTile};
use crate::tile::pipeline::{Block, Reader, Run};
use crate::tile::split_k::Job;

/// What a unit does with operands `O` that it reads itself.
#[cube]
pub trait Arithmetic<O: CubeType> {
    /// Where its lines start.
    type Readers: CubeType;

    fn readers(operands: &O, tile: &RegisterTile, job: &Job) -> Self::Readers;

    fn add_run(operands: &O, readers: &Self::Readers, tile: &mut RegisterTile, run: &Run);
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
            add_step::<O, F>(tile, operands, &readers, job, step, false);
            step += 1;
            if step == end {
                break;
            }
        }
    }
    if job.end > job.edge {
        add_step::<O, F>(tile, operands, &readers, job, job.edge, true);
    }
}

#[cube]
fn add_step<O: CubeType, F: Arithmetic<O>>(
    tile: &mut RegisterTile,
    operands: &O,
    readers: &F::Readers,
    job: &Job,
    step: usize,
    #[comptime] edge: bool,
) {
    let p = comptime![tile.partitioning];
    let k = step * comptime![p.k.tile()] + tile.place.k;
    #[unroll]
    for nth in 0..comptime![p.k.registers / p.k.run(p.width)] {
        F::add_run(operands, readers, tile, &Run { k, start: job.start, terms: job.terms, nth, edge });
    }
}

/// The product's arithmetic.
pub struct MultiplyAdd;

#[cube]
impl<A: Numeric, B: Numeric, S: Numeric, L: Size, R: Size> Arithmetic<Factors<A, B, S, L, R>> for MultiplyAdd {
    type Readers = Sequence<Reader>;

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
