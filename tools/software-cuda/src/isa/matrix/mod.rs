//! The tensor cores' instructions.
//!
//! Each is built from *core matrices* of 8 rows by 16 bytes. One register across a warp holds exactly one, in row-major
//! order, and so do the eight chunks of shared memory that `ldmatrix` or `wgmma` reads.

mod mma;
mod product;
mod transfer;
mod wgmma;
mod wgmma_registers;
mod wmma;

pub use mma::mma;
pub use transfer::{transfer, transpose};
pub use wgmma::wgmma;
pub use wgmma_registers::WgmmaRegisters;
pub use wmma::wmma;
