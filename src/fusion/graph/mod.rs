//! A stretch of Burn's queue as a graph, which knows who makes, reads and ends each tensor.
//!
//! The queue names each extent by an id, so it shows which extents are equal and which are [`ONE`]. Sizes, strides and
//! scalars are known only when a block runs.

mod decode;
mod set;

use std::ops::Index;

use burn::backend::DType;
use burn_ir::{OperationIr, TensorId, TensorIr, TensorStatus};
pub use decode::*;
pub use set::Set;

use crate::bridge::element;
use crate::kernels::element_wise::Function::Remainder;
use crate::kernels::formula::Binary;

/// The id of an extent of 1.
pub const ONE: usize = 0;
/// The effort of a product or of a whole layer, where an element-wise operation takes 1.
pub const HEAVY: usize = 12;

/// A tensor of the graph.
pub type Value = TensorId;

#[derive(Clone)]
pub struct Facts {
    pub ir: TensorIr,
    maker: Option<usize>,
    /// A drop does not count as a reader.
    pub readers: Set,
    /// The node after which nothing can read it, unless it outlives the graph.
    pub end: Option<usize>,
}

#[derive(Clone)]
pub struct Node {
    pub position: usize,
    pub ir: OperationIr,
    pub op: Op,
    pub inputs: Vec<Value>,
    pub outputs: Vec<Value>,
    /// The nodes that its inputs come of, however far back.
    pub sources: Set,
    /// The nodes that have to run before it: its sources, and the other readers of a tensor that it may overwrite.
    pub ancestors: Set,
    /// Roughly what it costs to run. Views and drops cost nothing, and neither does the cast of a weight vector.
    pub effort: usize,
    /// Whether tile kernels take its tensors, which are then floats or masks.
    pub is_served: bool,
}

impl Node {
    /// The first result of a node that has one.
    pub fn result(&self) -> Value {
        self.outputs[0]
    }

    pub fn is_view(&self) -> bool {
        matches!(self.op, Op::Reshape | Op::Permute(_) | Op::Expand)
    }

    pub fn function(&self) -> Option<Function> {
        if let Op::ElementWise(function, _) = self.op { Some(function) } else { None }
    }

    /// Whether a formula can hold it. A remainder takes a loop, after which a plane's units could not shuffle.
    pub fn suits_formula(&self) -> bool {
        let is_loop_free = self.function().is_some_and(|it| it != Function::Binary(Binary::Mended(Remainder)));
        self.is_served && (is_loop_free || self.is_view() || matches!(self.op, Op::Slice(_)))
    }
}

#[derive(Clone, Default)]
pub struct Graph {
    pub nodes: Vec<Node>,
    /// By id, which Burn counts up from the head of its queue.
    tensors: Vec<Option<Facts>>,
}

fn place(tensors: &mut Vec<Option<Facts>>, value: Value) -> &mut Option<Facts> {
    let nth = value.value() as usize;
    tensors.resize(tensors.len().max(nth + 1), None);
    &mut tensors[nth]
}

impl Graph {
    pub fn push(&mut self, operation: &OperationIr) {
        let (position, ir) = (self.nodes.len(), simplified(operation));
        let (op, mut sources, mut ancestors) = (Op::of(&ir), Set::default(), Set::default());
        let new = |it: &TensorIr, maker| Facts { ir: it.clone(), maker, readers: Set::default(), end: None };
        for input in ir.inputs() {
            let facts = place(&mut self.tensors, input.id).get_or_insert_with(|| new(input, None));
            let mut earlier = Set::from_iter(facts.maker);
            sources |= facts.maker.map_or(sources, |it| earlier | self.nodes[it].sources);
            if input.status == TensorStatus::ReadWrite || matches!(op, Op::Drop) {
                (facts.end, earlier) = (Some(position), earlier | (facts.readers - Set::of(position)));
            }
            ancestors = earlier.positions().fold(ancestors | earlier, |all, it| all | self.nodes[it].ancestors);
            facts.readers |= Set::from_iter((!matches!(op, Op::Drop)).then_some(position));
        }
        ir.outputs().for_each(|it| *place(&mut self.tensors, it.id) = Some(new(it, Some(position))));
        let effort = match (&op, &ir) {
            (Op::Reshape | Op::Permute(_) | Op::Expand | Op::Slice(_) | Op::Drop, _) | (_, OperationIr::Init(_)) => 0,
            (Op::ElementWise(Function::Same, _), _) if ir.inputs().any(|it| it.shape.rank() == 1) => 0,
            (Op::Product, _) | (_, OperationIr::Module(_) | OperationIr::Custom(_)) => HEAVY,
            _ => 1,
        };
        let is_served = ir.nodes().iter().all(|it| it.dtype.is_bool() || element(it.dtype, it.dtype).is_ok());
        let (inputs, outputs) = (ir.inputs().map(|it| it.id).collect(), ir.outputs().map(|it| it.id).collect());
        self.nodes.push(Node { position, ir, op, inputs, outputs, sources, ancestors, effort, is_served });
    }

