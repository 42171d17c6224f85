//! The plans of each pass. Their `m` cuts the rows that a cube holds, `k` a step of those that it streams, and `n` all
//! the features.

use super::self_check::{checked_plan, self_check};
use super::{Pass, cost};
use crate::signature::Signature;
use crate::tile::{
    Chain, Class, Cut, Element, Executor, Hardware, Instruction, Load, Merge, Partitioning, Path, Plan, QUAD, Refusal,
    Space,
};
use crate::tune::Family;
use crate::tune::cost::{Demand, seconds};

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

    fn on_registers(&self, hardware: &Hardware) -> Vec<Plan> {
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
        let (n, width) =
            (Cut::new(1, across, self.size.div_ceil(across)), hardware.line_for(instruction, self.element));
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
}

impl Family for AttentionFamily {
    fn kernels(&self, bucket: &Signature, hardware: &Hardware) -> Vec<(Plan, Demand)> {
        let mut plans = [self.on_registers(hardware), self.on_matrices(hardware)].concat();
        plans.retain(|plan| {
            let Cut { planes, registers, .. } = plan.partitioning.m;
            let is_needed = planes * registers == 1 || plan.partitioning.m.tile() < 2 * bucket.space.m;
            is_needed && plan.check_tiles(self.element, hardware).and_then(|()| self.check(plan, hardware)).is_ok()
        });
        cost::affordable(self, plans, hardware)
    }

    /// The best kernel for one long problem, whatever this one's extents. Steps then end at the same keys for every row,
    /// and since a hidden key adds exactly zero, not even the length of the padding has a say.
    fn batch_invariant(&self, bucket: &Signature, hardware: &Hardware) -> Vec<(Plan, Demand)> {
        let usual = Signature { space: Space { batch: 64, m: 1024, k: 1024, ..bucket.space }, ..*bucket };
        let mut kernels = self.kernels(&usual, hardware);
        // Longer direct steps would take an edge in other steps than the rest.
        kernels.retain(|(plan, _)| plan.load != Load::Direct || plan.partitioning.k.registers == 1);
        let time = |(plan, demand): &(Plan, Demand)| seconds(&usual, plan, demand, hardware);
        kernels.into_iter().min_by(|a, b| time(a).total_cmp(&time(b))).into_iter().collect()
    }

    fn check(&self, plan: &Plan, hardware: &Hardware) -> Result<(), Refusal> {
        let (p, chain) = (&plan.partitioning, Chain::new(plan, self.element, hardware));
        Refusal::unless(
            p.n.planes * p.k.planes == 1 && p.n.tile() >= self.size,
            "a plane holds all features of its rows",
        )?;
        let merges = match plan.merge {
            Merge::Whole | Merge::Workspace(_) => true,
            Merge::Atomic(_) => self.pass != Pass::Forward,
            Merge::StreamK(_) => false,
        };
        Refusal::unless(merges, "attention is merged through a workspace, and its gradients atomically too")?;
        let loads = match plan.instruction {
            Instruction::Fma => plan.load == Load::Direct && (p.n.units * p.k.units).is_power_of_two(),
            Instruction::Matrix => {
                let fills_quads = (p.m.units * QUAD).is_multiple_of(hardware.plane);
                fills_quads && p.m.registers == 1 && !(hardware.tf32 && self.element == Element::F32)
            }
            Instruction::Mma => true,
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

    fn runs_untimed(&self, plan: &Plan) -> bool {
        matches!(plan.load, Load::Direct | Load::Staged(_) | Load::Async(_))
    }

    fn checked_as(&self) -> &'static str {
        "attention "
    }

    fn paths(&self, hardware: &Hardware) -> Vec<Path> {
        // A CPU only emulates matrix instructions, so it picks none.
        let paths = hardware.paths().into_iter().filter(|_| hardware.class == Class::Gpu);
        let taken = paths.filter(|path| checked_plan(*path, hardware).is_some());
        taken.map(|path| Path { kernel: self.checked_as(), ..path }).collect()
    }

    fn self_check(&self, executor: &Executor, path: Path) -> Result<(), Refusal> {
        self_check(executor, path)
    }
}
