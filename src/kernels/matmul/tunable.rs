//! A product as the tuner sees it.

use std::sync::Arc;

use super::{Launch, Product, ProductFamily};
use crate::signature::{Notation, Signature};
use crate::tile::{Destination, Element, Executor, Plan, Producer, Refusal, Rows};
use crate::tune::{Family, Tunable};

impl Tunable for Product {
    fn signature(&self) -> Signature {
        let (element, along_k) = (self.element(), [&self.lhs, &self.rhs].map(|it| it.projection.runs_along_k()));
        Signature { operation: self.operation, notation: Notation::Matrices, element, space: self.space, along_k }
    }

    fn family(&self) -> Arc<dyn Family> {
        Arc::new(if self.operation == Self::PLAIN { ProductFamily::AnyLoad } else { ProductFamily::Gathered })
    }

    fn result(&self) -> ([usize; 2], Element) {
        ([self.space.batch * self.space.m, self.space.n], self.element())
    }

    fn exercises(&self, plan: &Plan) -> bool {
        self.suits_loader(plan)
    }

    fn run(&self, executor: &Executor, plan: Plan, result: &Rows) -> Result<(), Refusal> {
        Launch::new(executor, self, plan)?.store_rows(result, Destination::Replace)
    }
}
