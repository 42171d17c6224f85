//! How an operand reaches registers or shared memory.

mod direct;
mod input;
mod stage;
mod staged;
mod tma;

pub use direct::*;
pub use input::*;
pub use stage::*;
pub use staged::*;
pub use tma::*;
