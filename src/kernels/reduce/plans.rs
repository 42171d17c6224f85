//! The plans of a row reduction.

use super::{RowFamily, Work, cost};
use crate::signature::Signature;
use crate::tile::{Class, Cut, Hardware, Instruction, Load, Merge, Partitioning, Plan, Refusal, STEPS_BY_POSITION};
use crate::tune::Family;
use crate::tune::cost::Demand;

impl Family for RowFamily {
    fn kernels(&self, bucket: &Signature, hardware: &Hardware) -> Vec<(Plan, Demand)> {
        let (line, plane) = (hardware.line(bucket.element), hardware.plane);
        // Units in a cube, and the lines that each may take in a step.
        let sizes: &[(usize, &[usize])] = match (hardware.class, self.work) {
            (Class::Gpu, _) => &[(128, &[1, 2, 4]), (256, &[1, 2, 4])],
            (Class::Threads, _) => &[(hardware.flat_units(), &[2, 4, 8])],
            (_, Work::Read | Work::LightlyTraced) => &[(plane, &[1, 2, 4, 8]), (1, &[4, 8, 16])],
            _ => &[(plane, &[1, 2, 4])],
        };
        let mut plans = Vec::new();
        for &(units, lines) in sizes {
            for workers in (0..=units.ilog2()).map(|power| 1 << power) {
                plans
                    .extend(lines.iter().map(|&lines| plan(bucket, hardware, [units / workers, workers], lines, line)));
            }
        }
        plans.retain(|plan| plan.check_tiles(bucket.element, hardware).is_ok());
        plans.into_iter().map(|plan| (plan, cost::step(self, bucket, &plan, hardware))).collect()
    }

    /// One plan for every length, which runs [by position](crate::tile::RowReduction::by_position). Lines are single
    /// elements, so that alignment has no say either.
    fn batch_invariant(&self, bucket: &Signature, hardware: &Hardware) -> Vec<(Plan, Demand)> {
        const LINES: usize = 8;
        let units = match hardware.class {
            Class::Gpu => 256,
            Class::Cpu => hardware.plane,
            Class::Threads => hardware.flat_units(),
        };
        let workers = hardware.plane.min(units);
        let splits = bucket.space.k.div_ceil(workers * LINES * STEPS_BY_POSITION);
        let kernel = plan(bucket, hardware, [units / workers, workers], LINES, 1);
        let merge = if splits > 1 { Merge::Workspace(splits) } else { Merge::Whole };
        vec![(kernel.with_merge(merge), cost::step(self, bucket, &kernel, hardware))]
    }

    fn check(&self, plan: &Plan, hardware: &Hardware) -> Result<(), Refusal> {
        plan.check_reduction(self.combiner, hardware)?;
        Refusal::unless(self.adds || !matches!(plan.merge, Merge::Atomic(_)), "only a plain sum is merged atomically")
    }

    fn runs_untimed(&self, plan: &Plan) -> bool {
        plan.load == Load::Direct && matches!(plan.merge, Merge::Whole | Merge::Atomic(_) | Merge::Workspace(_))
    }
}

/// A plane's units go first to the axis that memory runs along.
fn plan(bucket: &Signature, hardware: &Hardware, [rows, workers]: [usize; 2], lines: usize, width: usize) -> Plan {
    let along_k = bucket.along_k[0];
    let (inner, outer) = if along_k { (workers, rows) } else { (rows, workers) };
    let inner_units = inner.min(hardware.plane);
    let outer_units = outer.min(hardware.plane / inner_units);
    let cut = |count: usize, units: usize, registers| Cut::new(count / units, units, registers);
    let (n, k) = match along_k {
        true => (cut(outer, outer_units, 1), cut(inner, inner_units, lines * width)),
        false => (cut(inner, inner_units, width), cut(outer, outer_units, lines)),
    };
    let partitioning = Partitioning { m: Cut::new(1, 1, 1), n, k, width };
    Plan { partitioning, instruction: Instruction::Fma, load: Load::Direct, merge: Merge::Whole }
}
