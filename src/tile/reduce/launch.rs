//! The launches of a row reduction, for each merge.

use std::any::TypeId;

use cubecl::prelude::*;
use cubecl::server::Handle;

use super::{
    Blueprint, Combiner, Finish, LayoutLaunch, MarksLaunch, Parts, PartsLaunch, Pass, ToParts, ToPartsLaunch, ToSink,
    ToSinkLaunch, tile_reduce,
};
use crate::tile::epilogue::{Accumulator, Sink, SinkArg};
use crate::tile::executor::{Executor, launch};
use crate::tile::layout::{Element, Operand, OptionalLaunch, Projection, Rows, words};
use crate::tile::plan::{Cut, Grid, Hardware, Instruction, Load, Merge, Partitioning, Plan, Refusal, Space};
use crate::tile::split_k::{Destination, Launcher, Partials, Split};

/// The steps in each split of a reduction [by position](RowReduction::by_position).
pub const STEPS_BY_POSITION: usize = 64;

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
    /// Whether a term's place in the order of the sums depends on its position alone. Terms that add nothing can then be
    /// appended to a row, and leave its bits as they are.
    pub by_position: bool,
    /// The starts of one [group](crate::tile::Ragged) of rows, if the rest are to count as empty.
    pub live_rows: Option<Handle>,
}

impl RowReduction {
    pub fn new(combiner: Combiner, element: Element, layout: Projection, along_k: bool) -> Self {
        let (rows, terms) = (layout.free.extent(), layout.k.extent());
        let index_range =
            if rows == 0 || terms == 0 { rows } else { layout.span().saturating_add(1).max(rows).max(terms) };
        let width = layout.whole_lines(along_k, 16 / element.bytes());
        Self { combiner, element, layout, along_k, width, index_range, by_position: false, live_rows: None }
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

/// What a reduction does with a partial state besides writing its values.
#[derive(Default)]
pub struct Totals {
    /// Whether values are divided by the number of terms.
    pub mean: bool,
    pub marks: Option<MarksLaunch>,
}

/// A row reduction, with a plan that its device can run.
pub struct ReductionLaunch<'a> {
    launcher: Launcher<'a>,
    pub reduction: &'a RowReduction,
}

/// The pass that makes a row's terms.
struct Reading<T: Pass>(T::RuntimeArg);

/// What takes a row's finished state, what then sweeps the row, and the index type that they need.
struct Finishing<F: Finish, S: Pass>(F::RuntimeArg, S::RuntimeArg, AddressType);

impl<'a> ReductionLaunch<'a> {
    /// A plan serves any strides: its lines narrow to what the operands allow.
    pub fn new(executor: &'a Executor, reduction: &'a RowReduction, plan: Plan) -> Result<Self, Refusal> {
        let (p, space) = (plan.partitioning, reduction.space());
        executor.hardware.check_space(&space, reduction.element)?;
        plan.check(&space, reduction.element, &executor.hardware)?;
        plan.check_reduction(reduction.combiner, &executor.hardware)?;
        let width = p.width.min(reduction.width);
        let (rows, depth) = if reduction.along_k { (1, width) } else { (width, 1) };
        let n = Cut { registers: rows, ..p.n };
        // A unit takes as many terms in a step however narrow its lines are.
        let k = Cut { registers: (p.k.registers * p.n.registers).div_ceil(rows).next_multiple_of(depth), ..p.k };
        let mut launcher =
            Launcher::new(executor, &space, Plan { partitioning: Partitioning { n, k, width, ..p }, ..plan });
        if reduction.by_position {
            launcher.grid = launcher.grid.cut_by_position(STEPS_BY_POSITION);
        }
        launcher.grid.check(&executor.hardware)?;
        Ok(Self { launcher, reduction })
    }

    /// The widest line that a sink may take.
    pub fn sink_width(&self) -> usize {
        self.launcher.plan.partitioning.n.registers
    }

    /// Reduces into a tensor, which has one row of values for each sum of the state.
    pub fn reduce_into_rows<T: Pass>(&self, terms: T::RuntimeArg, rows: &Rows, totals: Totals) -> Result<(), Refusal> {
        let target = (!totals.mean).then_some((rows, Destination::Replace));
        let sink = rows.store(false, self.sink_width(), &self.launcher.executor.hardware)?;
        self.launcher.split(self, Reading::<T>(terms), self.writing(sink, totals), target)
    }

    /// Reduces so that `sink` gets each finished value exactly once.
    pub fn reduce<T: Pass, K: Sink>(
        &self,
        terms: T::RuntimeArg,
        sink: SinkArg<K>,
        totals: Totals,
    ) -> Result<(), Refusal> {
        self.launcher.split(self, Reading::<T>(terms), self.writing(sink, totals), None)
    }

    /// Gives each row's state to `finish`, and then to `sweep`, if there is one, with each spot of the row.
    pub fn run<T: Pass, F: Finish, S: Pass>(
        &self,
        terms: T::RuntimeArg,
        finish: F::RuntimeArg,
        sweep: S::RuntimeArg,
    ) -> Result<(), Refusal> {
        self.launcher.split(self, Reading::<T>(terms), Finishing::<F, S>(finish, sweep, AddressType::U32), None)
    }

