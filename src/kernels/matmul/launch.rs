use cubecl::prelude::*;

use super::cost::{self, Access};
use super::fp8::tile_fp8_product;
use super::kernel::{Blueprint, tile_product, tile_quantized_product};
use super::problem::Product;
use crate::tile::{
    Class, Executor, FactorsLaunch, Hardware, Instruction, LANES, Launcher, Load, Merge, Operand, OutputLaunch, Plan,
    Planes, Producer, QuantizedFactorsLaunch, Refusal, Ring, Sink, launch,
};
use crate::tune::Tunable;

/// A product, with a plan that its device can run.
pub struct ProductLaunch<'a> {
    launcher: Launcher<'a>,
    product: &'a Product,
    /// The plan as these operands can take it. Its step may be a fraction of the grid's, so that splits end at the same
    /// terms, and the bits are the same, however the operands are aligned.
    pub(super) kernel: Plan,
    /// Elements in a line of each operand, and at most in one of the result.
    pub(super) widths: [usize; 3],
}

impl<'a> ProductLaunch<'a> {
    /// A plan serves any strides: where its loader cannot read an operand, register prefetch does.
    pub fn new(executor: &'a Executor, product: &'a Product, plan: Plan) -> Result<Self, Refusal> {
        plan.check(&product.planned_space(), product.element(), &executor.hardware)?;
        let is_read = |it: &Operand| plan.instruction.reads(product.element(), it.projection.runs_along_k());
        Refusal::unless(is_read(&product.lhs) && is_read(&product.rhs), "a tf32 `wgmma` reads operands along K only")?;
        if product.fp8_scales.is_some() {
            product.family().check(&plan, &executor.hardware)?;
        }
        let mut kernel = plan;
        if !product.suits_loader(&plan) {
            kernel.load = Load::FALLBACK;
        }
        // Narrow lines take more registers than the plan was sized for. A producer loads no lines, and walks the grid's steps.
        while kernel.instruction.is_ptx()
            && !kernel.has_producer()
            && kernel.partitioning.k.registers > 1
            && product.quantization.is_none()
            && !cost::fits_registers(&kernel, product.element(), product.accesses(&kernel), product.fp8())
        {
            kernel.partitioning.k.registers /= 2;
        }
        let widths = product.compiled_widths(&kernel, executor.hardware.class);
        if let Some(quantization) = &product.quantization {
            product.family().check(&plan, &executor.hardware)?;
            if plan.load == Load::Direct {
                kernel.partitioning.width = quantization.scheme.per_line().max(plan.partitioning.width);
            }
        }
        let launcher = match &product.grouping {
            Some(it) => Launcher::ragged(executor, &product.space, plan, &it.ragged, product.planned_space().k)?,
            None => Launcher::new(executor, &product.space, plan),
        };
        Ok(Self { launcher, product, kernel, widths })
    }

    pub(super) fn blueprint(&self) -> Blueprint {
        let (plan @ Plan { partitioning, instruction, .. }, hardware) = (self.kernel, &self.launcher.executor.hardware);
        let (ring, planes) = (Ring::of(&plan, hardware), Planes::of(hardware));
        Blueprint { partitioning, instruction, ring, planes, has_producer: plan.has_producer() }
    }

    /// The operands of `product`, whose lines are like those of this launch's own.
    pub(super) fn factors<A: Numeric, B: Numeric, S: Numeric, L: Size, R: Size>(
        &self,
        Product { lhs, rhs, .. }: &Product,
    ) -> FactorsLaunch<A, B, S, L, R> {
        let (plan, hardware, [left, right, _]) = (&self.kernel, &self.launcher.executor.hardware, self.widths);
        let p = &plan.partitioning;
        FactorsLaunch::new(lhs.argument(p.m, plan, left, hardware), rhs.argument(p.n, plan, right, hardware))
    }

    /// The same, if it is quantized.
    pub(super) fn quantized_factors<A: Numeric, S: Numeric, L: Size>(
        &self,
        product @ Product { lhs, rhs, quantization, .. }: &Product,
    ) -> Option<QuantizedFactorsLaunch<A, S, L>> {
        let (plan, hardware, [left, right, _]) = (&self.kernel, &self.launcher.executor.hardware, self.widths);
        let shape = rhs.stage_shape(rhs.projection.runs_along_k(), plan.partitioning.n, plan, right, hardware);
        let codes = quantization.as_ref()?.argument(rhs, product.codes_in_line(plan)?, shape, hardware);
        Some(QuantizedFactorsLaunch::new(lhs.argument(plan.partitioning.m, plan, left, hardware), codes))
    }

    /// The types that the operands are stored and staged as.
    pub(super) fn types(&self) -> [ElemType; 3] {
        let (element, hardware) = (self.product.element(), &self.launcher.executor.hardware);
        let as_tf32 = self.kernel.instruction == Instruction::Matrix && hardware.tf32;
        let staged = if as_tf32 { element.in_fragments() } else { element.stored() };
        [self.product.lhs.element.stored(), self.product.rhs.element.stored(), staged]
    }
}

