//! NVIDIA's matrix and copy instructions, each with a stand-in that any device can run.
//!
//! The stand-ins follow the PTX manual, and know nothing of tiles. They add no barrier, so a kernel that lacks one
//! fails on them too. A copy lands as late as the manual allows, and its target holds NaN until then.

mod address;
mod async_copy;
mod exponential;
mod memory;
mod registers;
mod tensor_copy;
#[cfg(test)]
mod tests;

pub use address::*;
pub use async_copy::*;
pub use exponential::*;
pub use memory::*;
pub use registers::*;
pub use tensor_copy::*;
