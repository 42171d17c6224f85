//! The state that instructions act on, and the checks that guard it.

mod barrier;
mod block;
mod clock;
mod fault;
mod global;
mod lanes;
mod mbarrier;
mod reduction;
mod registers;
mod shadow;
mod shared;
mod tensor_map;
mod warp;
mod wgmma;

pub use barrier::{BARRIERS, Votes};
pub use block::{Block, locate, window};
pub use clock::{Access, Accessor, Agent, Manner, WHOLE_WARP};
pub use fault::{Fallible, Fault, Outcome, Stop, Wait, check_alignment, each_lane};
pub use global::{GlobalMemory, zeroed};
pub use lanes::{ALL_LANES, LANES, Lanes, Mask, lanes_of, mask_of, per_lane};
pub use mbarrier::Transfer;
pub use reduction::{Reduction, from_bytes};
pub use registers::{Predicate, Register, Registers, Word};
pub use shared::{CHUNK, swizzle};
pub use tensor_map::{Im2col, TensorMap, TensorMapRequest, Traversal};
pub use warp::{BulkStore, Warp};
