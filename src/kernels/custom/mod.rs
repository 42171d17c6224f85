//! A user's arithmetic in the product's schedule.

use std::marker::PhantomData;

use cubecl::prelude::*;

use crate::tile::{
    Grid, Hardware, Input, Instruction, Kernel, Load, Operand, Output, OutputLaunch, Partitioning, Plan, Producer,
    Refusal, Role, Schedule, Sink, Space, cube_index, custom_mainloop, launch, spread,
};

/// Sums over `k` of terms that `U` makes from its operands. The result is row-major `[m, n]`.
pub struct Contraction<U> {
    pub name: &'static str,
    pub roles: &'static [Role],
    pub operands: Vec<Operand>,
    pub space: Space,
    pub kernel: PhantomData<U>,
}

/// What a custom kernel asks of a plan beyond [`Plan::check`].
pub fn check_plan(plan: &Plan) -> Result<(), Refusal> {
    let is_direct = plan.instruction == Instruction::Fma && plan.load == Load::Direct;
    Refusal::unless(is_direct, "a custom kernel loads directly into registers")
}

/// A contraction, with a plan that its device can run.
pub struct Launch<'a, U> {
    client: &'a Client,
    hardware: &'a Hardware,
    problem: &'a Contraction<U>,
    plan: Plan,
    grid: Grid,
}

impl<'a, U> Launch<'a, U> {
    pub fn new(
        client: &'a Client,
        hardware: &'a Hardware,
        problem: &'a Contraction<U>,
        plan: Plan,
    ) -> Result<Self, Refusal> {
        check_plan(&plan)?;
        plan.check(&problem.space, problem.operands[0].element, hardware)?;
        Ok(Self { client, hardware, problem, plan, grid: Grid::new(&problem.space, &plan) })
    }
}

impl<U: Kernel> Producer for Launch<'_, U> {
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
        self.plan.partitioning.n.run(self.plan.partitioning.width)
    }

    fn launch<K: Sink>(&self, output: OutputLaunch<K>, address: AddressType) -> Result<(), Refusal> {
        let Contraction { roles, operands, space, .. } = self.problem;
        let (plan, p) = (&self.plan, self.plan.partitioning);
        let cuts = || operands.iter().zip(roles.iter().map(|role| role.cut(&p)));
        let width = cuts().map(|(operand, cut)| operand.width(cut, plan)).fold(p.width, usize::min);
        let index_range = operands.iter().map(Operand::len).fold(space.k, usize::max);
        // SAFETY: inputs clamp or mask each coordinate to their projection, which lies within their buffer;
        // the output drops cells past its edges; and the address type reaches every buffer. `U` is given no buffer,
        // and a checked launch checks nothing else.
        unsafe {
            launch!(tile_custom::<U, K>(
                self.client,
                spread(self.grid.cubes, self.hardware),
                CubeDim::new_1d(plan.units(self.hardware) as u32),
                self.hardware.address_type(index_range)?.max(address),
                width,
                output,
                cuts().map(|(operand, cut)| operand.argument(cut, plan, width)).collect(),
                self.grid.argument(),
                space.k,
                roles.to_vec(),
                p,
                operands[0].element.stored(),
            ));
        }
        Ok(())
    }
}

#[cube(launch, launch_unchecked, address_type = "dynamic")]
fn tile_custom<U: Kernel, K: Sink, E: Numeric, V: Size>(
    output: &mut Output<K>,
    inputs: &Sequence<Input<E, E, V>>,
    schedule: &Schedule,
    terms: usize,
    #[comptime] roles: Vec<Role>,
    #[comptime] p: Partitioning,
    #[define(E)] _type: ElemType,
) {
    if cube_index() >= schedule.cubes {
        terminate!();
    }
    for nth in 0..schedule.jobs() {
        let job = schedule.job(nth);
        let mut tile = custom_mainloop::<U, E, V>(inputs, &job, terms, comptime![roles.as_slice()], p);
        tile.store::<K>(output, &job);
        output.close(schedule, &job);
    }
}

#[cfg(test)]
mod tests;
