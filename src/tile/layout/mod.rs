//! Where elements lie in memory.

mod axis;
mod bounds;
mod buffer;
mod element;
mod projection;
mod read_only;

pub use axis::*;
pub(crate) use bounds::*;
pub use buffer::*;
pub use element::*;
pub use projection::*;
pub use read_only::*;
