//! Takes over Burn's products.

mod dequantized;
mod fuser;
mod segment;

pub use fuser::ProductFuser;
