//! How an operand reaches registers or shared memory.

mod direct;
mod input;
mod stage;

pub use direct::*;
pub use input::*;
pub use stage::*;
