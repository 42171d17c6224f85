//! A rotary embedding that is written with slices, in halves or interleaved: `x * cos + cat(-x₂, x₁) * sin`, or
//! `cat(x₁ * cos - x₂ * sin, x₂ * cos + x₁ * sin)`, or any other element-wise operations around such a `cat`.

use burn_std::tensor::contiguous_strides;

use super::sweep::{Region, Sweep};
use crate::bridge::cells::Cells;
use crate::fusion::graph::{Function, Node, Op, Set};
use crate::fusion::matching::Match;
use crate::fusion::schedule::{Kernel, Running};
use crate::kernels::formula::Binary::{Mul, Sub};

pub fn rule(m: &mut Match<'_>) -> Option<Kernel> {
    let (graph, Op::Cat(dim), &[first, second]) = (m.graph, &m.anchor.op, &m.anchor.inputs[..]) else { return None };
    let (joined, rank) = (m.anchor.result(), dim + 1);
    let joins_halves = graph.shape(first) == graph.shape(second) && graph.shape(first).len() == rank;
    (joins_halves && m.anchor.is_served && graph.dtype(joined).is_float()).then_some(())?;
    // The tensor that is sliced is read as it is. Its own arithmetic belongs to the layer or the norm before.
    let slices = graph.those(m.anchor.sources, |it| matches!(it.op, Op::Slice(_)));
    let feeds = |node: &Node, own: Set| {
        let is_sliced = graph.each(slices).any(|it| it.sources.has(node.position));
        graph.is_private(node.result(), own) && !(is_sliced && node.function().is_some())
    };
    m.take_feeders(feeds);
    let negates = |it: &Node| {
        it.function() == Some(Function::Binary(Sub))
            || (it.function() == Some(Function::Binary(Mul)) && it.inputs.len() == 1)
    };
    (slices.positions().count() >= 2 && graph.each(m.own).any(negates)).then_some(())?;
    Region::grow(m, joined);
    m.take_feeders(feeds);

    // A term is a pair, with a cell from each part.
    let cells = move |run: &Running<'_>| {
        let (part, dims) = (run.shape(first), Vec::from_iter(0..rank));
        let (rows, terms) = dims.split_at(part.iter().rposition(|it| *it > 1).unwrap_or(0));
        let cells = Cells::of(part, &[rows, terms]).under(part, &contiguous_strides(run.shape(joined)))?;
        Some(vec![cells.clone(), cells.moved_by(part[rank - 1])])
    };
    Sweep { name: "rotary", combiner: None, is_image: false, seed: joined, cells: Box::new(cells) }.kernel(m)
}
