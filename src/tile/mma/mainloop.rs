//! The loop over a job's steps, through stages that any [`Loader`] fills.

use cubecl::prelude::*;

use super::Mma;
use crate::tile::pipeline::{
    AsyncLoader, DequantizingLoader, Input, Loader, Quantized, Ring, Stage, StagedLoader, Start, Step, TmaLoader,
};
use crate::tile::plan::{Load, StageShape};
use crate::tile::ptx::Scratch;
use crate::tile::split_k::Job;

/// The terms that one cube walks.
#[derive(CubeType)]
pub struct Stretch {
    pub batch: usize,
    /// Where its tile starts on each operand's free axis.
    pub lhs_free: usize,
    pub rhs_free: usize,
    /// The start of a step.
    pub first: usize,
    /// A step that passes this term is taken as an [edge](Step::edge).
    pub plain_end: usize,
    pub end: usize,
    /// Whether the two ends are one. The ring then takes one edge at most, and needs a register less for that.
    #[cube(comptime)]
    pub is_plain: bool,
}

#[cube]
impl Stretch {
    pub fn of(job: &Job) -> Stretch {
        let end = job.end_k;
        Stretch {
            batch: job.batch,
            lhs_free: job.m,
            rhs_free: job.n,
            first: job.first_k,
            plain_end: end,
            end,
            is_plain: true,
        }
    }
}

/// The two operands of a product, stored as `A` and `B`, staged as `S`, and read in lines of `L` and `R`.
#[derive(CubeType, CubeLaunch)]
pub struct Factors<A: Numeric, B: Numeric, S: Numeric, L: Size, R: Size> {
    pub lhs: Input<A, S, L>,
    pub rhs: Input<B, S, R>,
}

/// The same with a quantized right operand.
#[derive(CubeType, CubeLaunch)]
pub struct QuantizedFactors<A: Numeric, S: Numeric, L: Size> {
    pub lhs: Input<A, S, L>,
    pub rhs: Quantized,
}

/// Two operands, whose stages have lines of `L` and `R`.
#[cube]
pub trait Staged<S: Numeric, L: Size, R: Size>: CubeType + Sized {
    fn lhs_shape(operands: &Self) -> comptime_type!(StageShape);

    /// Runs [`staged_mainloop`] with the loaders that `ring` names.
    fn mainloop<C: CubeType, T: Mma<C, Stage<S, L>, Stage<S, R>>>(
        operands: &Self,
        tile: &mut T,
        context: &mut C,
        stretch: &Stretch,
        scratch: &mut ComptimeOption<Scratch<S>>,
        #[comptime] ring: Ring,
    );
}

#[cube]
impl<A: Numeric, B: Numeric, S: Numeric, L: Size, R: Size> Staged<S, L, R> for Factors<A, B, S, L, R> {
    fn lhs_shape(operands: &Self) -> comptime_type!(StageShape) {
        comptime![operands.lhs.shape]
    }

    fn mainloop<C: CubeType, T: Mma<C, Stage<S, L>, Stage<S, R>>>(
        operands: &Self,
        tile: &mut T,
        context: &mut C,
        stretch: &Stretch,
        scratch: &mut ComptimeOption<Scratch<S>>,
        #[comptime] ring: Ring,
    ) {
        let (lhs, rhs, shapes) = (&operands.lhs, &operands.rhs, comptime![(operands.lhs.shape, operands.rhs.shape)]);
        if comptime![matches!(ring.load, Load::Tma(_))] {
            staged_mainloop::<C, T, S, L, R, Input<A, S, L>, Input<B, S, R>, TmaLoader, TmaLoader>(
                tile, context, lhs, rhs, stretch, scratch, shapes, ring,
            );
        } else if comptime![matches!(ring.load, Load::Async(_))] {
            staged_mainloop::<C, T, S, L, R, Input<A, S, L>, Input<B, S, R>, AsyncLoader<S, L>, AsyncLoader<S, R>>(
                tile, context, lhs, rhs, stretch, scratch, shapes, ring,
            );
        } else {
            staged_mainloop::<C, T, S, L, R, Input<A, S, L>, Input<B, S, R>, StagedLoader<A, L>, StagedLoader<B, R>>(
                tile, context, lhs, rhs, stretch, scratch, shapes, ring,
            );
        }
    }
}

/// Codes have to pass through registers, so only the left operand can be copied asynchronously.
#[cube]
impl<A: Numeric, S: Numeric, L: Size, R: Size> Staged<S, L, R> for QuantizedFactors<A, S, L> {
    fn lhs_shape(operands: &Self) -> comptime_type!(StageShape) {
        comptime![operands.lhs.shape]
    }

