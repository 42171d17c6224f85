//! A user's arithmetic in the product's schedule.

use std::marker::PhantomData;
use std::sync::Arc;

use cubecl::prelude::*;

use super::matmul::ProductFamily;
use crate::signature::{Notation, Signature};
use crate::tile::{
    CustomInputs, CustomInputsLaunch, Destination, Element, Executor, Kernel, Launcher, Operand, Output, OutputLaunch,
    Partitioning, Plan, Producer, ProductTile, Refusal, RegisterTile, Role, Rows, Schedule, Sink, Space,
    direct_mainloop, launch,
};
use crate::tune::{Family, Tunable};

/// Sums over `k` of terms that `U` makes from its operands. The result is row-major `[m, n]`.
pub struct Contraction<U> {
    pub name: &'static str,
    pub roles: &'static [Role],
    pub operands: Vec<Operand>,
    pub space: Space,
    pub kernel: PhantomData<U>,
}

impl<U: Kernel> Tunable for Contraction<U> {
    fn signature(&self) -> Signature {
        let along_k = [Role::Rows, Role::Columns].map(|wanted| {
            let mut operands = self.operands.iter().zip(self.roles);
            operands.find(|(_, role)| **role == wanted).is_none_or(|(it, _)| it.projection.runs_along_k())
        });
        let (operation, element) = (self.name, self.operands[0].element);
        Signature { operation, notation: Notation::Matrices, element, space: self.space, along_k, overlap: [1; 2] }
    }

    fn family(&self) -> Arc<dyn Family> {
        Arc::new(ProductFamily::DirectOnly)
    }

    fn result(&self) -> ([usize; 2], Element) {
        ([self.space.m, self.space.n], self.operands[0].element)
    }

    fn run(&self, executor: &Executor, plan: Plan, result: &Rows) -> Result<(), Refusal> {
        ProductFamily::DirectOnly.check(&plan, &executor.hardware)?;
        plan.check(&self.space, result.element, &executor.hardware)?;
        ContractionLaunch(Launcher::new(executor, &self.space, plan), self).store_rows(result, Destination::Replace)
    }
}

struct ContractionLaunch<'a, U>(Launcher<'a>, &'a Contraction<U>);

impl<U: Kernel> Producer for ContractionLaunch<'_, U> {
    fn launcher(&self) -> &Launcher<'_> {
        &self.0
    }

    fn width(&self) -> usize {
        self.0.plan.partitioning.n.run(self.0.plan.partitioning.width)
    }

    fn bindings(&self) -> usize {
        self.1.operands.iter().map(|it| it.bindings(&self.0.executor.hardware)).sum()
    }

    fn launch<K: Sink>(&self, output: OutputLaunch<K>, address: AddressType) -> Result<(), Refusal> {
        let Self(Launcher { executor, plan, grid, .. }, Contraction { roles, operands, space, .. }) = self;
        let (p, element, units) = (plan.partitioning, operands[0].element.stored(), plan.units(&executor.hardware));
        let cuts = || operands.iter().zip(roles.iter().map(|role| role.cut(&p)));
        let width = cuts().map(|(operand, cut)| operand.width(cut, plan)).fold(p.width, usize::min);
        let address =
            executor.hardware.address_type(operands.iter().map(Operand::len).fold(space.k, usize::max))?.max(address);
        let inputs = cuts().map(|(operand, cut)| operand.argument(cut, plan, width, &executor.hardware)).collect();
        let inputs = CustomInputsLaunch::new(inputs, roles.to_vec());
        let on = (executor, grid.cubes, units);
        // SAFETY: inputs clamp or mask each coordinate to their projection, which lies within their buffer;
        // the output drops cells past its edges; and the address type reaches every buffer. `U` is given no buffer,
        // and a checked launch checks nothing else.
        unsafe { launch!(on, tile_custom::<U, K>(address, width, output, inputs, grid.argument(), p, element)) };
        Ok(())
    }
}

#[cube(launch, launch_unchecked, address_type = "dynamic")]
fn tile_custom<U: Kernel, K: Sink, E: Numeric, V: Size>(
    output: &mut Output<K>,
    inputs: &CustomInputs<E, V>,
    schedule: &Schedule,
    #[comptime] p: Partitioning,
    #[define(E)] _type: ElemType,
) {
    if CUBE_POS >= schedule.cubes {
        terminate!();
    }
    for nth in 0..schedule.jobs() {
        let job = schedule.job(nth);
        let mut tile = RegisterTile::zeroed(p);
        direct_mainloop::<CustomInputs<E, V>, U>(&mut tile, inputs, &job);
        RegisterTile::store::<K>(&mut tile, output, &job);
        output.close(schedule, &job);
    }
}

#[cfg(test)]
mod tests;