    pub fn all(&self) -> Set {
        (0..self.nodes.len()).collect()
    }

    pub fn each(&self, nodes: Set) -> impl DoubleEndedIterator<Item = &Node> + Clone {
        nodes.positions().map(|it| &self.nodes[it])
    }

    pub fn those(&self, nodes: Set, is_wanted: impl Fn(&Node) -> bool) -> Set {
        self.each(nodes).filter(|it| is_wanted(it)).map(|it| it.position).collect()
    }

    pub fn operations(&self, nodes: Set) -> Vec<OperationIr> {
        self.each(nodes).map(|it| it.ir.clone()).collect()
    }

    /// The node that makes `value`, if that is one of those `among`.
    pub fn maker(&self, value: Value, among: Set) -> Option<&Node> {
        self[value].maker.filter(|it| among.has(*it)).map(|it| &self.nodes[it])
    }

    /// Whether `node` reads what one of the `makers` gives.
    pub fn reads(&self, node: &Node, makers: Set) -> bool {
        node.inputs.iter().any(|it| self.maker(*it, makers).is_some())
    }

    /// Whether only these `readers` ever see `value`, so that a kernel which runs them need not store it.
    pub fn is_private(&self, value: Value, readers: Set) -> bool {
        self[value].end.is_some() && (self[value].readers - readers).is_empty()
    }

    /// The results of these nodes that have to be stored.
    pub fn results(&self, nodes: Set) -> impl Iterator<Item = Value> {
        self.each(nodes).flat_map(|it| it.outputs.iter().copied()).filter(move |it| !self.is_private(*it, nodes))
    }

    /// The tensors that these nodes read or drop for the last time.
    pub fn ended_by(&self, nodes: Set) -> Vec<Value> {
        self.inputs_where(nodes, |it| self[it].end.is_some_and(|end| nodes.has(end)))
    }

    /// The tensors that these nodes read, and that others have made.
    pub fn leaves(&self, nodes: Set) -> Vec<Value> {
        self.inputs_where(self.those(nodes, |it| !matches!(it.op, Op::Drop)), |it| self.maker(it, nodes).is_none())
    }

    fn inputs_where(&self, nodes: Set, is_wanted: impl Fn(Value) -> bool) -> Vec<Value> {
        let all = self.each(nodes).flat_map(|it| it.inputs.iter().copied());
        let mut inputs: Vec<Value> = all.filter(|it| is_wanted(*it)).collect();
        inputs.sort_unstable();
        inputs.dedup();
        inputs
    }

    pub fn shape(&self, value: Value) -> &[usize] {
        &self[value].ir.shape
    }

    pub fn dtype(&self, value: Value) -> DType {
        self[value].ir.dtype
    }

    /// Whether all but the last `rank` extents of `value` are 1.
    pub fn is_of_rank(&self, value: Value, rank: usize) -> bool {
        self.shape(value).iter().rev().skip(rank).all(|it| *it == ONE)
    }
}

impl Index<Value> for Graph {
    type Output = Facts;
    fn index(&self, value: Value) -> &Facts {
        self.tensors[value.value() as usize].as_ref().expect("the graph names this tensor")
    }
}
