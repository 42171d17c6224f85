//! How an operand reaches registers or shared memory.

mod asynchronous;
mod direct;
mod input;
mod loader;
mod share;
mod stage;
mod staged;
mod tma;

pub use asynchronous::*;
pub use direct::*;
pub use input::*;
pub use loader::*;
use share::*;
pub use stage::*;
pub use staged::*;
pub use tma::*;
