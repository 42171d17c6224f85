//! Where elements lie in memory.

mod axis;
mod blocks;
mod bounds;
mod element;
mod format;
mod many;
mod non_finite;
mod operand;
mod optional;
mod projection;
mod quantization;
mod read_only;
mod rows;

pub use axis::*;
pub use blocks::*;
pub use bounds::*;
pub use element::*;
pub use format::*;
pub use many::*;
pub use non_finite::*;
pub use operand::*;
pub use optional::{Optional, OptionalLaunch};
pub use projection::*;
pub use quantization::*;
pub use read_only::*;
pub use rows::*;
