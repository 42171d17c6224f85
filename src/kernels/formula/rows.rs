//! A formula over rows: one pass reduces some nodes, and the others are written once for each row or for each term.

use cubecl::prelude::*;
use cubecl::server::Handle;

use super::ports::Memory;
use super::{Access, Evaluator, Formula, Port};
use crate::kernels::dropout::{Dropout, DropoutMask};
use crate::kernels::reduce::add_terms;
use crate::tile::{
    Arena, Combiner, Element, Finish, Lanes, Many, Optional, PartialState, Pass, ReadOnly, ReductionLaunch, Refusal,
    Spot, Terms, are_finite, are_nan,
};

/// What a [`Node::Read`](super::Node::Read) is.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Read {
    Memory(Access),
    /// What dropout multiplies a term by. Lines must run along `k`.
    Dropout,
}

/// All ports are in f32 or in one other type.
#[derive(Clone, Debug, Default)]
pub struct RowProgram {
    pub formula: Formula,
    pub inputs: Vec<Port>,
    /// There is one for each input. The same program may run again on others.
    pub buffers: Vec<Handle>,
    pub dropout: Option<Dropout>,
    pub reads: Vec<Read>,
    /// The nodes whose values are the terms, of which only sums have several. [`Node::Total`](super::Node::Total) is
    /// then a field of their state.
    pub reduced: Option<(Combiner, Vec<usize>)>,
    /// One that does not vary along `k` is written once for each row.
    pub outputs: Vec<Port>,
    /// Each with its node.
    pub writes: Vec<(Access, usize)>,
}

impl RowProgram {
    /// The type that is not f32, if there is one.
    pub fn element(&self) -> Element {
        let mut elements = self.inputs.iter().chain(&self.outputs).map(|it| it.element);
        elements.find(|it| *it != Element::F32).unwrap_or(Element::F32)
    }

    /// The widest line, up to `most`, that every port allows.
    pub fn width(&self, along_k: bool, most: usize) -> usize {
        let read = self.accesses().map(|(_, it)| {
            let (port, buffer) = (&self.inputs[it.port], &self.buffers[it.port]);
            (port, it.start | (buffer.offset_start.unwrap_or(0) as usize / port.bytes()))
        });
        let written = self.writes.iter().map(|(it, _)| (&self.outputs[it.port], it.start));
        read.chain(written).fold(most, |most, (port, start)| port.width(along_k, start, most))
    }

    /// Whether it writes anything for each term. Where it reduces nothing, a sweep writes all.
    pub fn sweeps(&self) -> bool {
        (0..self.outputs.len()).any(|port| self.is_swept(port))
    }

    /// Whether it can run where a launch binds at `most` this many buffers.
    pub fn fits(&self, most: usize) -> bool {
        let alone = |port| self.bindings_to_write(&[port]) <= most;
        self.bindings_to_read(self.terms()) < most && (0..self.outputs.len()).all(alone)
    }

    /// There is a buffer for each output. If one launch cannot bind all, the states go through memory, and further launches
    /// each write as many outputs as they can.
    pub fn run(&self, launch: &ReductionLaunch<'_>, outputs: &[Handle]) -> Result<(), Refusal> {
        let (along_k, all) = (launch.reduction.along_k, Vec::from_iter(0..outputs.len()));
        let results = |among: &[usize], sweeping: bool| {
            let own: Vec<usize> = among.iter().copied().filter(|it| self.is_swept(*it) == sweeping).collect();
            self.results(&own, outputs, along_k)
        };
        let terms = || self.values(self.terms().to_vec(), along_k);
        let (most, to_write) = (launch.max_bindings(), self.bindings_to_write(&all));
        let groups = if to_write <= most { vec![all.clone()] } else { self.output_groups(most) };
        if self.reduced.is_none() {
            return groups.iter().try_for_each(|it| launch.run::<(), (), Results>((), (), results(it, true)));
        }
        // A launch binds either the terms or their states.
        if self.bindings_to_read(self.terms()).max(1) - 1 + to_write <= most {
            return match self.sweeps() {
                true => launch.run::<Values, Results, Results>(terms(), results(&all, false), results(&all, true)),
                false => launch.run::<Values, Results, ()>(terms(), results(&all, false), ()),
            };
        }
        let states = launch.keep_states::<Values>(terms())?;
        groups.iter().try_for_each(|it| match it.iter().any(|port| self.is_swept(*port)) {
            true => launch.finish_states::<Results, Results>(&states, results(it, false), results(it, true)),
            false => launch.finish_states::<Results, ()>(&states, results(it, false), ()),
        })
    }

