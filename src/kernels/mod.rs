//! One folder an operation: its problem, its device code and its launch.

pub mod matmul;