    pub fn max_bindings(&self) -> usize {
        self.launcher.executor.hardware.max_bindings
    }

    /// The first half of [`Self::run`], for passes that read more buffers than one launch can bind. No extent is 0.
    pub fn keep_states<T: Pass>(&self, terms: T::RuntimeArg) -> Result<Partials, Refusal> {
        let states = self.launcher.scratch(self.reduction.combiner.words(), self.launcher.grid.merge.parts());
        Split::<_, Finishing<(), ()>>::store_partials(self, Reading::<T>(terms), &states).map(|()| states)
    }

    /// The second half, which may run several times.
    pub fn finish_states<F: Finish, S: Pass>(
        &self,
        states: &Partials,
        finish: F::RuntimeArg,
        sweep: S::RuntimeArg,
    ) -> Result<(), Refusal> {
        Split::<Reading<()>, _>::merge_partials(self, states, Finishing::<F, S>(finish, sweep, AddressType::U32))
    }

    fn writing<K: Sink>(&self, sink: SinkArg<K>, Totals { mean, marks }: Totals) -> Finishing<ToSink<K>, ()> {
        let Space { n: rows, k: terms, .. } = self.launcher.grid.space;
        let (format, divisor) = ((sink.stored, sink.width), mean.then_some(terms as f32));
        Finishing(ToSinkLaunch::new(format, sink.sink, rows, divisor.into(), marks.into()), (), sink.address)
    }

    fn launch<T: Pass, F: Finish, S: Pass>(
        &self,
        Reading(terms): Reading<T>,
        parts: Option<PartsLaunch>,
        Finishing(finish, sweep, address): Finishing<F, S>,
    ) -> Result<(), Refusal> {
        let Launcher { executor, plan, grid, .. } = self.launcher;
        let RowReduction { combiner, element, ref layout, along_k, index_range, by_position, .. } = *self.reduction;
        let sweeps = TypeId::of::<S>() != TypeId::of::<()>();
        let blueprint = Blueprint { partitioning: plan.partitioning, combiner, along_k, sweeps, by_position };
        // Merging parts takes one cube a tile, unless each split then has its own stretch to sweep.
        let grid =
            if parts.is_some() && !sweeps { Grid::new(&grid.space, &plan.with_merge(Merge::Whole)) } else { grid };
        let (address, format) =
            (executor.hardware.address_type(index_range)?.max(address), (element.stored(), plan.partitioning.width));
        let live_rows = self.reduction.live_rows.as_ref().map(words).into();
        let layout = LayoutLaunch::new(layout.free.argument(), layout.k.argument(), live_rows);
        let parts = OptionalLaunch::<Parts>::from(parts);
        let on = (executor, grid.cubes, blueprint.units());
        // SAFETY: the mainloop visits only spots within the space, each operand's projection maps those into its
        // buffer in lines that `RowReduction::reading` checked, and the address type reaches every buffer. All else is
        // indexed by a spot or a row of the space: the driver sizes the parts from it, and whoever builds a pass or a
        // finish sizes its results, labels and statistics from the same `RowReduction`.
        unsafe {
            launch!(
                on,
                tile_reduce::<T, F, S>(
                    address,
                    format,
                    finish,
                    terms,
                    sweep,
                    parts,
                    layout,
                    grid.argument(),
                    blueprint
                )
            )
        };
        Ok(())
    }
}

impl<T: Pass, F: Finish, S: Pass> Split<Reading<T>, Finishing<F, S>> for ReductionLaunch<'_> {
    fn state_words(&self) -> usize {
        self.reduction.combiner.words()
    }

    fn run_whole(&self, terms: Reading<T>, results: Finishing<F, S>) -> Result<(), Refusal> {
        self.launch(terms, None, results)
    }

    fn add_partials(&self, terms: Reading<T>, sums: Accumulator) -> Result<(), Refusal> {
        let sink = sums.into_sink(self.sink_width(), &self.launcher.executor.hardware)?;
        self.launch(terms, None, self.writing(sink, Totals::default()))
    }

    fn store_partials(&self, terms: Reading<T>, Partials { words, parts }: &Partials) -> Result<(), Refusal> {
        let finish = ToPartsLaunch::new(words.argument(), words.columns, *parts);
        self.launch(terms, None, Finishing::<ToParts, ()>(finish, (), AddressType::U32))
    }

    fn merge_partials(&self, Partials { words, parts }: &Partials, results: Finishing<F, S>) -> Result<(), Refusal> {
        let parts = Some(PartsLaunch::new(words.argument(), words.columns, *parts));
        match self.launcher.grid.space.k {
            // An empty row has no spot to sweep.
            0 => self.launch(Reading::<()>(()), parts, Finishing::<F, ()>(results.0, (), results.2)),
            _ => self.launch(Reading::<()>(()), parts, results),
        }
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
            Merge::StreamK(_) | Merge::TmaAtomic(_) => false,
        };
        Refusal::unless(merges, "a row reduction is merged through a workspace, or atomically if it is a sum")?;
        let states = if p.k.workers() > 1 { self.units(hardware) * p.n.registers } else { 0 };
        Refusal::unless_within("bytes of shared memory", 4 * combiner.words() * states, hardware.shared_bytes)
    }
}