    /// What writes the outputs `own`.
    pub(super) fn results(&self, own: &[usize], outputs: &[Handle], along_k: bool) -> ResultsLaunch {
        let ports = own.iter().map(|&nth| self.outputs[nth].argument(&outputs[nth], along_k)).collect();
        let cells = self.writes_to(own).map(|(access, _)| access.among(own)).collect();
        let nodes = self.writes_to(own).map(|it| it.1).collect();
        ResultsLaunch::new(self.values(nodes, along_k), ports, cells, along_k)
    }

    /// The most cells in any of its inputs and these `outputs`.
    pub fn index_range(&self, outputs: &[Handle]) -> usize {
        let ports = self.inputs.iter().zip(&self.buffers).chain(self.outputs.iter().zip(outputs));
        ports.map(|(port, it)| it.size_in_used() as usize / port.bytes()).fold(0, usize::max)
    }

    /// The outputs in runs that one launch can write.
    fn output_groups(&self, most: usize) -> Vec<Vec<usize>> {
        let mut groups: Vec<Vec<usize>> = Vec::new();
        for port in 0..self.outputs.len() {
            match groups.last_mut().filter(|it| self.bindings_to_write(&[it, &[port][..]].concat()) <= most) {
                Some(group) => group.push(port),
                None => groups.push(vec![port]),
            }
        }
        groups
    }

    /// Those of a launch that finishes rows from their states. Each pass binds what it reads.
    fn bindings_to_write(&self, ports: &[usize]) -> usize {
        let nodes =
            |sweeping| self.writes_to(ports).filter(|it| self.is_swept(it.0.port) == sweeping).map(|it| it.1).collect();
        let passes: [Vec<usize>; 2] = [nodes(false), nodes(true)];
        passes.iter().map(|it| self.bindings_to_read(it)).sum::<usize>()
            + ports.len()
            + usize::from(self.reduced.is_some())
    }

    fn bindings_to_read(&self, nodes: &[usize]) -> usize {
        self.ports_under(nodes).len() + self.dropout_under(nodes).iter().len()
    }

    fn terms(&self) -> &[usize] {
        self.reduced.as_ref().map_or(&[], |it| &it.1)
    }

    /// Otherwise the output is written once for each row.
    fn is_swept(&self, port: usize) -> bool {
        self.reduced.is_none() || self.outputs[port].varies_along_k()
    }

    fn writes_to(&self, ports: &[usize]) -> impl Iterator<Item = &(Access, usize)> {
        self.writes.iter().filter(|it| ports.contains(&it.0.port))
    }

    fn dropout_under(&self, nodes: &[usize]) -> Option<&Dropout> {
        let read = self.reads.iter().position(|it| *it == Read::Dropout)?;
        self.dropout.as_ref().filter(|_| self.formula.needs(nodes.iter().copied(), read))
    }

    fn accesses(&self) -> impl Iterator<Item = (usize, Access)> {
        self.reads
            .iter()
            .enumerate()
            .filter_map(|(nth, it)| if let Read::Memory(it) = it { Some((nth, *it)) } else { None })
    }

    /// The inputs that `nodes` come of.
    fn ports_under(&self, nodes: &[usize]) -> Vec<usize> {
        let needed = self.accesses().filter(|(nth, _)| self.formula.needs(nodes.iter().copied(), *nth));
        let mut ports: Vec<usize> = needed.map(|(_, it)| it.port).collect();
        ports.sort_unstable();
        ports.dedup();
        ports
    }

    fn values(&self, nodes: Vec<usize>, along_k: bool) -> ValuesLaunch {
        let own = self.ports_under(&nodes);
        let cell = |read: &Read| match read {
            Read::Memory(access) => access.among(&own),
            Read::Dropout => CellLaunch::new(0, None),
        };
        ValuesLaunch::new(
            own.iter().map(|&nth| self.inputs[nth].argument(&self.buffers[nth], along_k)).collect(),
            self.dropout_under(&nodes).map(|it| it.argument(&Arena::default())).into(),
            self.reads.iter().map(cell).collect(),
            self.formula.argument(nodes.iter().copied().max().unwrap_or(0)),
            nodes,
        )
    }
}

impl Access {
    fn among(&self, ports: &[usize]) -> CellLaunch {
        CellLaunch::new(self.start, ports.iter().position(|it| *it == self.port))
    }
}

/// An [`Access`] on the device. A read without a port is dropout's, or one that its pass does not need.
#[derive(CubeType, CubeLaunch)]
struct Cell {
    start: usize,
    #[cube(comptime)]
    port: Option<usize>,
}

/// Some nodes of the formula. As a pass, it reduces them.
#[derive(CubeType, CubeLaunch)]
struct Values {
    ports: ReadOnly<Many<Memory>>,
    dropout: Optional<DropoutMask>,
    reads: Sequence<Cell>,
    formula: Evaluator,
    #[cube(comptime)]
    nodes: Vec<usize>,
}

