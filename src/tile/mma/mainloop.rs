//! The loop over a job's steps, through stages that any [`Loader`] fills.

use cubecl::prelude::*;

use super::Mma;
use crate::tile::layout::Many;
use crate::tile::pipeline::{
    AsyncLoader, DequantizingLoader, Input, Loader, Quantized, Ring, Stage, StagedLoader, Start, Step, TmaLoader,
};
use crate::tile::plan::{IS_NATIVE, Load, StageShape};
use crate::tile::ptx::publish_to_async_proxy;
use crate::tile::split_k::Job;

/// The terms that one cube walks.
#[derive(CubeType)]
pub struct Stretch {
    pub batch: usize,
    /// Where its tile starts on each operand's free axis.
    pub lhs_free: usize,
    pub rhs_free: usize,
    /// The coordinate on `k` that its terms count from.
    pub start: usize,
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
            start: job.start,
            first: job.first_k,
            plain_end: end,
            end,
            is_plain: true,
        }
    }

    /// The same from the start of one step to another end.
    pub fn between(&self, first: usize, end: usize) -> Stretch {
        Stretch {
            batch: self.batch,
            lhs_free: self.lhs_free,
            rhs_free: self.rhs_free,
            start: self.start,
            first,
            plain_end: self.plain_end,
            end,
            is_plain: comptime![self.is_plain],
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

/// Products of which each cube takes one, by its batch. Their stages are alike.
#[derive(CubeType, CubeLaunch)]
pub struct Members<F: LaunchArg> {
    pub each: Many<F>,
}

/// Two operands, whose stages have lines of `L` and `R`.
#[cube]
pub trait Staged<S: Numeric, L: Size, R: Size>: CubeType + Sized {
    fn shapes(operands: &Self) -> comptime_type!((StageShape, StageShape));

    /// Runs [`ring_mainloop`] with the loaders that `ring` names.
    fn mainloop<C: CubeType, T: Mma<C, Stage<S, L>, Stage<S, R>>>(
        operands: &Self,
        tile: &mut T,
        context: &mut C,
        stretch: &Stretch,
        left: &mut Stage<S, L>,
        right: &mut Stage<S, R>,
        #[comptime] ring: Ring,
    );
}

/// Gives `tile` each step of a stretch that has a term.
#[cube]
pub fn staged_mainloop<
    S: Numeric,
    L: Size,
    R: Size,
    F: Staged<S, L, R>,
    C: CubeType,
    T: Mma<C, Stage<S, L>, Stage<S, R>>,
>(
    operands: &F,
    tile: &mut T,
    context: &mut C,
    stretch: &Stretch,
    #[comptime] ring: Ring,
) {
    let shapes = F::shapes(operands);
    let mut left = Stage::<S, L>::new(comptime![shapes.0], comptime![ring.load]);
    let mut right = Stage::<S, R>::new(comptime![shapes.1], comptime![ring.load]);
    F::mainloop::<C, T>(operands, tile, context, stretch, &mut left, &mut right, ring);
}

/// A right operand that is cast has to pass through registers.
#[cube]
impl<A: Numeric, B: Numeric, S: Numeric, L: Size, R: Size> Staged<S, L, R> for Factors<A, B, S, L, R> {
    fn shapes(operands: &Self) -> comptime_type!((StageShape, StageShape)) {
        comptime![(operands.lhs.shape, operands.rhs.shape)]
    }

    fn mainloop<C: CubeType, T: Mma<C, Stage<S, L>, Stage<S, R>>>(
        operands: &Self,
        tile: &mut T,
        context: &mut C,
        stretch: &Stretch,
        left: &mut Stage<S, L>,
        right: &mut Stage<S, R>,
        #[comptime] ring: Ring,
    ) {
        let (lhs, rhs) = (&operands.lhs, &operands.rhs);
        if comptime![IS_NATIVE && matches!(ring.load, Load::Tma(_))] {
            ring_mainloop::<C, T, S, L, R, Input<A, S, L>, Input<B, S, R>, TmaLoader, TmaLoader>(
                tile, context, lhs, rhs, stretch, left, right, ring,
            );
        } else if comptime![IS_NATIVE && matches!(ring.load, Load::Async(_)) && rhs.is_cast] {
            let ring = comptime![Ring { operands: 1, ..ring }];
            ring_mainloop::<C, T, S, L, R, Input<A, S, L>, Input<B, S, R>, AsyncLoader, StagedLoader<B, R>>(
                tile, context, lhs, rhs, stretch, left, right, ring,
            );
        } else if comptime![IS_NATIVE && matches!(ring.load, Load::Async(_))] {
            ring_mainloop::<C, T, S, L, R, Input<A, S, L>, Input<B, S, R>, AsyncLoader, AsyncLoader>(
                tile, context, lhs, rhs, stretch, left, right, ring,
            );
        } else {
            ring_mainloop::<C, T, S, L, R, Input<A, S, L>, Input<B, S, R>, StagedLoader<A, L>, StagedLoader<B, R>>(
                tile, context, lhs, rhs, stretch, left, right, ring,
            );
        }
    }
}

/// Codes pass through registers too, where they become values.
#[cube]
impl<A: Numeric, S: Numeric, L: Size, R: Size> Staged<S, L, R> for QuantizedFactors<A, S, L> {
    fn shapes(operands: &Self) -> comptime_type!((StageShape, StageShape)) {
        comptime![(operands.lhs.shape, operands.rhs.shape)]
    }

    fn mainloop<C: CubeType, T: Mma<C, Stage<S, L>, Stage<S, R>>>(
        operands: &Self,
        tile: &mut T,
        context: &mut C,
        stretch: &Stretch,
        left: &mut Stage<S, L>,
        right: &mut Stage<S, R>,
        #[comptime] ring: Ring,
    ) {
        let (lhs, rhs) = (&operands.lhs, &operands.rhs);
        if comptime![IS_NATIVE && matches!(ring.load, Load::Async(_))] {
            let ring = comptime![Ring { operands: 1, ..ring }];
            ring_mainloop::<C, T, S, L, R, Input<A, S, L>, Quantized, AsyncLoader, DequantizingLoader>(
                tile, context, lhs, rhs, stretch, left, right, ring,
            );
        } else {
            ring_mainloop::<C, T, S, L, R, Input<A, S, L>, Quantized, StagedLoader<A, L>, DequantizingLoader>(
                tile, context, lhs, rhs, stretch, left, right, ring,
            );
        }
    }
}

/// No buffer can be chosen as a kernel runs, so each member has its own copy of the loop.
#[cube]
impl<S: Numeric, L: Size, R: Size, F: Staged<S, L, R> + LaunchArg> Staged<S, L, R> for Members<F> {
    fn shapes(operands: &Self) -> comptime_type!((StageShape, StageShape)) {
        F::shapes(operands.each.index(0usize))
    }

    fn mainloop<C: CubeType, T: Mma<C, Stage<S, L>, Stage<S, R>>>(
        operands: &Self,
        tile: &mut T,
        context: &mut C,
        stretch: &Stretch,
        left: &mut Stage<S, L>,
        right: &mut Stage<S, R>,
        #[comptime] ring: Ring,
    ) {
        #[unroll]
        for nth in 0..operands.each.len() {
            if stretch.batch == nth {
                F::mainloop::<C, T>(operands.each.index(nth), tile, context, stretch, left, right, ring);
            }
        }
    }
}

/// The cube loads each step once, while it multiplies an earlier one.
///
/// The steady loop has one barrier, and neither a mask nor a branch. The loops that load test last, for the reason that
/// [`direct_mainloop`](super::direct_mainloop) gives.
#[cube]
#[allow(clippy::too_many_arguments)]
fn ring_mainloop<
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
    left: &mut Stage<S, L>,
    right: &mut Stage<S, R>,
    #[comptime] ring: Ring,
) {
    let (slots, depth) = (comptime![ring.load.stages()], comptime![ring.depth]);
    let (ahead, first) = (comptime![(slots - 1).max(1)], stretch.start + stretch.first);
    let mut to_left = Left::new(lhs, &*left, &Start { batch: stretch.batch, free: stretch.lhs_free, k: first }, ring);
    let mut to_right =
        Right::new(rhs, &*right, &Start { batch: stretch.batch, free: stretch.rhs_free, k: first }, ring);
    sync_cube();

    // `k` is where the next step to load starts, and `held` counts the steps in the ring.
    let end = stretch.end;
    let plain_end = if comptime![stretch.is_plain] { end } else { min(end, stretch.plain_end + ahead * depth) };
    let edge_k = plain_end / depth * depth;
    let mut k = stretch.first;
    let mut held = 0usize;
    if k < edge_k {
        loop {
            let step = Step { k, end, edge: false };
            Left::issue(&mut to_left, lhs, left, &step);
            Right::issue(&mut to_right, rhs, right, &step);
            Left::commit(&mut to_left, lhs, left, &step);
            Right::commit(&mut to_right, rhs, right, &step);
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
            Left::wait(&mut to_left, lhs, left, comptime![ahead - 1]);
            Right::wait(&mut to_right, rhs, right, comptime![ahead - 1]);
            meet_to_read(ring);
            let step = Step { k, end, edge: false };
            Left::issue(&mut to_left, lhs, left, &step);
            Right::issue(&mut to_right, rhs, right, &step);
            T::add_step(tile, context, &*left, &*right, &Step { k: k - ahead * depth, end, edge: false });
            if comptime![slots == 1] {
                sync_cube();
            }
            Left::commit(&mut to_left, lhs, left, &step);
            Right::commit(&mut to_right, rhs, right, &step);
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
            sync_cube();
            let step = Step { k, end, edge: true };
            Left::issue(&mut to_left, lhs, left, &step);
            Right::issue(&mut to_right, rhs, right, &step);
            Left::commit(&mut to_left, lhs, left, &step);
            Right::commit(&mut to_right, rhs, right, &step);
            if comptime![!stretch.is_plain] {
                left.fill();
                right.fill();
            }
            k += depth;
            held += 1;
        }
        Left::wait(&mut to_left, lhs, left, 0usize);
        Right::wait(&mut to_right, rhs, right, 0usize);
        meet_to_read(ring);
        T::add_step(tile, context, &*left, &*right, &Step { k: k - held * depth, end, edge: true });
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

/// The barrier after which every unit's part of a step can be read.
#[cube]
fn meet_to_read(#[comptime] ring: Ring) {
    if comptime![IS_NATIVE && ring.is_read_by_proxy] {
        publish_to_async_proxy();
    }
    sync_cube();
}
