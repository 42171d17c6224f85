//! The loop over a job's steps, through stages that any [`Loader`] fills.

use cubecl::prelude::*;

use super::Mma;
use crate::tile::pipeline::{Input, Loader, Ring, Stage, Start, Step};
use crate::tile::ptx::Scratch;
use crate::tile::split_k::Job;

/// The two operands of a product, stored as `A` and `B`, staged as `S`, and read in lines of `L` and `R`.
#[derive(CubeType, CubeLaunch)]
pub struct Factors<A: Numeric, B: Numeric, S: Numeric, L: Size, R: Size> {
    pub lhs: Input<A, S, L>,
    pub(super) rhs: Input<B, S, R>,
}

#[cube]
impl<A: Numeric, B: Numeric, S: Numeric, L: Size, R: Size> Factors<A, B, S, L, R> {
    /// The cube loads each step once, while it multiplies an earlier one. A job has at least one term.
    ///
    /// The steady loop has one barrier, and neither a mask nor a branch. The loops that load test last, for the reason
    /// that [`direct_mainloop`](super::direct_mainloop) gives.
    pub fn staged_mainloop<T: Mma, Left: Loader<A, S, L>, Right: Loader<B, S, R>>(
        &self,
        tile: &mut T,
        job: &Job,
        scratch: &mut ComptimeOption<Scratch<S>>,
        #[comptime] ring: Ring,
    ) {
        let (slots, depth) = (comptime![ring.load.stages()], comptime![ring.depth]);
        let ahead = comptime![(slots - 1).max(1)];
        let mut left = Stage::<S, L>::new(scratch, 0usize, comptime![self.lhs.shape], comptime![ring.load]);
        let taken = comptime![self.lhs.shape.elements()];
        let mut right = Stage::<S, R>::new(scratch, taken, comptime![self.rhs.shape], comptime![ring.load]);
        let mut to_left = Left::new(&self.lhs, &left, &Start { batch: job.batch, free: job.m, k: job.first_k }, ring);
        let mut to_right =
            Right::new(&self.rhs, &right, &Start { batch: job.batch, free: job.n, k: job.first_k }, ring);
        left.memory.sync();

        // `k` is where the next step to load starts, and `held` counts the steps in the ring.
        let edge_k = job.end_k / depth * depth;
        let mut k = job.first_k;
        let mut held = 0usize;
        if k < edge_k {
            loop {
                Left::issue(&mut to_left, &self.lhs, &mut left, &Step { k, edge: false });
                Right::issue(&mut to_right, &self.rhs, &mut right, &Step { k, edge: false });
                Left::commit(&mut to_left, &mut left);
                Right::commit(&mut to_right, &mut right);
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
                Left::wait(&mut to_left, &self.lhs, &mut left, comptime![ahead - 1]);
                Right::wait(&mut to_right, &self.rhs, &mut right, comptime![ahead - 1]);
                left.memory.sync();
                Left::issue(&mut to_left, &self.lhs, &mut left, &Step { k, edge: false });
                Right::issue(&mut to_right, &self.rhs, &mut right, &Step { k, edge: false });
                T::add_step::<S, L, R>(tile, &left, &right);
                if comptime![slots == 1] {
                    left.memory.sync();
                }
                Left::commit(&mut to_left, &mut left);
                Right::commit(&mut to_right, &mut right);
                left.rotate();
                right.rotate();
                k += depth;
                if k == edge_k {
                    break;
                }
            }
        }

        // The ring empties, and takes the step that passes the end of K as soon as it has room.
        loop {
            if k < job.end_k && held < slots {
                left.memory.sync();
                Left::issue(&mut to_left, &self.lhs, &mut left, &Step { k, edge: true });
                Right::issue(&mut to_right, &self.rhs, &mut right, &Step { k, edge: true });
                Left::commit(&mut to_left, &mut left);
                Right::commit(&mut to_right, &mut right);
                k += depth;
                held += 1;
            }
            Left::wait(&mut to_left, &self.lhs, &mut left, 0usize);
            Right::wait(&mut to_right, &self.rhs, &mut right, 0usize);
            left.memory.sync();
            T::add_step::<S, L, R>(tile, &left, &right);
            left.rotate();
            right.rotate();
            held -= 1;
            if held == 0 && k >= job.end_k {
                break;
            }
        }
    }
}