#[cube]
impl Values {
    /// Each node's value at each spot.
    fn at_each(&self, spots: &Sequence<Spot>, totals: &Sequence<Terms>) -> Sequence<Sequence<Terms>> {
        let mut all = Sequence::<Sequence<Terms>>::new();
        #[unroll]
        for nth in 0..spots.len() {
            all.push(self.formula.values::<Lanes>(&self.reads_at(spots[nth]), totals));
        }
        let mut own = Sequence::<Sequence<Terms>>::new();
        #[unroll]
        for position in 0..comptime![self.nodes.len()] {
            let mut values = Sequence::<Terms>::new();
            #[unroll]
            for nth in 0..spots.len() {
                values.push(all.index(nth)[comptime![self.nodes[position]]]);
            }
            own.push(values);
        }
        own
    }

    fn reads_at(&self, spot: Spot) -> Sequence<Terms> {
        let mut kept = Terms::new(0.0f32);
        #[comptime]
        if let ComptimeOption::Some(mask) = &self.dropout.value {
            let salt = mask.salt(spot.row);
            #[unroll]
            for lane in 0..kept.vector_size() {
                kept.insert(lane, mask.factor(salt, spot.k + lane));
            }
        }
        let mut values = Sequence::new();
        #[unroll]
        for nth in 0..self.reads.len() {
            let cell = self.reads.index(nth);
            if comptime![cell.port.is_some()] {
                values.push(self.ports.inner.index(comptime![cell.port.unwrap()]).read(cell.start, spot));
            } else {
                values.push(kept);
            }
        }
        values
    }
}

#[cube]
impl Pass for Values {
    fn visit(pass: &mut Self, spots: &Sequence<Spot>, state: &mut PartialState) {
        // A formula may hold totals before its last term, which then comes of none of them.
        let terms = pass.at_each(spots, &totals(&*state));
        #[unroll]
        for nth in 0..terms.len() {
            add_terms(state, terms.index(nth), nth);
        }
    }
}

#[derive(CubeType, CubeLaunch)]
pub(super) struct Results {
    values: Values,
    ports: Many<Memory>,
    cells: Sequence<Cell>,
    #[cube(comptime)]
    along_k: bool,
}

#[cube]
impl Results {
    /// All loads come before any store, which a compiler would otherwise have to keep them behind.
    pub(super) fn write(&mut self, spots: &Sequence<Spot>, totals: &Sequence<Terms>) {
        let values = self.values.at_each(spots, totals);
        #[unroll]
        for position in 0..self.cells.len() {
            let cell = self.cells.index(position);
            let (start, port) = (cell.start, self.ports.index_mut(comptime![cell.port.unwrap()]));
            #[unroll]
            for nth in 0..spots.len() {
                port.write(start, spots[nth], values.index(position)[nth]);
            }
        }
    }
}

#[cube]
impl Pass for Results {
    fn visit(pass: &mut Self, spots: &Sequence<Spot>, state: &mut PartialState) {
        pass.write(spots, &totals(&*state));
    }
}

#[cube]
impl Finish for Results {
    fn finish(results: &mut Self, row: usize, _part: usize, state: PartialState, #[comptime] _cells: usize) {
        let mut spots = Sequence::new();
        spots.push(Spot { row, k: 0usize, line: 0usize, along_k: comptime![results.along_k] });
        results.write(&spots, &totals(&state));
    }
}

/// The state's fields. In a row that is not finite too, they are what two reductions in turn would give.
#[cube]
fn totals(state: &PartialState) -> Sequence<Terms> {
    let mut totals = Sequence::new();
    let nan = Terms::new(f32::reinterpret(comptime![f32::NAN.to_bits()].runtime()));
    if comptime![matches!(state.combiner, Combiner::Exponentials { .. })] {
        let lowest = comptime![f32::NEG_INFINITY.to_bits()];
        let is_masked = state.b.equal(&Terms::new(0.0f32));
        let has_nan = are_nan(state.b).vec_and(state.a.less_equal(&Terms::new(f32::MAX)));
        let greatest = select_many(has_nan, state.b, state.a);
        totals.push(select_many(is_masked, Terms::new(f32::reinterpret(lowest.runtime())), greatest));
        totals.push(select_many(is_masked, nan, state.b));
    } else if comptime![state.combiner == Combiner::Moments] {
        totals.push(state.a);
        // A shader compiler may take an infinity's distance from itself for 0.
        totals.push(select_many(are_finite(state.d), state.b, nan));
        totals.push(state.c);
        totals.push(state.d);
    } else {
        #[unroll]
        for nth in 0..4usize {
            totals.push(state.field(nth));
        }
    }
    totals
}
