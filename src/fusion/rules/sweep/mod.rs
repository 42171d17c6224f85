//! What the rules share whose kernel is a formula over rows: which nodes it can hold, and how they become that formula.

mod assignment;
mod program;

use std::iter::successors;

pub use assignment::Assignment;
pub use program::Sweep;

use super::feeders::PATIENCE;
use crate::fusion::graph::{Function, Graph, Node, Op, Set, Value};
use crate::fusion::matching::Match;
use crate::kernels::formula::Binary;

/// A kernel holds no more nodes after its anchor.
const LONGEST: usize = 48;

/// The values that have a cell for each term, and those that have one for each row.
#[derive(Default)]
pub struct Region {
    terms: Vec<Value>,
    rows: Vec<Value>,
}

impl Region {
    pub fn around(graph: &Graph, terms: Value) -> Self {
        let mut region = Self::default();
        region.add_terms(graph, terms);
        region
    }

    /// Has the rule take the element-wise operations that follow `terms`, among those that it `admits`.
    pub fn grow(m: &mut Match<'_>, terms: Value, admits: impl Fn(&Node) -> bool) {
        let mut region = Self::around(m.graph, terms);
        m.later().filter(|it| admits(it)).for_each(|it| _ = region.follow(m, it));
        m.wait(PATIENCE);
        region.trim(m);
    }

    /// The nodes that `value` comes of cell by cell, from the last back, each with the input that has as many cells.
    pub fn lineage(graph: &Graph, value: Value) -> impl Iterator<Item = (&Node, Value)> {
        let step = |value: Value| {
            let maker = graph.maker(value, graph.all())?;
            let keeps_cells = |it: &&Value| match maker.op {
                Op::ElementWise(..) => graph.shape(**it) == graph.shape(value),
                _ => matches!(maker.op, Op::Reshape | Op::Permute(_)),
            };
            Some((maker, *maker.inputs.iter().find(keeps_cells)?))
        };
        successors(step(value), move |it| step(it.1))
    }

    pub fn add_terms(&mut self, graph: &Graph, terms: Value) {
        self.terms.extend(Self::lineage(graph, terms).map(|it| it.1).chain([terms]));
    }

    /// Has the rule take `node` if that goes on from its results. It tells whether the node is its own and gives terms.
    pub fn follow(&mut self, m: &mut Match<'_>, node: &Node) -> bool {
        let (graph, is_own) = (m.graph, m.own.has(node.position));
        // A power may begin the 16 operations of GELU's gradient, which have to be seen whole.
        let most = if node.function() == Some(Function::Binary(Binary::Pow)) { LONGEST - 16 } else { LONGEST };
        // Past other work, a node joins only in place of a result. A backward pass would otherwise have its terms stored early.
        let has_passed_work = || {
            graph
                .each(graph.all() - node.sources)
                .any(|it| it.effort > 0 && (m.own.end()..node.position).contains(&it.position))
        };
        let replaces =
            |it: &Value| graph.maker(*it, m.own).is_some() && graph.is_private(*it, m.own | Set::of(node.position));
        let may_join = node.suits_formula() && m.is_linked(node) && m.own.positions().count() < most;
        if !(is_own || (may_join && (node.inputs.iter().any(replaces) || !has_passed_work()))) {
            return false;
        }
        let is_among = |values: &[Value]| match node.op {
            Op::Reshape | Op::Permute(_) => values.contains(&node.inputs[0]),
            _ => node.inputs.iter().any(|it| values.contains(it) && graph.shape(*it) == graph.shape(node.result())),
        };
        let gives_rows = matches!(node.op, Op::Reduce(..)) || is_among(&self.rows);
        // A result that lies in another order than the terms would be written a cell at a time.
        let gives_terms = match node.op {
            Op::Reshape => is_among(&self.terms),
            Op::ElementWise(..) | Op::Expand => self.has_shape_of(graph, node.result()),
            _ => is_own && is_among(&self.terms),
        };
        if (gives_rows || gives_terms) && m.take(node) {
            if gives_rows { &mut self.rows } else { &mut self.terms }.push(node.result());
        }
        m.own.has(node.position) && !gives_rows
    }

    fn has_shape_of(&self, graph: &Graph, value: Value) -> bool {
        self.terms.iter().any(|it| graph.shape(*it) == graph.shape(value))
    }

    /// Whether the kernel could store the result of this node from before its reductions, as it does a residual sum.
    pub fn could_write(&self, graph: &Graph, node: &Node) -> bool {
        let is_arithmetic = node.function().is_some() && !node.inputs.is_empty();
        is_arithmetic && graph.dtype(node.result()).is_float() && self.has_shape_of(graph, node.result())
    }

    /// Whether a reduction's result has reached every term. The rule has not yet taken what feeds it.
    pub fn spreads(&self, m: &Match<'_>) -> bool {
        self.terms.iter().any(|it| m.graph.maker(*it, m.own).is_some_and(|it| it.function().is_some()))
    }

    /// Gives back the nodes whose results the kernel cannot store, or that are better made elsewhere.
    pub fn trim(&self, m: &mut Match<'_>) {
        let graph = m.graph;
        let is_unwanted = |node: &&Node, own: Set| {
            let (readers, is_stored) = (graph[node.result()].readers, !graph.is_private(node.result(), own));
            // A reduction's prologue can make it from tensors that are stored anyway.
            let is_only_reduced =
                graph.is_private(node.result(), graph.those(readers - own, |it| matches!(it.op, Op::Reduce(..))));
            let suits_a_prologue = is_only_reduced
                && node.inputs.iter().all(|it| graph.maker(*it, own).is_none() || !graph.is_private(*it, own));
            let is_last = !readers.meets(own) && (node.is_view() || suits_a_prologue);
            is_stored && node.suits_formula() && (is_last || graph.dtype(node.result()).is_bool())
        };
        while let Some(node) = graph.each(m.own).rfind(|it| is_unwanted(it, m.own)) {
            m.own = graph.those(m.own - Set::of(node.position), |it| !it.ancestors.has(node.position));
        }
    }
}
