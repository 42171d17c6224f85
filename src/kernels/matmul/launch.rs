use std::sync::Arc;

use cubecl::prelude::*;

use super::cost;
use super::kernel::{Blueprint, tile_product};
use super::plans::ProductFamily;
use super::problem::Product;
use crate::Reason;
use crate::signature::{Notation, Signature};
use crate::tile::{
    Destination, Element, Executor, FactorsLaunch, Hardware, Instruction, Launcher, Load, OutputLaunch, Plan, Producer,
    Refusal, Rows, Sink, launch,
};
use crate::tune::{Family, Tunable};

/// A product, with a plan that its device can run.
pub struct Launch<'a> {
    launcher: Launcher<'a>,
    pub(super) product: &'a Product,
}

impl<'a> Launch<'a> {
    /// A plan serves any strides: where no tensor map describes an operand, the units fill the stages.
    pub fn new(executor: &'a Executor, product: &'a Product, mut plan: Plan) -> Result<Self, Refusal> {
        plan.check(&product.space, product.element(), &executor.hardware)?;
        if !product.exercises(&plan) {
            plan.load = Load::Staged(2);
        }
        Ok(Self { launcher: Launcher::new(executor, &product.space, plan), product })
    }

    /// What is compiled in, the widths of the operands' lines, and the types that they are stored and staged as.
    pub(super) fn specialisation(&self) -> (Blueprint, [usize; 2], [ElemType; 3]) {
        let (Product { lhs, rhs, .. }, plan) = (self.product, &self.launcher.plan);
        let Plan { partitioning, instruction, load, .. } = *plan;
        let staged = if instruction == Instruction::Matrix { lhs.element.in_fragments() } else { lhs.element.stored() };
        let blueprint =
            Blueprint { partitioning, instruction, load, units: plan.units(&self.launcher.executor.hardware) };
        let widths = [lhs.width(partitioning.m, plan), rhs.width(partitioning.n, plan)];
        (blueprint, widths, [lhs.element.stored(), rhs.element.stored(), staged])
    }
}

impl Producer for Launch<'_> {
    fn launcher(&self) -> &Launcher<'_> {
        &self.launcher
    }

    fn width(&self) -> usize {
        let p = &self.launcher.plan.partitioning;
        match self.launcher.plan.instruction {
            Instruction::Fma => p.n.run(p.width),
            Instruction::Matrix => p.n.units.min(p.width),
        }
    }

    fn launch<K: Sink>(&self, output: OutputLaunch<K>, address: AddressType) -> Result<(), Refusal> {
        let (Launcher { executor, plan, grid }, Product { lhs, rhs, space, .. }) = (&self.launcher, self.product);
        let ((blueprint, [left, right], types), p) = (self.specialisation(), &plan.partitioning);
        let address =
            executor.hardware.address_type(lhs.index_range().max(rhs.index_range()).max(space.k))?.max(address);
        let factors = FactorsLaunch::new(lhs.argument(p.m, plan, left), rhs.argument(p.n, plan, right));
        let on = (executor, grid.cubes, blueprint.units);
        // SAFETY: inputs clamp or mask each coordinate to their projection, which lies within their
        // buffer; the output drops cells past its edges; and the address type reaches every buffer.
        unsafe {
            launch!(on, tile_product::<K>(address, left, right, output, factors, grid.argument(), blueprint, types))
        };
        Ok(())
    }
}

impl Tunable for Product {
    fn signature(&self) -> Signature {
        let (element, along_k) = (self.element(), [&self.lhs, &self.rhs].map(|it| it.projection.runs_along_k()));
        Signature { operation: self.operation, notation: Notation::Matrices, element, space: self.space, along_k }
    }

    fn family(&self) -> Arc<dyn Family> {
        Arc::new(ProductFamily::AnyLoad)
    }

    fn result(&self) -> ([usize; 2], Element) {
        ([self.space.batch * self.space.m, self.space.n], self.element())
    }

    fn exercises(&self, plan: &Plan) -> bool {
        !matches!(plan.load, Load::Tma(_)) || [&self.lhs, &self.rhs].iter().all(|it| it.tensor_map_layout().is_some())
    }

    fn defers(&self, hardware: &Hardware) -> Option<Reason> {
        cost::forgoes_fragments(self.element(), hardware).then_some(Reason::MatrixInstructions)
    }

    fn run(&self, executor: &Executor, plan: Plan, result: &Rows) -> Result<(), Refusal> {
        Launch::new(executor, self, plan)?.store_rows(result, Destination::Replace)
    }
}
