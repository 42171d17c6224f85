//! NVIDIA's matrix and copy instructions.

mod address;
mod async_copy;
mod barriers;
mod cpp;
mod exponential;
mod memory;
mod registers;
mod tensor_copy;
mod wgmma;

pub use address::*;
pub use async_copy::*;
pub use barriers::*;
pub use exponential::*;
pub use memory::*;
pub use registers::*;
pub use tensor_copy::*;
pub use wgmma::*;
