//! How a problem is cut into tiles, and whether a device can run that.

mod banks;
mod grid;
mod hardware;
mod instruction;
mod limits;
mod notation;
mod partitioning;
mod path;
mod refusal;
mod stage_shape;
mod vendor;

pub use banks::*;
pub use grid::*;
pub use hardware::*;
pub use instruction::*;
pub use notation::*;
pub use partitioning::*;
pub use path::*;
pub use refusal::*;
pub use stage_shape::*;
pub use vendor::*;

/// How operands reach the arithmetic.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Load {
    /// Straight from global memory into registers.
    Direct,
    /// Through one or two stages of shared memory that the units fill.
    Staged(usize),
    /// Through a ring of stages that the units fill with `cp.async`, which passes no register.
    Async(usize),
    /// Through a ring of stages that the tensor memory accelerator fills.
    Tma(usize),
}

impl Load {
    /// `cp.async` moves at least a word.
    pub fn copies_lines_of(self, bytes: usize) -> bool {
        bytes >= 4 || !matches!(self, Self::Async(_))
    }

    pub fn is_asynchronous(self) -> bool {
        matches!(self, Self::Async(_) | Self::Tma(_))
    }

    pub fn stages(self) -> usize {
        match self {
            Self::Direct => 0,
            Self::Staged(stages) | Self::Async(stages) | Self::Tma(stages) => stages,
        }
    }
}

/// How cubes that share a tile combine their sums.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
#[non_exhaustive]
pub enum Merge {
    /// One cube walks all of `k`.
    Whole,
    /// This many cubes a tile add to one accumulator, in any order.
    Atomic(usize),
    /// This many cubes a tile store their sums, and a second pass adds them in order.
    Workspace(usize),
    /// This many cubes in all take equal shares of every tile's steps. The last to reach a tile
    /// adds its parts in order.
    StreamK(usize),
    /// As [`Self::Atomic`], with Hopper's tensor memory accelerator adding whole boxes of sums. Only a `wgmma` plan that
    /// loads by TMA takes it.
    TmaAtomic(usize),
}

impl Merge {
    /// The splits of each tile, if all have the same.
    pub(crate) fn parts(self) -> usize {
        match self {
            Self::Atomic(parts) | Self::TmaAtomic(parts) | Self::Workspace(parts) => parts,
            Self::Whole | Self::StreamK(_) => 1,
        }
    }

    /// Whether the order of its additions varies from run to run.
    pub(crate) fn is_atomic(self) -> bool {
        matches!(self, Self::Atomic(_) | Self::TmaAtomic(_))
    }
}

/// One way to run an operation: its tiles, its load path and its merge.
///
/// A plan is written as [`report`](crate::report) prints it, and parses back from that text:
///
/// ```
/// let text = "m1x1x8 n1x8x4 k1x1x4 v4 fma direct atomic:16";
/// let plan: burn_tile::Plan = text.parse()?;
/// assert_eq!(plan.to_string(), text);
/// # Ok::<(), burn_tile::ParsePlanError>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Plan {
    pub(crate) partitioning: Partitioning,
    pub(crate) instruction: Instruction,
    pub(crate) load: Load,
    pub(crate) merge: Merge,
}

impl Plan {
    /// The same kernel with another merge.
    #[must_use]
    pub fn with_merge(self, merge: Merge) -> Self {
        Self { merge, ..self }
    }

    /// Whether a further plane does all the loading, and each cube stays for one tile after another.
    pub(crate) fn has_producer(&self) -> bool {
        self.instruction == Instruction::Wgmma && matches!(self.load, Load::Tma(_))
    }

    pub(crate) fn units(&self, hardware: &Hardware) -> usize {
        let p = &self.partitioning;
        let plane = if self.instruction.has_fragments() { hardware.plane } else { p.units_per_plane() };
        (p.planes() + usize::from(self.has_producer())) * plane
    }
}
