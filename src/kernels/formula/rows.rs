//! A formula over rows: one pass reduces a node, and a second writes any others.

use cubecl::prelude::*;
use cubecl::server::Handle;

use super::{Evaluator, Formula};
use crate::kernels::reduce::add_terms;
use crate::tile::{
    Axis, AxisMap, Combiner, Element, Held, Lanes, Operand, Optional, PartialState, Pass, Projection, ReadOnly,
    ReductionLaunch, Refusal, Spot, Terms, are_nan,
};

/// A tensor over the rows and the terms, or several that lie at different starts of one buffer.
#[derive(Clone, Debug, PartialEq)]
pub struct Port {
    pub element: Element,
    pub free: Axis,
    pub k: Axis,
}

/// Where a value is read or written.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Access {
    pub port: usize,
    pub start: usize,
}

/// All ports are in f32 or in one other type.
#[derive(Clone, Debug, Default)]
pub struct RowProgram {
    pub formula: Formula,
    pub inputs: Vec<(Port, Handle)>,
    /// What each [`Node::Read`](super::Node::Read) is.
    pub reads: Vec<Access>,
    /// The node whose values are the terms. [`Node::Total`](super::Node::Total) is then a field of their state.
    pub reduced: Option<(Combiner, usize)>,
    /// One that does not move along `k` is written once for each row.
    pub outputs: Vec<Port>,
    /// Each with its node.
    pub writes: Vec<(Access, usize)>,
}

impl Port {
    fn moves(&self) -> bool {
        self.k.stride() != Some(0)
    }

    fn operand(&self, buffer: &Handle) -> Operand {
        Operand::new(buffer.clone(), self.element, Projection::new(Axis::default(), self.free.clone(), self.k.clone()))
    }

    fn argument(&self, buffer: &Handle) -> MemoryLaunch {
        let operand = self.operand(buffer);
        let as_ = |is_f32: bool, moves: bool| {
            ((self.element == Element::F32, self.moves()) == (is_f32, moves)).then(|| operand.buffer_argument())
        };
        MemoryLaunch::new(
            as_(false, true).into(),
            as_(true, true).into(),
            as_(false, false).into(),
            as_(true, false).into(),
            self.free.argument(),
            self.k.argument(),
        )
    }
}

impl RowProgram {
    /// The type that is not f32, if there is one.
    pub fn element(&self) -> Element {
        let mut elements = self.inputs.iter().map(|it| &it.0).chain(&self.outputs).map(|it| it.element);
        elements.find(|it| *it != Element::F32).unwrap_or(Element::F32)
    }

    /// The widest line, up to `most`, that every port allows.
    pub fn width(&self, most: usize) -> usize {
        let read = self.reads.iter().map(|it| (it, &self.inputs[it.port].0, Some(&self.inputs[it.port].1)));
        let written = self.writes.iter().map(|(it, _)| (it, &self.outputs[it.port], None));
        read.chain(written).filter(|(_, port, _)| port.moves()).fold(most, |most, (access, port, buffer)| {
            let offset = buffer.and_then(|it| it.offset_start).unwrap_or(0) as usize / port.element.bytes();
            let aligned = 1 << (access.start | offset | most).trailing_zeros();
            Projection::new(Axis::default(), port.free.clone(), port.k.clone()).whole_lines(true, aligned)
        })
    }

    /// The buffers that a launch binds, with one for a split's partial states.
    pub fn bindings(&self) -> usize {
        self.inputs.len() + self.outputs.len() + self.reduced.map_or(0, |_| self.inputs.len() + 1)
    }

    /// There is a buffer for each output.
    pub fn run(&self, launch: &ReductionLaunch<'_>, outputs: &[Handle]) -> Result<(), Refusal> {
        let cell = |it: &Access| CellLaunch::new(it.start, it.port);
        let inputs = || {
            let ports = self.inputs.iter().map(|(port, buffer)| port.argument(buffer));
            InputsLaunch::new(ports.collect(), self.reads.iter().map(cell).collect())
        };
        let results = ResultsLaunch::new(
            inputs(),
            self.formula.argument(self.writes.iter().map(|it| it.1).max().unwrap_or(0)),
            self.outputs.iter().zip(outputs).map(|(port, buffer)| port.argument(buffer)).collect(),
            self.writes.iter().map(|(access, node)| WriteLaunch::new(cell(access), *node)).collect(),
        );
        match self.reduced {
            Some((_, node)) => {
                let terms = ReducedLaunch::new(inputs(), self.formula.argument(node));
                launch.run::<Reduced, (), Results>(terms, (), results)
            }
            None => launch.run::<(), (), Results>((), (), results),
        }
    }
}

/// A [`Port`]'s buffer, as the one of these that suits it.
#[derive(CubeType, CubeLaunch)]
struct Memory {
    lines: Optional<Box<[Vector<Held, Lanes>]>>,
    f32_lines: Optional<Box<[Terms]>>,
    cells: Optional<Box<[Held]>>,
    f32_cells: Optional<Box<[f32]>>,
    free: AxisMap,
    k: AxisMap,
}

#[cube]
impl Memory {
    fn moves(&self) -> comptime_type!(bool) {
        comptime![self.lines.is_some || self.f32_lines.is_some]
    }

