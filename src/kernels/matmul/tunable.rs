//! A product as the tuner sees it.

use std::sync::Arc;

use super::{Launch, Product, ProductFamily};
use crate::signature::{Notation, Signature};
use crate::tile::{Destination, Element, Executor, Plan, Producer, Refusal, Rows, Space};
use crate::tune::{Family, Tunable};

impl Product {
    pub(super) fn product_family(&self) -> ProductFamily {
        match &self.quantization {
            Some(it) => ProductFamily::Quantized { scheme: it.scheme, along_k: self.rhs.projection.runs_along_k() },
            None if self.operation == Self::PLAIN => ProductFamily::AnyLoad,
            None => ProductFamily::Gathered,
        }
    }
}

impl Tunable for Product {
    fn signature(&self) -> Signature {
        let (element, along_k) = (self.element(), [&self.lhs, &self.rhs].map(|it| it.projection.runs_along_k()));
        let overlap = [&self.lhs, &self.rhs].map(|it| {
            if self.operation == Self::PLAIN || self.quantization.is_some() { 1 } else { it.projection.overlap() }
        });
        Signature {
            operation: self.operation,
            notation: self.quantization.as_ref().map_or(Notation::Matrices, |it| Notation::Quantized(it.scheme)),
            element,
            space: self.space,
            along_k,
            overlap,
        }
    }

    fn family(&self) -> Arc<dyn Family> {
        Arc::new(self.product_family())
    }

    fn result(&self) -> ([usize; 2], Element) {
        ([self.space.batch * self.space.m, self.space.n], self.element())
    }

    fn exercises(&self, plan: &Plan) -> bool {
        self.suits_loader(plan)
    }

    /// A layer that takes few rows is bound by reading its weight, which other layers have since pushed out.
    fn has_cold_operand(&self) -> bool {
        let Space { m, n, k, .. } = self.space;
        m.min(n) <= 16 && m.max(n).saturating_mul(k * self.element().bytes()) >= 1 << 20
    }

    fn run(&self, executor: &Executor, plan: Plan, result: &Rows) -> Result<(), Refusal> {
        Launch::new(executor, self, plan)?.store_rows(result, Destination::Replace)
    }
}
