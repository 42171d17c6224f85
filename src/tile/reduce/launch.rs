//! The launches of a row reduction, for each merge.

use cubecl::prelude::*;

use super::{
    Blueprint, Combiner, Finish, LayoutLaunch, Marks, Parts, PartsLaunch, Pass, ToParts, ToPartsLaunch, ToSink,
    ToSinkLaunch, tile_reduce,
};
use crate::tile::epilogue::{Sink, SinkArg};
use crate::tile::layout::{Accumulator, Element, Projection, Rows, launch};
use crate::tile::pipeline::Operand;
use crate::tile::plan::{Cut, Hardware, Instruction, Load, Merge, Partitioning, Plan, Refusal, Space};
use crate::tile::split_k::{Grid, spread};

/// A row reduction's problem.
#[derive(Clone, Debug)]
pub struct RowReduction {
    pub combiner: Combiner,
    /// The type of every [`View`](super::View) and [`Dense`](super::Dense).
    pub element: Element,
    /// Where [`Spot::line`](super::Spot::line) counts: in a dense result, or in a source that has no strides.
    pub layout: Projection,
    /// Whether lines run along `k`, or across rows.
    pub along_k: bool,
    /// The widest line that all operands allow.
    pub width: usize,
    /// Elements in the longest buffer.
    pub index_range: usize,
}

impl RowReduction {
    pub fn new(combiner: Combiner, element: Element, layout: Projection, along_k: bool) -> Self {
        let (rows, terms) = (layout.free.extent(), layout.k.extent());
        let index_range =
            if rows == 0 || terms == 0 { rows } else { layout.span().saturating_add(1).max(rows).max(terms) };
        let width = layout.whole_lines(along_k, 16 / element.bytes());
        Self { combiner, element, layout, along_k, width, index_range }
    }

    /// Narrows the lines until these operands can be read in them.
    pub fn reading<'a>(mut self, operands: impl IntoIterator<Item = &'a Operand>) -> Self {
        for operand in operands {
            self.width = operand.whole_lines(self.along_k, self.width);
            self.index_range = self.index_range.max(operand.len());
        }
        self
    }

    pub fn space(&self) -> Space {
        Space { batch: 1, m: 1, n: self.layout.free.extent(), k: self.layout.k.extent() }
    }
}

/// What a reduction does with a partial state besides writing its first value.
#[derive(Default)]
pub struct Totals {
    /// Whether values are divided by the number of terms.
    pub mean: bool,
    /// Cells from a row's first value to its second.
    pub value_step: usize,
    pub marks: Option<Marks>,
}

/// A row reduction, with a plan that its device can run.
pub struct ReductionLaunch<'a> {
    pub client: &'a Client,
    pub hardware: &'a Hardware,
    pub reduction: &'a RowReduction,
    plan: Plan,
    grid: Grid,
}

impl<'a> ReductionLaunch<'a> {
    /// A plan serves any strides: its lines narrow to what the operands allow.
    pub fn new(
        client: &'a Client,
        hardware: &'a Hardware,
        reduction: &'a RowReduction,
        plan: Plan,
    ) -> Result<Self, Refusal> {
        let (p, space) = (plan.partitioning, reduction.space());
        plan.check(&space, reduction.element, hardware)?;
        plan.check_reduction(reduction.combiner, hardware)?;
        let width = p.width.min(reduction.width);
        let (rows, depth) = if reduction.along_k { (1, width) } else { (width, 1) };
        let n = Cut { registers: rows, ..p.n };
        // A unit takes as many terms in a step however narrow its lines are.
        let k = Cut { registers: (p.k.registers * p.n.registers).div_ceil(rows).next_multiple_of(depth), ..p.k };
        let plan = Plan { partitioning: Partitioning { n, k, width, ..p }, ..plan };
        let grid = Grid::new(&space, &plan);
        grid.check(hardware)?;
        Ok(Self { client, hardware, reduction, plan, grid })
    }

    /// The widest line that a sink may take.
    pub fn sink_width(&self) -> usize {
        self.plan.partitioning.n.registers
    }

    /// Reduces into a tensor. An f32 tensor is its own accumulator, which saves a pass.
    pub fn reduce_into_rows<T: Pass>(&self, terms: T::RuntimeArg, rows: &Rows, totals: Totals) -> Result<(), Refusal> {
        if matches!(self.grid.merge, Merge::Atomic(_)) && rows.element == Element::F32 && !totals.mean {
            let accumulator = Accumulator::zeroed(self.client, self.hardware, rows.clone())?;
            return self.write::<T, _>(terms, None, accumulator.into_sink(self.sink_width(), self.hardware)?, totals);
        }
        self.reduce::<T, _>(terms, rows.store(false, self.sink_width(), self.hardware)?, totals)
    }

    /// Reduces so that `sink` gets each finished value exactly once.
    pub fn reduce<T: Pass, K: Sink>(
        &self,
        terms: T::RuntimeArg,
        sink: SinkArg<K>,
        totals: Totals,
    ) -> Result<(), Refusal> {
        let rows = self.grid.space.n;
        let parts = match self.grid.merge {
            _ if self.grid.space.k == 0 => self.parts(&self.workspace(0), 0),
            Merge::Atomic(_) => {
                let sums = self.workspace(1);
                self.reduce_into_rows::<T>(terms, &sums, Totals { value_step: rows, ..Totals::default() })?;
                self.parts(&sums, 1)
            }
            Merge::Workspace(parts) => self.leave_parts::<T>(terms, parts)?,
            _ => return self.write::<T, K>(terms, None, sink, totals),
        };
        self.write::<(), K>((), Some(parts), sink, totals)
    }

