//! Adds each entry's values to the cells that its index names, as an embedding's gradient does.
//!
//! Under an atomic plan each unit adds its own line. Under a whole one, entries with the same key add up in their order:
//! - With a cube for a few entries, they are sorted, and the first of those with one key sums them all and rounds once.
//! - With a cube for each stretch of columns, every unit takes all entries *in turn*. That fills a CPU's few cores.

use std::sync::Arc;

use cubecl::prelude::*;

use super::keys::Keys;
use super::{Indices, Sorted};
use crate::signature::{Notation, Signature};
use crate::tile::{
    Axis, AxisMap, Class, Cut, Element, Executor, Hardware, Instruction, Load, Merge, Operand, Partitioning, Plan,
    Projection, Refusal, Rows, Space, flat_index, launch, words,
};
use crate::tune::cost::{Demand, GPU, L2_BYTES, launch_cycles};
use crate::tune::{Family, Tunable};

const ATOMIC: Merge = Merge::Atomic(1);
/// The cut of the entries where a unit takes them all. It is the longest that a plan's text holds.
const IN_TURN: Cut = Cut::new(1, 1, 256);

pub struct ScatterAdd {
    /// Each key is where an entry's cells start in the dense target, and their end is the target's length.
    pub indices: Indices,
    /// Its free axis is the entries, and its `k` each one's values.
    pub values: Operand,
    /// Where those go, from the key on.
    pub cells: Axis,
}

impl ScatterAdd {
    /// The target is of the values' type. There is an entry, and it has a value.
    pub fn add_to(&self, executor: &Executor, plan: Plan, target: &Rows) -> Result<(), Refusal> {
        let (Self { indices, values, cells }, hardware) = (self, &executor.hardware);
        ScatterFamily(values.element).check(&plan, hardware)?;
        let most = plan.partitioning.width.min(if plan.merge == ATOMIC { hardware.atomic_lanes } else { usize::MAX });
        let rows = Projection::new(Axis::default(), Axis::new([(indices.extent, indices.step)]), cells.clone());
        let width = target.width(rows.whole_lines(true, values.whole_lines(true, most)));
        let (lines, stored) = (cells.extent() / width, values.element.stored());
        let units = indices.count().saturating_mul(lines);
        let address = hardware.address_type(units.max(values.len()).max(indices.index_range()))?;
        let (on, across) = (executor.flat(units), plan.partitioning.n);
        // SAFETY: the values' projection lies within their buffer, a key below the end is followed by all its cells, and
        // the kernels stop at the last entry.
        unsafe {
            if plan.merge == ATOMIC {
                launch!(
                    on,
                    scatter_add_atomically(address, width, target.argument(), indices.argument(), self.values(lines))
                );
            } else if plan.partitioning.m == IN_TURN {
                let each = across.registers.div_ceil(width);
                let on = (executor, lines.div_ceil(across.units * each), across.units);
                launch!(
                    on,
                    scatter_add_in_turn(
                        address,
                        width,
                        target.argument(),
                        indices.argument(),
                        self.values(lines),
                        each
                    )
                );
            } else {
                let (sorted, end) = (Sorted::new(executor, indices)?, indices.end as u32);
                let (keys, order) = (words(&sorted.keys), words(&sorted.order));
                launch!(
                    on,
                    scatter_add_in_order(
                        address,
                        width,
                        target.argument(),
                        keys,
                        order,
                        end,
                        self.values(lines),
                        stored
                    )
                );
            }
        }
        Ok(())
    }

    fn values<E: Numeric, V: Size>(&self, lines_in_entry: usize) -> ValuesLaunch<E, V> {
        let [entries, along, cells] =
            [&self.values.projection.free, &self.values.projection.k, &self.cells].map(Axis::argument);
        ValuesLaunch::new(self.values.buffer_argument(), entries, along, cells, lines_in_entry, self.indices.count())
    }
}

#[derive(CubeType, CubeLaunch)]
struct Values<E: Numeric, V: Size> {
    lines: Box<[Vector<E, V>]>,
    entries: AxisMap,
    along: AxisMap,
    cells: AxisMap,
    lines_in_entry: usize,
    count: usize,
}

#[cube]
impl<E: Numeric, V: Size> Values<E, V> {
    fn line(&self, entry: usize, nth: usize) -> Vector<f32, V> {
        let width = V::value().comptime();
        Vector::cast_from(self.lines[(self.entries.offset(entry) + self.along.offset(nth * width)) / width])
    }

    /// The target's line that takes the `nth` of an entry with this key.
    fn destination(&self, key: u32, nth: usize) -> usize {
        let width = V::value().comptime();
        (key as usize + self.cells.offset(nth * width)) / width
    }
}

#[cube(launch, launch_unchecked, address_type = "dynamic")]
fn scatter_add_atomically<V: Size>(target: &mut [Atomic<Vector<f32, V>>], keys: &Keys, values: &Values<f32, V>) {
    let (entry, nth) = (flat_index() / values.lines_in_entry, flat_index() % values.lines_in_entry);
    if entry < values.count {
        let key = keys.at(entry);
        if key < keys.end {
            target[values.destination(key, nth)].fetch_add(values.line(entry, nth));
        }
    }
}

