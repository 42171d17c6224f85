//! A product as the tuner sees it.

use std::sync::Arc;

use super::problem::Grouping;
use super::restricted::{Restricted, Restriction};
use super::{Fp8Family, Product, ProductFamily, ProductLaunch};
use crate::signature::{Notation, Signature};
use crate::tile::{Destination, Element, Executor, Plan, Producer, Ragged, RaggedAxis, Refusal, Rows, Space};
use crate::tune::{Family, Tunable};

impl Product {
    pub(super) fn product_family(&self) -> ProductFamily {
        match &self.quantization {
            Some(it) => ProductFamily::Quantized { scheme: it.scheme, along_k: self.rhs.projection.runs_along_k() },
            None if self.operation == Self::PLAIN && !self.casts() => ProductFamily::AnyLoad,
            None => ProductFamily::Gathered,
        }
    }
}

impl Tunable for Product {
    fn signature(&self) -> Signature {
        let (element, along_k) = (self.element(), [&self.lhs, &self.rhs].map(|it| it.projection.runs_along_k()));
        let overlap = [&self.lhs, &self.rhs].map(|it| {
            let has_no_windows = self.operation == Self::PLAIN
                || self.quantization.is_some()
                || self.fp8_scales.is_some()
                || self.grouping.is_some();
            if has_no_windows { 1 } else { it.projection.overlap() }
        });
        let stored =
            if self.casts() { Notation::Cast([self.lhs.element, self.rhs.element]) } else { Notation::Matrices };
        let stored = self.fp8().map_or(stored, Notation::Fp8);
        Signature {
            operation: self.operation,
            notation: self.quantization.as_ref().map_or(stored, |it| Notation::Quantized(it.scheme)),
            element,
            space: self.planned_space(),
            along_k,
            overlap,
        }
    }

    fn family(&self) -> Arc<dyn Family> {
        if let Some(fp8) = self.fp8() {
            return Arc::new(Fp8Family { longest_step: fp8.longest_step() });
        }
        match &self.grouping {
            Some(it) => Arc::new(Restricted {
                products: self.product_family(),
                restriction: Restriction::Ragged(it.ragged.axis),
            }),
            None => Arc::new(self.product_family()),
        }
    }

    fn result(&self) -> ([usize; 2], Element) {
        ([self.space.batch * self.space.m, self.space.n], self.result)
    }

    fn exercises(&self, plan: &Plan) -> bool {
        self.suits_loader(plan)
    }

    fn additions(&self) -> usize {
        self.space.k
    }

    /// A layer that takes few rows is bound by reading its weight, which other layers have since pushed out.
    fn has_cold_operand(&self) -> bool {
        let Space { m, n, k, .. } = self.planned_space();
        m.min(n) <= 16 && m.max(n).saturating_mul(k * self.element().bytes()) >= 1 << 20
    }

    fn run(&self, executor: &Executor, plan: Plan, result: &Rows) -> Result<(), Refusal> {
        let mut whole = self.clone();
        if let Some(Grouping { ragged: Ragged { axis: RaggedAxis::Rows { fills_rest }, .. }, .. }) = &mut whole.grouping
        {
            *fills_rest = true;
        }
        ProductLaunch::new(executor, &whole, plan)?.store_rows(result, Destination::Replace)
    }
}