    /// Gives each row's partial state to `finish`, and then to `sweep`, if there is one, with each spot of the row.
    pub fn run<T: Pass, F: Finish, S: Pass>(
        &self,
        terms: T::RuntimeArg,
        finish: F::RuntimeArg,
        sweep: S::RuntimeArg,
    ) -> Result<(), Refusal> {
        match self.grid.merge {
            _ if self.grid.space.k == 0 => {
                self.launch::<(), F, ()>((), finish, (), Some(self.parts(&self.workspace(0), 0)), AddressType::U32)
            }
            Merge::Atomic(_) => Err(Refusal::Malformed("only a plain sum is merged atomically")),
            Merge::Workspace(parts) if self.reduction.combiner.words() > 0 => {
                let parts = self.leave_parts::<T>(terms, parts)?;
                self.launch::<(), F, S>((), finish, sweep, Some(parts), AddressType::U32)
            }
            _ => self.launch::<T, F, S>(terms, finish, sweep, None, AddressType::U32),
        }
    }

    fn workspace(&self, parts: usize) -> Rows {
        Rows::dense(self.client, self.reduction.combiner.words() * parts, self.grid.space.n, Element::F32)
    }

    fn parts(&self, workspace: &Rows, parts: usize) -> PartsLaunch {
        PartsLaunch::new(workspace.argument(), self.grid.space.n, parts)
    }

    fn leave_parts<T: Pass>(&self, terms: T::RuntimeArg, parts: usize) -> Result<PartsLaunch, Refusal> {
        let workspace = self.workspace(parts);
        let finish = ToPartsLaunch::new(workspace.argument(), self.grid.space.n, parts);
        self.launch::<T, ToParts, ()>(terms, finish, (), None, AddressType::U32)?;
        Ok(self.parts(&workspace, parts))
    }

    fn write<T: Pass, K: Sink>(
        &self,
        terms: T::RuntimeArg,
        parts: Option<PartsLaunch>,
        sink: SinkArg<K>,
        Totals { mean, value_step, marks }: Totals,
    ) -> Result<(), Refusal> {
        let divisor = mean.then_some(self.grid.space.k as f32);
        let finish = ToSinkLaunch::new((sink.stored, sink.width), sink.sink, value_step, divisor.into(), marks.into());
        self.launch::<T, ToSink<K>, ()>(terms, finish, (), parts, sink.address)
    }

    fn launch<T: Pass, F: Finish, S: Pass>(
        &self,
        terms: T::RuntimeArg,
        finish: F::RuntimeArg,
        sweep: S::RuntimeArg,
        parts: Option<PartsLaunch>,
        address: AddressType,
    ) -> Result<(), Refusal> {
        let RowReduction { combiner, element, layout, along_k, index_range, .. } = self.reduction;
        let sweeps = std::any::TypeId::of::<S>() != std::any::TypeId::of::<()>();
        let blueprint =
            Blueprint { partitioning: self.plan.partitioning, combiner: *combiner, along_k: *along_k, sweeps };
        // Merging parts takes one cube a tile, unless each split then has its own stretch to sweep.
        let whole = || Grid::new(&self.grid.space, &Plan { merge: Merge::Whole, ..self.plan });
        let grid = if parts.is_some() && !sweeps { whole() } else { self.grid };
        if grid.cubes == 0 {
            return Ok(());
        }
        // SAFETY: the mainloop visits only spots within the space, each operand's projection maps those into its
        // buffer in lines that `RowReduction::reading` checked, and the address type reaches every buffer. All else is indexed
        // by a spot or a row of the space: `workspace` sizes the parts from it, and whoever builds a pass or a finish
        // sizes its results, labels and statistics from the same `RowReduction`.
        unsafe {
            launch!(tile_reduce::<T, F, S>(
                self.client,
                spread(grid.cubes, self.hardware),
                CubeDim::new_1d(blueprint.units() as u32),
                self.hardware.address_type(*index_range)?.max(address),
                (element.stored(), blueprint.partitioning.width),
                finish,
                terms,
                sweep,
                ComptimeOptionArgs::<Parts>::from(parts),
                LayoutLaunch::new(layout.free.argument(), layout.k.argument()),
                grid.argument(),
                blueprint,
            ));
        }
        Ok(())
    }
}

impl Plan {
    /// What a row reduction asks of a plan beyond [`Plan::check`].
    pub(crate) fn check_reduction(&self, combiner: Combiner, hardware: &Hardware) -> Result<(), Refusal> {
        let p = &self.partitioning;
        let is_plain = self.instruction == Instruction::Fma && self.load == Load::Direct && p.m.tile() == 1;
        Refusal::unless(is_plain, "a row reduction loads directly, and has no axis m")?;
        Refusal::unless(p.k.workers().is_power_of_two(), "a row's workers are a power of two")?;
        let merges = match self.merge {
            Merge::Whole | Merge::Workspace(_) => true,
            Merge::Atomic(_) => matches!(combiner, Combiner::Sums(1..)),
            Merge::StreamK(_) => false,
        };
        Refusal::unless(merges, "a row reduction is merged through a workspace, or atomically if it is a sum")?;
        let states = if p.k.workers() > 1 { self.units(hardware) * p.n.registers } else { 0 };
        Refusal::unless_within("bytes of shared memory", 4 * combiner.words() * states, hardware.shared_bytes)
    }
}
