//! Whether a device can run a plan.

use super::{Cut, Grid, Hardware, Load, Merge, Plan, Refusal, SWIZZLE_PERIOD_BYTES, Space, StageShape};
use crate::tile::layout::Element;

/// Scratch memory may always reach this, and beyond it the size of the output.
const SCRATCH_ALLOWANCE: usize = 64 << 20;
/// Past this a kernel takes minutes to compile, and spills on every device.
const MAX_UNROLLED: usize = 1 << 13;
const MAX_STAGES: usize = 8;
/// A tensor map's box is at most this long a side.
const MAX_BOX_SIDE: usize = 256;

impl Plan {
    /// An upper bound, over the layouts of the operands.
    pub(crate) fn shared_bytes(&self, element: Element) -> usize {
        const FLAGS_AND_ALIGNMENT: usize = 512;
        let p = &self.partitioning;
        let stage = |free: Cut| {
            let [along, across] = [true, false].map(|along_k| StageShape::new(free, self, element, along_k, 1));
            let padding = if along.alignment == SWIZZLE_PERIOD_BYTES { along.alignment } else { 0 };
            self.load.stages() * along.bytes().max(across.bytes()) + padding
        };
        stage(p.m) + stage(p.n) + self.instruction.exchanged_sums(p) * size_of::<f32>() + FLAGS_AND_ALIGNMENT
    }

    /// Device memory besides the operands and the result, at most.
    pub(crate) fn scratch_bytes(&self, space: &Space) -> usize {
        let p = &self.partitioning;
        let grid = Grid::new(space, self);
        let cells = match grid.merge {
            Merge::Whole => 0,
            Merge::Atomic(_) | Merge::TmaAtomic(_) => space.cells(),
            Merge::Workspace(parts) => space.cells().saturating_mul(parts),
            Merge::StreamK(cubes) => cubes.saturating_mul(2 * p.m.tile() * p.n.tile() + 1),
        };
        cells.saturating_mul(size_of::<f32>())
    }

    /// Whether `hardware` can run this plan on `space`, whatever the strides.
    pub(crate) fn check(&self, space: &Space, element: Element, hardware: &Hardware) -> Result<(), Refusal> {
        self.check_tiles(element, hardware)?;
        self.check_grid(space, element, hardware)
    }

    /// The part of [`Self::check`] that no extent affects.
    pub(crate) fn check_tiles(&self, element: Element, hardware: &Hardware) -> Result<(), Refusal> {
        let p = &self.partitioning;
        Refusal::unless_present(hardware.elements.contains(&element), format_args!("{element} buffers"))?;
        Refusal::unless(p.width.is_power_of_two(), "the vector width is a power of two")?;
        Refusal::unless_within("elements in a vector", p.width, hardware.line(element))?;
        let unrolled = p.m.registers * p.n.registers * p.k.registers;
        Refusal::unless_within("multiplications in one step of a unit", unrolled, MAX_UNROLLED)?;
        Refusal::unless_within("units in a cube", self.units(hardware), hardware.max_units)?;

        if self.instruction.has_fragments() {
            let shape = [p.m.units, p.n.units, p.k.units];
            if hardware.fragment(self.instruction, element) != Some(shape) {
                let [m, n, k] = shape;
                return Err(Refusal::Missing(format!(
                    "{m}x{n}x{k} {} instruction for {element}",
                    self.instruction.name()
                )));
            }
        }
        self.instruction.check(p, self.load, element)?;
        if self.load != Load::Direct {
            Refusal::unless(p.k.tile().is_power_of_two(), "a staged step is a power of two")?;
            let most = if matches!(self.load, Load::Staged(_)) { 2 } else { MAX_STAGES };
            Refusal::unless_within("stages", self.load.stages(), most)?;
        }
        if let Load::Async(stages) | Load::Tma(stages) = self.load {
            Refusal::unless(stages > 1, "asynchronous copies need two stages or more")?;
        }
        if let Load::Async(_) = self.load {
            Refusal::unless_present(hardware.copy_async, "asynchronous copy")?;
        }
        if let Load::Tma(_) = self.load {
            Refusal::unless_present(hardware.tma, "tensor memory accelerator")?;
            let side = p.m.tile().max(p.n.tile()).max(p.k.tile());
            Refusal::unless_within("elements along a TMA box", side, MAX_BOX_SIDE)?;
        }
        Refusal::unless_within("bytes of shared memory", self.shared_bytes(element), hardware.shared_bytes)
    }

    /// The part of [`Self::check`] that concerns the merge and the extents.
    pub(crate) fn check_grid(&self, space: &Space, element: Element, hardware: &Hardware) -> Result<(), Refusal> {
        match self.merge {
            Merge::Atomic(0) | Merge::TmaAtomic(0) | Merge::Workspace(0) | Merge::StreamK(0) => {
                Refusal::unless(false, "a merge has a cube")?
            }
            Merge::TmaAtomic(_) => Refusal::unless(self.has_producer(), "only `wgmma` with TMA merges by TMA")?,
            Merge::Atomic(_) => Refusal::unless_present(hardware.atomic_lanes > 0, "f32 atomic add")?,
            Merge::StreamK(_) => {
                Refusal::unless_present(hardware.device_scope, "memory order between cubes")?;
                Refusal::unless(!matches!(self.load, Load::Tma(_)), "stream-K does not use TMA")?;
            }
            Merge::Whole | Merge::Workspace(_) => {}
        }
        let output = space.cells().saturating_mul(element.bytes());
        let allowed = output.max(SCRATCH_ALLOWANCE).min(hardware.max_buffer_bytes);
        Refusal::unless_within("bytes of scratch memory", self.scratch_bytes(space), allowed)?;
        Grid::new(space, self).check(hardware)
    }
}
