//! What does a product's arithmetic, and all that follows from that choice alone.

use super::{BANK_ROW_BYTES, Load, Partitioning, Refusal, SWIZZLE_PERIOD_BYTES};
use crate::tile::layout::Element;

/// The planes that issue a `wgmma` together.
pub const GROUP_PLANES: usize = 4;

/// What does the arithmetic.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Instruction {
    /// Each unit, on its own registers.
    Fma,
    /// Each plane, on matrix fragments whose layout only the driver knows.
    Matrix,
    /// Each plane, with NVIDIA's `mma.sync`, which says what each unit holds.
    Mma,
    /// Each group of four planes, with Hopper's `wgmma`, which reads both operands from shared memory.
    Wgmma,
}

impl Instruction {
    pub const ALL: [Self; 4] = [Self::Fma, Self::Matrix, Self::Mma, Self::Wgmma];

    pub fn name(self) -> &'static str {
        match self {
            Self::Fma => "fma",
            Self::Matrix => "matrix",
            Self::Mma => "mma",
            Self::Wgmma => "wgmma",
        }
    }

    /// Whether a plane's units hold its sums together, as fragments.
    pub fn has_fragments(self) -> bool {
        self != Self::Fma
    }

    /// Whether it is NVIDIA's own. Its stages then have TMA's swizzle, and asynchronous loaders can fill them.
    pub fn is_ptx(self) -> bool {
        matches!(self, Self::Mma | Self::Wgmma)
    }

    /// The widest line of sums that a unit writes.
    pub fn result_width(self, p: &Partitioning) -> usize {
        match self {
            Self::Fma => p.n.run(p.width),
            Self::Matrix => p.n.units.min(p.width),
            Self::Mma => (2 * p.n.registers).min(4).min(p.width),
            Self::Wgmma => p.width.min(4),
        }
    }

    /// The sums that a cube passes through shared memory on their way out.
    pub fn exchanged_sums(self, p: &Partitioning) -> usize {
        match self {
            Self::Fma if p.k.workers() > 1 => p.planes() * p.units_per_plane() * p.n.registers,
            Self::Fma | Self::Mma => 0,
            Self::Matrix => p.planes() * p.m.units * p.n.units,
            Self::Wgmma => {
                let boxes = (2 * p.planes() + 1) * SWIZZLE_PERIOD_BYTES / size_of::<f32>();
                boxes.max(p.planes() * Patch::of_wgmma(p).cells())
            }
        }
    }

    /// Whether it takes an operand of `element` whose memory runs along `k`, or across it. `wgmma` transposes only halves.
    pub fn reads(self, element: Element, along_k: bool) -> bool {
        self != Self::Wgmma || element != Element::F32 || along_k
    }

    /// What it asks of its tiles and its loader, on any device.
    pub(super) fn check(self, p: &Partitioning, load: Load, element: Element) -> Result<(), Refusal> {
        if self.has_fragments() {
            Refusal::unless(load != Load::Direct, "fragments are loaded from stages")?;
            Refusal::unless(p.k.planes == 1, "planes with fragments do not share cells")?;
        } else {
            Refusal::unless(!load.is_asynchronous(), "asynchronous copies feed fragments only")?;
        }
        if self.is_ptx() {
            let is_regular = p.m.tile().is_power_of_two() && p.n.tile().is_power_of_two();
            Refusal::unless(is_regular, "the sides of an `mma` tile are powers of two")?;
        }
        if self == Self::Wgmma {
            let has_groups = p.m.planes.is_multiple_of(GROUP_PLANES) && p.n.planes == 1;
            Refusal::unless(has_groups, "the planes of a `wgmma` tile lie along M, in groups of four")?;
            Refusal::unless_within("columns in a `wgmma`", p.n.tile(), 256)?;
            let sums = p.m.registers * p.n.registers * 4;
            Refusal::unless_within("sums in a unit", sums, if p.planes() > 2 * GROUP_PLANES { 64 } else { 128 })?;
            let is_rounded = element != Element::F32 || !matches!(load, Load::Async(_));
            Refusal::unless(is_rounded, "nothing would round what `cp.async` brings to a tf32 `wgmma`")?;
        }
        Ok(())
    }
}

/// Row-major sums in shared memory, through which a plane passes them to its sink.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Patch {
    pub rows: usize,
    pub columns: usize,
    pub pitch: usize,
}

impl Patch {
    /// One row of each lane's two, for as many columns as fill a line of the cache with halves. The padding puts the
    /// rows that half a plane writes on different banks.
    pub fn of_wgmma(p: &Partitioning) -> Self {
        let columns = p.n.tile().min(64);
        Self { rows: 8, columns, pitch: columns | 8 }
    }

    /// What TMA adds to an accumulator at once. It is swizzled in place of padding, and each plane fills two in turn.
    pub fn of_box(p: &Partitioning) -> Self {
        let columns = p.n.tile().min(BANK_ROW_BYTES / size_of::<f32>());
        Self { rows: 8, columns, pitch: columns }
    }

    pub fn cells(&self) -> usize {
        self.rows * self.pitch
    }
}
