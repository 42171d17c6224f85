//! How an operand reaches registers or shared memory.

mod asynchronous;
mod codes;
mod dequantizing;
mod direct;
mod input;
mod loader;
mod quantized;
mod scales;
mod share;
mod stage;
mod staged;
mod tma;

pub use asynchronous::*;
pub use codes::*;
pub use dequantizing::*;
pub use direct::*;
pub use input::*;
pub use loader::*;
pub use quantized::*;
pub use scales::*;
use share::*;
pub use stage::*;
pub use staged::*;
pub use tma::*;
