//! The product's plans, for the kernels that take only some of them.

use super::ProductFamily;
use crate::signature::Signature;
use crate::tile::{Executor, Hardware, Load, Merge, Path, Plan, RaggedAxis, Readback, Refusal};
use crate::tune::Family;
use crate::tune::cost::Demand;

pub struct Restricted {
    pub products: ProductFamily,
    pub restriction: Restriction,
}

/// None of them takes stream-K.
#[derive(Clone, Copy, PartialEq)]
pub enum Restriction {
    Ragged(RaggedAxis),
    /// Products in one launch, which with few rows load directly into registers.
    Members {
        has_few_rows: bool,
    },
    /// Those of few rows that each cube takes in turn, and that cannot be split.
    InTurn,
}

impl Restricted {
    fn takes(&self, load: Load) -> bool {
        load == Load::Direct
            || matches!(self.restriction, Restriction::Ragged(_) | Restriction::Members { has_few_rows: false })
    }
}

impl Family for Restricted {
    fn kernels(&self, bucket: &Signature, hardware: &Hardware) -> Vec<(Plan, Demand)> {
        let mut kernels = self.products.kernels(bucket, hardware);
        kernels.retain(|it| self.takes(it.0.load));
        // However well the mean group fits a tile, uneven ones leave half a tile each.
        if matches!(self.restriction, Restriction::Ragged(RaggedAxis::Rows { .. })) && bucket.space.m > 1 {
            for (plan, demand) in &mut kernels {
                let tiles = bucket.space.m as f64 / plan.partitioning.m.tile() as f64;
                demand.doubt *= (tiles + 0.5).max(1.0) / tiles.ceil();
            }
        }
        kernels
    }

    /// A row would take a kernel for members alone, and another one in a batch.
    fn batch_invariant(&self, bucket: &Signature, hardware: &Hardware) -> Vec<(Plan, Demand)> {
        if matches!(self.restriction, Restriction::Ragged(_)) {
            self.products.batch_invariant(bucket, hardware)
        } else {
            Vec::new()
        }
    }

    fn check(&self, plan: &Plan, hardware: &Hardware) -> Result<(), Refusal> {
        self.products.check(plan, hardware)?;
        Refusal::unless(self.takes(plan.load), "a group of products of few rows loads directly into registers")?;
        let splits = self.restriction != Restriction::InTurn && !matches!(plan.merge, Merge::StreamK(_));
        Refusal::unless(splits || plan.merge == Merge::Whole, "a group of products has no such merge")
    }

    fn runs_untimed(&self, plan: &Plan) -> bool {
        self.products.runs_untimed(plan)
    }

    fn self_check(&self, executor: &Executor, path: Path) -> Result<Readback<()>, Refusal> {
        self.products.self_check(executor, path)
    }
}
