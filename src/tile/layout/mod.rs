//! Where elements lie in memory.

mod axis;
mod bounds;
mod element;
mod format;
mod operand;
mod projection;
mod read_only;
mod rows;

pub use axis::*;
pub use bounds::*;
pub use element::*;
pub use format::*;
pub use operand::*;
pub use projection::*;
pub use read_only::*;
pub use rows::*;
