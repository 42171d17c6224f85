//! Attention as the tuner sees it.

use super::self_check::{checked_plan, self_check};
use super::{AttentionFamily, cost};
use crate::signature::Signature;
use crate::tile::{Class, Cut, Executor, Hardware, Load, Path, Plan, Readback, Refusal, Space};
use crate::tune::Family;
use crate::tune::cost::{Demand, seconds};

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
        self.admits(plan, hardware)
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

    fn self_check(&self, executor: &Executor, path: Path) -> Result<Readback<()>, Refusal> {
        self_check(executor, path)
    }
}