    fn index(&self, start: usize, spot: Spot) -> usize {
        let row = start + self.free.offset(spot.row);
        if self.moves() { (row + self.k.offset(spot.k)) / Lanes::value().comptime() } else { row }
    }

    fn read(&self, start: usize, spot: Spot) -> Terms {
        let index = self.index(start, spot);
        if comptime![self.lines.is_some] {
            Terms::cast_from(self.lines.value.as_ref().unwrap()[index])
        } else if comptime![self.f32_lines.is_some] {
            self.f32_lines.value.as_ref().unwrap()[index]
        } else if comptime![self.cells.is_some] {
            Terms::new(f32::cast_from(self.cells.value.as_ref().unwrap()[index]))
        } else {
            Terms::new(self.f32_cells.value.as_ref().unwrap()[index])
        }
    }

    fn write(&mut self, start: usize, spot: Spot, values: Terms) {
        let index = self.index(start, spot);
        if comptime![self.lines.is_some] {
            self.lines.value.as_mut().unwrap()[index] = Vector::cast_from(values);
        } else if comptime![self.f32_lines.is_some] {
            self.f32_lines.value.as_mut().unwrap()[index] = values;
        } else if comptime![self.cells.is_some] {
            self.cells.value.as_mut().unwrap()[index] = Held::cast_from(values.extract(0usize));
        } else {
            self.f32_cells.value.as_mut().unwrap()[index] = values.extract(0usize);
        }
    }
}

/// An [`Access`] on the device.
#[derive(CubeType, CubeLaunch)]
struct Cell {
    start: usize,
    #[cube(comptime)]
    port: usize,
}

#[derive(CubeType, CubeLaunch)]
struct Write {
    cell: Cell,
    #[cube(comptime)]
    node: usize,
}

#[derive(CubeType, CubeLaunch)]
struct Inputs {
    ports: ReadOnly<Sequence<Memory>>,
    reads: Sequence<Cell>,
}

#[cube]
impl Inputs {
    fn at(&self, spot: Spot) -> Sequence<Terms> {
        let mut values = Sequence::new();
        #[unroll]
        for nth in 0..self.reads.len() {
            let cell = self.reads.index(nth);
            values.push(self.ports.inner.index(comptime![cell.port]).read(cell.start, spot));
        }
        values
    }
}

#[derive(CubeType, CubeLaunch)]
struct Reduced {
    inputs: Inputs,
    formula: Evaluator,
}

#[cube]
impl Pass for Reduced {
    fn visit(pass: &mut Self, spots: &Sequence<Spot>, state: &mut PartialState) {
        let mut terms = Sequence::<Terms>::new();
        #[unroll]
        for nth in 0..spots.len() {
            terms.push(pass.formula.last::<Lanes>(&pass.inputs.at(spots[nth]), &Sequence::new()));
        }
        add_terms(state, &terms);
    }
}

#[derive(CubeType, CubeLaunch)]
struct Results {
    inputs: Inputs,
    formula: Evaluator,
    ports: Sequence<Memory>,
    writes: Sequence<Write>,
}

#[cube]
impl Pass for Results {
    fn visit(pass: &mut Self, spots: &Sequence<Spot>, state: &mut PartialState) {
        let totals = totals(&*state);
        // All loads come before any store, which a compiler would otherwise have to keep them behind.
        let mut values = Sequence::<Sequence<Terms>>::new();
        #[unroll]
        for nth in 0..spots.len() {
            values.push(pass.formula.values::<Lanes>(&pass.inputs.at(spots[nth]), &totals));
        }
        #[unroll]
        for position in 0..pass.writes.len() {
            let write = pass.writes.index(position);
            let (start, node) = (write.cell.start, comptime![write.node]);
            let port = pass.ports.index_mut(comptime![write.cell.port]);
            if port.moves() {
                #[unroll]
                for nth in 0..spots.len() {
                    port.write(start, spots[nth], values.index(nth)[node]);
                }
            } else if spots[0usize].k == 0 {
                port.write(start, spots[0usize], values.index(0usize)[node]);
            }
        }
    }
}

/// The state's fields. Those of exponentials are what a maximum and then a sum give, in a row that is not finite too.
#[cube]
fn totals(state: &PartialState) -> Sequence<Terms> {
    let mut totals = Sequence::new();
    if comptime![matches!(state.combiner, Combiner::Exponentials { .. })] {
        let (lowest, nan) = (comptime![f32::NEG_INFINITY.to_bits()], comptime![f32::NAN.to_bits()]);
        let is_masked = state.b.equal(&Terms::new(0.0f32));
        let has_nan = are_nan(state.b).vec_and(state.a.less_equal(&Terms::new(f32::MAX)));
        let greatest = select_many(has_nan, state.b, state.a);
        totals.push(select_many(is_masked, Terms::new(f32::reinterpret(lowest.runtime())), greatest));
        totals.push(select_many(is_masked, Terms::new(f32::reinterpret(nan.runtime())), state.b));
    } else {
        #[unroll]
        for nth in 0..4usize {
            totals.push(state.field(nth));
        }
    }
    totals
}
