//! The tile layer: how a space is cut, how buffers map onto it, and how tiles move.
//!
//! It knows CubeCL and nothing of Burn. [`Plan`], [`Hardware`] and [`Projection`] are plain host
//! values; the rest is device code that a kernel composes.

mod buffer;
mod element;
mod fold;
mod fragments;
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
mod schedule;
mod sink;
mod stage;
mod walk;
mod writer;

pub use buffer::{Accumulator, FLAT_UNITS, Rows, allocate, fill};
pub use element::Element;
pub use fold::*;
pub use fragments::FragmentTile;
pub use hardware::{Class, Hardware};
pub use input::{Input, Operand};
#[cfg(test)]
pub use merge::produce;
pub use merge::{Destination, Drain, Producer, merge_into_rows};
pub use notation::ParsePlanError;
pub use output::{Output, OutputLaunch};
pub use partitioning::{Cut, Partitioning, Space};
pub use plan::{Instruction, Load, Merge, Plan};
pub use projection::{Axis, Projection};
pub use read_only::ReadOnly;
pub use refusal::Refusal;
pub use registers::RegisterTile;
pub use schedule::{Grid, Schedule, cube_index, spread};
pub use sink::{Line, Sink, SinkArg, Stored, Width};
pub use stage::StageShape;
pub use walk::{walk_direct, walk_staged};
