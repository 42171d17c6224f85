//! Tile kernels as differentiable functions.
//!
//! They work with or without [`install`](crate::install); with it, they also fuse with what
//! follows. Where no tile kernel can run, they are Burn's own operations, and
//! [`report`](crate::report()) says why.

mod autodiff;
mod backend;
mod check;
mod matmul;

pub use matmul::{matmul, matmul_accumulate, matmul_plans, matmul_with, try_matmul};

pub use crate::tune::Candidate;
