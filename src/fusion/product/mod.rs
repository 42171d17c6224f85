//! Takes over Burn's products.

mod converted;
mod fuser;
mod segment;

pub use fuser::ProductFuser;
