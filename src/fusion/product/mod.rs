//! Takes over Burn's products.

mod fuser;
mod segment;

pub use fuser::ProductFuser;
