use cubecl::prelude::*;

use super::Product;
use super::kernel::{Blueprint, tile_product};
use crate::tile::{Grid, Hardware, Instruction, Load, OutputLaunch, Plan, Producer, Refusal, Sink, launch, spread};

/// A product, with a plan that its device can run.
pub struct Launch<'a> {
    client: &'a Client,
    hardware: &'a Hardware,
    pub(super) product: &'a Product,
    pub(super) plan: Plan,
    grid: Grid,
}

impl<'a> Launch<'a> {
    /// A plan serves any strides: where no tensor map describes an operand, the units fill the stages.
    pub fn new(
        client: &'a Client,
        hardware: &'a Hardware,
        product: &'a Product,
        mut plan: Plan,
    ) -> Result<Self, Refusal> {
        plan.check(&product.space, product.element(), hardware)?;
        if !product.suits(plan.load) {
            plan.load = Load::Staged(2);
        }
        Ok(Self { client, hardware, product, plan, grid: Grid::new(&product.space, &plan) })
    }

    pub(super) fn blueprint(&self) -> Blueprint {
        let Plan { partitioning, instruction, load, .. } = self.plan;
        Blueprint { partitioning, instruction, load, units: self.plan.units(self.hardware) }
    }

    /// The types that operands are stored and staged as.
    pub(super) fn types(&self) -> [ElemType; 2] {
        let element = self.product.element();
        match self.plan.instruction {
            Instruction::Fma => [element.stored(); 2],
            Instruction::Matrix => [element.stored(), element.in_fragments()],
        }
    }
}

impl Producer for Launch<'_> {
    fn client(&self) -> &Client {
        self.client
    }

    fn hardware(&self) -> &Hardware {
        self.hardware
    }

    fn grid(&self) -> &Grid {
        &self.grid
    }

    fn width(&self) -> usize {
        let p = &self.plan.partitioning;
        match self.plan.instruction {
            Instruction::Fma => p.n.run(p.width),
            Instruction::Matrix => p.n.units.min(p.width),
        }
    }

    fn launch<K: Sink>(&self, output: OutputLaunch<K>, address: AddressType) -> Result<(), Refusal> {
        let Product { lhs, rhs, space, .. } = self.product;
        let (plan, p) = (&self.plan, &self.plan.partitioning);
        let index_range = lhs.index_range().max(rhs.index_range()).max(space.k);
        let (blueprint, left, right) = (self.blueprint(), lhs.width(p.m, plan), rhs.width(p.n, plan));
        // SAFETY: inputs clamp or mask each coordinate to their projection, which lies within their
        // buffer; the output drops cells past its edges; and the address type reaches every buffer.
        unsafe {
            launch!(tile_product::<K>(
                self.client,
                spread(self.grid.cubes, self.hardware),
                CubeDim::new_1d(blueprint.units as u32),
                self.hardware.address_type(index_range)?.max(address),
                left,
                right,
                output,
                lhs.argument(p.m, plan, left),
                rhs.argument(p.n, plan, right),
                self.grid.argument(),
                blueprint,
                self.types(),
            ));
        }
        Ok(())
    }
}
