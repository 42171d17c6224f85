//! The problems that run on the product's plans, as the tuner sees them.

use cubecl::client::Client;

use super::{Tunable, cost};
use crate::kernels::convolution::{Convolution, Part};
use crate::kernels::custom::{self, Contraction};
use crate::kernels::matmul::{Launch, Product};
use crate::signature::{Family, Signature};
use crate::tile::{Class, Destination, Element, Hardware, Kernel, Plan, Refusal, Role, Rows, merge_into_rows};

/// The sums that each element of a window must feed to repay its load.
const LEAST_REUSE: usize = 4;

impl Tunable for Product {
    fn signature(&self) -> Signature {
        Signature {
            operation: self.operation,
            family: Family::Product,
            element: self.element(),
            space: self.space,
            along_k: [&self.lhs, &self.rhs].map(|it| it.projection.runs_along_k()),
        }
    }

    fn result(&self) -> ([usize; 2], Element) {
        ([self.space.batch * self.space.m, self.space.n], self.element())
    }

    fn exercises(&self, plan: &Plan) -> bool {
        self.suits(plan.load)
    }

    fn defers(&self, hardware: &Hardware) -> Option<&'static str> {
        cost::forgoes_fragments(self.element(), hardware)
            .then_some("it has matrix instructions here, which tile kernels lack where planes vary in width")
    }

    fn run(&self, client: &Client, hardware: &Hardware, plan: Plan, result: &Rows) -> Result<(), Refusal> {
        merge_into_rows(&Launch::new(client, hardware, self, plan)?, result, Destination::Replace)
    }
}

impl Tunable for Convolution {
    fn signature(&self) -> Signature {
        self.longest().signature()
    }

    fn result(&self) -> ([usize; 2], Element) {
        (self.extents(), self.longest().element())
    }

    fn exercises(&self, plan: &Plan) -> bool {
        self.longest().exercises(plan)
    }

    fn defers(&self, hardware: &Hardware) -> Option<&'static str> {
        let space = self.longest().space;
        match self.part {
            Part::WeightGradient => self.longest().defers(hardware),
            _ if hardware.class == Class::Gpu => Some("on a GPU, this pass has to win a timing first"),
            // Burn's own gradient of a grouped input is slower still.
            Part::InputGradient if space.batch > 1 => None,
            _ => (space.n < LEAST_REUSE).then_some("so few channels do not repay gathering the windows"),
        }
    }

    fn run(&self, client: &Client, hardware: &Hardware, plan: Plan, result: &Rows) -> Result<(), Refusal> {
        Convolution::run(self, client, hardware, plan, result, None)
    }
}

impl<U: Kernel> Tunable for Contraction<U> {
    fn signature(&self) -> Signature {
        let along_k = [Role::Rows, Role::Columns].map(|wanted| {
            let mut operands = self.operands.iter().zip(self.roles);
            operands.find(|(_, role)| **role == wanted).is_none_or(|(it, _)| it.projection.runs_along_k())
        });
        Signature { operation: self.name, family: Family::Custom, element: self.result().1, space: self.space, along_k }
    }

    fn result(&self) -> ([usize; 2], Element) {
        ([self.space.m, self.space.n], self.operands[0].element)
    }

    fn run(&self, client: &Client, hardware: &Hardware, plan: Plan, result: &Rows) -> Result<(), Refusal> {
        merge_into_rows(&custom::Launch::new(client, hardware, self, plan)?, result, Destination::Replace)
    }
}