impl Product {
    /// The buffers that a kernel reads it from, at most.
    pub fn bindings(&self, hardware: &Hardware) -> usize {
        let quantized = self.quantization.iter().chain(self.fp8_scales.iter().flat_map(|it| it.iter()));
        let scales: usize = quantized.map(|it| 1 + it.global.iter().chain(&it.high).count()).sum();
        self.lhs.bindings(hardware) + self.rhs.bindings(hardware) + scales + self.grouping.iter().len()
    }

    pub(super) fn index_range(&self) -> usize {
        self.lhs.index_range().max(self.rhs.index_range()).max(self.space.k)
    }

    pub(super) fn suits_loader(&self, plan: &Plan) -> bool {
        match plan.load {
            Load::Direct | Load::Staged(_) => true,
            _ if !plan.instruction.is_ptx() || self.lhs.cast.is_some() => false,
            Load::Async(_) => {
                self.widths(plan).iter().all(|width| plan.load.copies_lines_of(width * self.element().bytes()))
            }
            Load::Tma(_) => [&self.lhs, &self.rhs].iter().all(|it| it.tensor_map_layout().is_some()),
        }
    }

    fn accesses(&self, plan: &Plan) -> [Access; 2] {
        let (projections, widths) = ([&self.lhs.projection, &self.rhs.projection], self.widths(plan));
        [0, 1].map(|nth| Access {
            along_k: projections[nth].runs_along_k(),
            width: widths[nth],
            borders: projections[nth].borders.len(),
            codes: None,
            cast_from: [&self.lhs, &self.rhs][nth].cast.map(|_| [&self.lhs, &self.rhs][nth].element),
        })
    }

    /// Each mix of widths is a kernel of its own. A CPU gains little from any, and takes seconds to compile it. So
    /// there all lines are single elements if an operand's are not whole, and the result's if its own are not.
    fn compiled_widths(&self, plan: &Plan, class: Class) -> [usize; 3] {
        let (p, [left, right]) = (&plan.partitioning, self.widths(plan));
        let result = plan.instruction.result_width(p);
        match class {
            Class::Gpu | Class::Threads => [left, right, result],
            _ if plan.instruction != Instruction::Fma || self.operation != Self::PLAIN => [left, right, result],
            _ if left < self.lhs.owned(p.m, plan) || right < self.rhs.owned(p.n, plan) => [1; 3],
            _ => [left, right, if self.space.n.is_multiple_of(result) { result } else { 1 }],
        }
    }

    /// Elements in a line of each operand.
    fn widths(&self, plan: &Plan) -> [usize; 2] {
        let (p, right) = (&plan.partitioning, self.codes_in_line(plan));
        let right = right.map_or_else(|| self.rhs.width(p.n, plan), |codes| codes.min(self.rhs.owned(p.n, plan)));
        [self.lhs.width(p.m, plan), right]
    }

    /// In one load of a quantized operand. A stage's are few enough that every unit has one to load.
    fn codes_in_line(&self, plan: &Plan) -> Option<usize> {
        let (quantization, p) = (self.quantization.as_ref()?, &plan.partitioning);
        let packed = if self.rhs.projection.runs_along_k() { p.k } else { p.n };
        let each = (p.n.tile() * p.k.tile() / (p.planes() * LANES)).max(quantization.scheme.per_word());
        let most = if plan.load == Load::Direct { packed.registers } else { packed.tile() | each.next_power_of_two() };
        Some(quantization.line(&self.rhs, most))
    }
}

impl Producer for ProductLaunch<'_> {
    fn launcher(&self) -> &Launcher<'_> {
        &self.launcher
    }

    fn width(&self) -> usize {
        self.widths[2]
    }

    fn bindings(&self) -> usize {
        self.product.bindings(&self.launcher.executor.hardware)
    }

    fn adds_boxes(&self) -> bool {
        matches!(self.kernel.merge, Merge::TmaAtomic(_)) && self.kernel.has_producer()
    }

    fn launch<K: Sink>(&self, output: OutputLaunch<K>, address: AddressType) -> Result<(), Refusal> {
        let Launcher { executor, grid, .. } = &self.launcher;
        let (blueprint, hardware) = (self.blueprint(), &executor.hardware);
        let address = hardware.address_type(self.product.index_range())?.max(address);
        let ([left, right, _], types) = (self.widths, self.types());
        let at_once =
            || hardware.processors * cost::resident(&self.kernel, self.product.element(), self.product.fp8(), hardware);
        let cubes = if blueprint.has_producer { grid.cubes.min(at_once()) } else { grid.cubes };
        let on = (executor, cubes, blueprint.ring.units);
        let schedule = self.launcher.schedule();
        // SAFETY: inputs clamp or mask each coordinate to their projection, which lies within their
        // buffer; the output drops cells past its edges; and the address type reaches every buffer.
        unsafe {
            if let Some(factors) = self.quantized_factors(self.product) {
                let types = [types[0], types[2]];
                launch!(
                    on,
                    tile_quantized_product::<K>(address, left, right, output, factors, schedule, blueprint, types)
                );
            } else if let Some(scales) = self.product.scales_argument(hardware) {
                let factors = self.factors(self.product);
                launch!(on, tile_fp8_product::<K>(address, left, right, output, factors, scales, schedule, blueprint));
            } else {
                let factors = self.factors(self.product);
                launch!(on, tile_product::<K>(address, left, right, output, factors, schedule, blueprint, types));
            }
        }
        Ok(())
    }
}