    fn mainloop<C: CubeType, T: Mma<C, Stage<S, L>, Stage<S, R>>>(
        operands: &Self,
        tile: &mut T,
        context: &mut C,
        stretch: &Stretch,
        scratch: &mut ComptimeOption<Scratch<S>>,
        #[comptime] ring: Ring,
    ) {
        let (lhs, rhs, shapes) = (&operands.lhs, &operands.rhs, comptime![(operands.lhs.shape, operands.rhs.shape)]);
        if comptime![matches!(ring.load, Load::Async(_))] {
            staged_mainloop::<C, T, S, L, R, Input<A, S, L>, Quantized, AsyncLoader<S, L>, DequantizingLoader>(
                tile,
                context,
                lhs,
                rhs,
                stretch,
                scratch,
                shapes,
                comptime![Ring { operands: 1, ..ring }],
            );
        } else {
            staged_mainloop::<C, T, S, L, R, Input<A, S, L>, Quantized, StagedLoader<A, L>, DequantizingLoader>(
                tile, context, lhs, rhs, stretch, scratch, shapes, ring,
            );
        }
    }
}

/// The cube loads each step once, while it multiplies an earlier one. A stretch has at least one term.
///
/// The steady loop has one barrier, and neither a mask nor a branch. The loops that load test last, for the reason that
/// [`direct_mainloop`](super::direct_mainloop) gives.
#[cube]
#[allow(clippy::too_many_arguments)]
fn staged_mainloop<
    C: CubeType,
    T: Mma<C, Stage<S, L>, Stage<S, R>>,
    S: Numeric,
    L: Size,
    R: Size,
    I: CubeType,
    J: CubeType,
    Left: Loader<I, S, L>,
    Right: Loader<J, S, R>,
>(
    tile: &mut T,
    context: &mut C,
    lhs: &I,
    rhs: &J,
    stretch: &Stretch,
    scratch: &mut ComptimeOption<Scratch<S>>,
    #[comptime] shapes: (StageShape, StageShape),
    #[comptime] ring: Ring,
) {
    let (slots, depth) = (comptime![ring.load.stages()], comptime![ring.depth]);
    let ahead = comptime![(slots - 1).max(1)];
    let mut left = Stage::<S, L>::new(scratch, 0usize, comptime![shapes.0], comptime![ring.load]);
    let taken = comptime![shapes.0.elements()];
    let mut right = Stage::<S, R>::new(scratch, taken, comptime![shapes.1], comptime![ring.load]);
    let mut to_left =
        Left::new(lhs, &left, &Start { batch: stretch.batch, free: stretch.lhs_free, k: stretch.first }, ring);
    let mut to_right =
        Right::new(rhs, &right, &Start { batch: stretch.batch, free: stretch.rhs_free, k: stretch.first }, ring);
    left.memory.sync();

    // `k` is where the next step to load starts, and `held` counts the steps in the ring.
    let end = stretch.end;
    let plain_end = if comptime![stretch.is_plain] { end } else { min(end, stretch.plain_end + ahead * depth) };
    let edge_k = plain_end / depth * depth;
    let mut k = stretch.first;
    let mut held = 0usize;
    if k < edge_k {
        loop {
            let step = Step { k, end, edge: false };
            Left::issue(&mut to_left, lhs, &mut left, &step);
            Right::issue(&mut to_right, rhs, &mut right, &step);
            Left::commit(&mut to_left, lhs, &mut left, &step);
            Right::commit(&mut to_right, rhs, &mut right, &step);
            left.fill();
            right.fill();
            k += depth;
            held += 1;
            if k == edge_k || held == ahead {
                break;
            }
        }
    }

    if k < edge_k {
        loop {
            Left::wait(&mut to_left, lhs, &mut left, comptime![ahead - 1]);
            Right::wait(&mut to_right, rhs, &mut right, comptime![ahead - 1]);
            left.memory.sync();
            let step = Step { k, end, edge: false };
            Left::issue(&mut to_left, lhs, &mut left, &step);
            Right::issue(&mut to_right, rhs, &mut right, &step);
            T::add_step(tile, context, &left, &right, &Step { k: k - ahead * depth, end, edge: false });
            if comptime![slots == 1] {
                left.memory.sync();
            }
            Left::commit(&mut to_left, lhs, &mut left, &step);
            Right::commit(&mut to_right, rhs, &mut right, &step);
            left.rotate();
            right.rotate();
            k += depth;
            if k == edge_k {
                break;
            }
        }
    }

    // The ring empties, and takes each step that is left as soon as it has room.
    loop {
        if k < end && held < slots {
            left.memory.sync();
            let step = Step { k, end, edge: true };
            Left::issue(&mut to_left, lhs, &mut left, &step);
            Right::issue(&mut to_right, rhs, &mut right, &step);
            Left::commit(&mut to_left, lhs, &mut left, &step);
            Right::commit(&mut to_right, rhs, &mut right, &step);
            if comptime![!stretch.is_plain] {
                left.fill();
                right.fill();
            }
            k += depth;
            held += 1;
        }
        Left::wait(&mut to_left, lhs, &mut left, 0usize);
        Right::wait(&mut to_right, rhs, &mut right, 0usize);
        left.memory.sync();
        T::add_step(tile, context, &left, &right, &Step { k: k - held * depth, end, edge: true });
        if comptime![stretch.is_plain] {
            left.rotate();
            right.rotate();
        } else {
            left.release();
            right.release();
        }
        held -= 1;
        if held == 0 && k >= end {
            break;
        }
    }
}