#[cube(launch, launch_unchecked, address_type = "dynamic")]
fn scatter_add_in_order<E: Numeric, V: Size>(
    target: &mut [Vector<E, V>],
    keys: &[u32],
    order: &[u32],
    end: u32,
    values: &Values<E, V>,
    #[define(E)] _type: ElemType,
) {
    let (first, nth) = (flat_index() / values.lines_in_entry, flat_index() % values.lines_in_entry);
    if first < values.count {
        let key = keys[first];
        if key < end && (first == 0 || keys[max(first, 1) - 1] != key) {
            let (at, last) = (values.destination(key, nth), values.count - 1);
            let mut sum = Vector::<f32, V>::cast_from(target[at]);
            let mut place = first;
            loop {
                sum += values.line(order[place] as usize, nth);
                if place == last || keys[min(place + 1, last)] != key {
                    break;
                }
                place += 1;
            }
            target[at] = Vector::cast_from(sum);
        }
    }
}

#[cube(launch, launch_unchecked, address_type = "dynamic")]
fn scatter_add_in_turn<V: Size>(
    target: &mut [Vector<f32, V>],
    keys: &Keys,
    values: &Values<f32, V>,
    lines_in_unit: usize,
) {
    let (units, first) = (CUBE_DIM as usize, CUBE_POS * CUBE_DIM as usize * lines_in_unit);
    let end = min(first + units * lines_in_unit, values.lines_in_entry);
    let mut entry = 0usize;
    // The loops test last, since lavapipe runs the rest of a body after its exit.
    loop {
        let key = keys.at(entry);
        let mut start = first;
        loop {
            let nth = start + UNIT_POS as usize;
            if nth < end && key < keys.end {
                target[values.destination(key, nth)] += values.line(entry, nth);
            }
            start += units;
            if start >= end {
                break;
            }
        }
        entry += 1;
        if entry == values.count {
            break;
        }
    }
}

impl Tunable for ScatterAdd {
    fn signature(&self) -> Signature {
        let space = Space { batch: 1, m: self.indices.count(), n: self.cells.extent(), k: 1 };
        let (operation, notation, element) = ("scatter-add", Notation::Entries, self.values.element);
        Signature { operation, notation, element, space, along_k: [true; 2], overlap: [1; 2] }
    }

    fn family(&self) -> Arc<dyn Family> {
        Arc::new(ScatterFamily(self.values.element))
    }

    fn result(&self) -> ([usize; 2], Element) {
        ([1, self.indices.end], self.values.element)
    }

    fn additions(&self) -> usize {
        self.indices.count()
    }

    fn run(&self, executor: &Executor, plan: Plan, result: &Rows) -> Result<(), Refusal> {
        executor.fill(&result.buffer, 0)?;
        self.add_to(executor, plan, result)
    }
}

struct ScatterFamily(Element);

impl Family for ScatterFamily {
    fn kernels(&self, bucket: &Signature, hardware: &Hardware) -> Vec<(Plan, Demand)> {
        let (one, width, units) = (Cut::new(1, 1, 1), hardware.line(self.0), hardware.flat_units());
        let across = bucket.space.n.div_ceil(width).next_power_of_two().min(units);
        let partitioning =
            Partitioning { m: Cut::new(1, units / across, 1), n: Cut::new(1, across, width), k: one, width };
        let cells = (partitioning.m.tile() * partitioning.n.tile().min(bucket.space.n)) as f64;
        // A sort's launches and searches, as each tile's share.
        let (passes, depth) = ((bucket.space.m as f64).log(32.0).ceil().max(1.0), (bucket.space.m as f64).log2());
        let waits = passes
            * (launch_cycles(hardware) + if hardware.class == Class::Gpu { 8.0 * depth * GPU.latency } else { 0.0 });
        let tiles_each = partitioning.tiles(&bucket.space).div_ceil(hardware.processors) as f64;
        let [atomic, plain, search] =
            if hardware.class == Class::Gpu { [0.6, 8.0 / L2_BYTES, 1.0] } else { [54.0, 8.0, 100.0] };
        let sorting = waits / tiles_each + search * depth * cells / bucket.space.n as f64;
        let plan = |partitioning, merge, fixed| {
            let demand =
                Demand { busy: 0.0, alone: 0.0, spill: 0.0, in_flight: 4.0 * cells, fixed, resident: 8, doubt: 1.0 };
            (Plan { partitioning, instruction: Instruction::Fma, load: Load::Direct, merge }, demand)
        };
        let mut plans =
            vec![plan(partitioning, ATOMIC, atomic * cells), plan(partitioning, Merge::Whole, plain * cells + sorting)];
        if hardware.class != Class::Gpu {
            let lines = bucket.space.n.div_ceil(width * hardware.plane * hardware.processors).min(256 / width);
            let n = Cut::new(1, hardware.plane, lines * width);
            let idleness = (hardware.processors as f64 / bucket.space.n.div_ceil(n.tile()) as f64).max(1.0);
            let cycles = IN_TURN.tile().min(bucket.space.m) * (100 + 4 * n.tile());
            plans.push(plan(Partitioning { m: IN_TURN, n, ..partitioning }, Merge::Whole, idleness * cycles as f64));
        }
        plans
    }

    fn names_merges(&self) -> bool {
        true
    }

    fn batch_invariant(&self, bucket: &Signature, hardware: &Hardware) -> Vec<(Plan, Demand)> {
        self.kernels(bucket, hardware).split_off(1)
    }

    fn check(&self, plan: &Plan, hardware: &Hardware) -> Result<(), Refusal> {
        let is_atomic = plan.merge == ATOMIC && self.0 == Element::F32 && hardware.atomic_lanes > 0;
        let is_ordered = plan.merge == Merge::Whole && (plan.partitioning.m != IN_TURN || self.0 == Element::F32);
        Refusal::unless(is_atomic || is_ordered, "a scatter adds f32 atomically or in turn, or any type once sorted")
    }

    fn runs_untimed(&self, plan: &Plan) -> bool {
        plan.load == Load::Direct
    }
}
