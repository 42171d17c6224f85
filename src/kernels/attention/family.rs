//! The kernels of each pass, as plans. Their `m` cuts the rows that a cube holds, `k` a step of those that it streams, and `n` all
//! the features.

use super::Pass;
use crate::signature::Signature;
use crate::tile::{Chain, Class, Cut, Element, Hardware, Instruction, Load, Merge, Partitioning, Plan, QUAD, Refusal};

#[derive(Clone, Copy)]
pub struct AttentionFamily {
    pub(super) pass: Pass,
    pub(super) element: Element,
    /// The larger of the key size and the value size.
    pub(super) size: usize,
}

impl AttentionFamily {
    /// For a problem whose size is not yet known, as far as self-checks go.
    pub const ANY: Self = Self { pass: Pass::Forward, element: Element::F32, size: 1 };

    pub fn of(signature: &Signature, pass: Pass) -> Self {
        Self { pass, element: signature.element, size: signature.bucket().space.n }
    }

    pub(super) fn on_registers(&self, hardware: &Hardware) -> Vec<Plan> {
        let powers = |most: usize| (0..=most.ilog2()).map(|power| 1usize << power);
        let width = hardware.line(self.element);
        let planes = match hardware.class {
            Class::Gpu => vec![1, 4],
            Class::Cpu => vec![1],
            Class::Threads => powers(hardware.flat_units()).collect(),
        };
        let mut plans = Vec::new();
        for across in powers(hardware.shuffle_width.min(self.size.div_ceil(width))) {
            let n = Cut::new(1, across, self.size.div_ceil(across));
            for deep in powers(hardware.shuffle_width / across) {
                for (&planes, rows) in planes.iter().flat_map(|it| powers(4).map(move |rows| (it, rows))) {
                    let m = Cut::new(planes, (hardware.plane / (across * deep)).max(1), rows);
                    plans.extend(powers(8).map(|columns| Plan {
                        partitioning: Partitioning { m, n, k: Cut::new(1, deep, columns), width },
                        instruction: Instruction::Fma,
                        load: Load::Direct,
                        merge: Merge::Whole,
                    }));
                }
            }
        }
        plans
    }

    pub(super) fn on_matrices(&self, hardware: &Hardware) -> Vec<Plan> {
        let Some((instruction, [rows, across, deep])) = hardware.matrix_instruction(self.element) else {
            return Vec::new();
        };
        let (n, width) = (Cut::new(1, across, self.size.div_ceil(across)), hardware.line(self.element));
        let mut plans = Vec::new();
        for load in [Load::Staged(1), Load::Staged(2), Load::Async(2), Load::Async(3)] {
            for (planes, fragments) in [1, 2, 4, 8].into_iter().flat_map(|planes| [(planes, 1), (planes, 2)]) {
                plans.extend([16, 32, 64, 128].map(|depth: usize| {
                    let (m, k) = (Cut::new(planes, rows, fragments), Cut::new(1, deep, depth.div_ceil(deep)));
                    Plan { partitioning: Partitioning { m, n, k, width }, instruction, load, merge: Merge::Whole }
                }));
            }
        }
        plans
    }

    pub(super) fn admits(&self, plan: &Plan, hardware: &Hardware) -> Result<(), Refusal> {
        let (p, chain) = (&plan.partitioning, Chain::new(plan, self.element, hardware));
        Refusal::unless(
            p.n.planes * p.k.planes == 1 && p.n.tile() >= self.size,
            "a plane holds all features of its rows",
        )?;
        let merges = match plan.merge {
            Merge::Whole | Merge::Workspace(_) => true,
            Merge::Atomic(_) => self.pass != Pass::Forward,
            Merge::StreamK(_) | Merge::TmaAtomic(_) => false,
        };
        Refusal::unless(merges, "attention is merged through a workspace, and its gradients atomically too")?;
        let loads = match plan.instruction {
            Instruction::Fma => plan.load == Load::Direct && (p.n.units * p.k.units).is_power_of_two(),
            Instruction::Matrix => {
                let fills_quads = (p.m.units * QUAD).is_multiple_of(hardware.plane);
                fills_quads && p.m.registers == 1 && !(hardware.tf32 && self.element == Element::F32)
            }
            Instruction::Mma => true,
            Instruction::Wgmma => false,
        };
        let fits = [p.m.units, p.n.units, p.k.units].iter().all(|side| 16usize.is_multiple_of(*side));
        let steps = chain.is_direct() || (fits && p.k.tile() >= 16 && !matches!(plan.load, Load::Tma(_)));
        Refusal::unless(loads && steps, "attention has no such kernel")?;
        let traders = if chain.is_direct() { p.n.units * p.k.units } else { QUAD };
        Refusal::unless_within("units that shuffle", traders, hardware.shuffle_width)?;
        Refusal::unless_within(
            "bytes of shared memory",
            chain.shared_bytes(plan, [self.size; 2]),
            hardware.shared_bytes,
        )
    }
}
