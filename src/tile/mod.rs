//! The tile layer: how a space is cut, how buffers map onto it, and how tiles move.
//!
//! To run arithmetic of your own on it, implement [`Kernel`], and [`ops::Custom`](crate::ops::Custom)
//! for its gradient. It is then split, merged and tuned like the built-in product.

mod axis;
mod block;
mod bounds;
mod buffer;
mod custom;
mod element;
mod fold;
mod fragments;
#[cfg(test)]
pub(crate) mod guards;
mod handover;
mod hardware;
mod input;
mod merge;
mod notation;
mod output;
mod partitioning;
mod plan;
mod projection;
mod read_only;
mod refusal;
mod registers;
mod rounding;
mod schedule;
mod sink;
mod stage;
mod walk;
mod writer;

pub(crate) use axis::{Axis, AxisMap, Carrier};
pub(crate) use bounds::{checks_bounds, launch};
pub(crate) use buffer::{Accumulator, FLAT_UNITS, Rows, allocate, fill};
/// The version of CubeCL that kernels are written in. Its macros need it in scope under this name.
pub use cubecl;
pub(crate) use custom::walk_custom;
pub use custom::{Kernel, Operands, Role, Tile};
pub(crate) use element::Element;
pub(crate) use fold::*;
pub(crate) use fragments::FragmentTile;
pub(crate) use hardware::{Class, Hardware};
pub(crate) use input::{Input, Operand};
#[cfg(test)]
pub(crate) use merge::produce;
pub(crate) use merge::{Destination, Drain, Producer, merge_into_rows};
pub use notation::ParsePlanError;
pub(crate) use output::{Output, OutputLaunch};
pub(crate) use partitioning::{Cut, Partitioning, Space};
pub use plan::Plan;
pub(crate) use plan::{Instruction, Load, Merge};
pub(crate) use projection::{Border, Projection};
pub(crate) use read_only::{ReadOnly, ReadOnlyLines};
pub use refusal::Refusal;
pub(crate) use registers::RegisterTile;
pub(crate) use rounding::rounded;
pub(crate) use schedule::{Grid, Schedule, cube_index, spread};
pub(crate) use sink::{Line, Scatter, ScatterLaunch, Sink, SinkArg, Stored, Width};
pub(crate) use stage::StageShape;
pub(crate) use walk::{walk_direct, walk_staged};
