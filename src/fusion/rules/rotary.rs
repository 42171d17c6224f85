//! A rotary embedding that is written with slices, in halves or interleaved: `x * cos + cat(-x₂, x₁) * sin`, or
//! `cat(x₁ * cos - x₂ * sin, x₂ * cos + x₁ * sin)`, or any other element-wise operations around such a `cat`.

use super::sweep::{Region, Sweep};
use crate::bridge::cells::Cells;
use crate::fusion::graph::{Function, Node, Op, Set};
use crate::fusion::matching::Match;
use crate::fusion::schedule::{Kernel, Running};
use crate::kernels::formula::Binary::{Mul, Sub};
use crate::tile::Axis;

/// A unit writes at most this many cells for one term.
const MOST_PARTS: usize = 16;

pub fn whole(m: &mut Match<'_>) -> Option<Kernel> {
    rotary(m, false)
}

/// The features that are turned, joined again with those that are not.
pub fn partial(m: &mut Match<'_>) -> Option<Kernel> {
    rotary(m, true)
}

fn rotary(m: &mut Match<'_>, is_partial: bool) -> Option<Kernel> {
    let graph = m.graph;
    let joins_two = |it: &&Node| {
        let is_along_last = matches!(it.op, Op::Cat(dim) if dim + 1 == graph.shape(it.result()).len());
        is_along_last && it.inputs.len() == 2 && it.is_served && graph.dtype(it.result()).is_float()
    };
    let turning =
        Some(m.anchor).filter(joins_two).filter(|it| graph.shape(it.inputs[0]) == graph.shape(it.inputs[1]))?;
    // The tensor that is sliced is read as it is. Its own arithmetic belongs to the layer or the norm before.
    let slices = graph.those(turning.sources, |it| matches!(it.op, Op::Slice(_)));
    let feeds = |node: &Node, own: Set| {
        let is_sliced = graph.each(slices).any(|it| it.sources.has(node.position));
        graph.is_private(node.result(), own) && !(is_sliced && node.function().is_some())
    };
    m.take_feeders(feeds);
    let negates = |it: &Node| {
        [Some(Sub), Some(Mul).filter(|_| it.inputs.len() == 1)]
            .into_iter()
            .flatten()
            .any(|own| it.function() == Some(Function::Binary(own)))
    };
    (slices.positions().count() >= 2 && graph.each(m.own).any(negates)).then_some(())?;
    let last = if is_partial {
        m.later().find(|it| it.sources.has(turning.position) && !it.suits_formula()).filter(joins_two)?
    } else {
        turning
    };
    m.own |= graph.those(last.sources & m.free, |it| it.sources.has(turning.position)) | Set::of(last.position);
    let (half, joined) = (turning.inputs[0], last.result());
    Region::grow(m, joined, |_| true);
    m.take_feeders(feeds);

    // A term is a pair of turned features, with one cell from each further run of as many features.
    let cells = move |run: &Running<'_>| {
        let (pairs, step) = match run.shape(half) {
            [.., pairs, 1] => (*pairs, 2),
            other => (*other.last()?, 1),
        };
        let cells: usize = run.shape(joined).iter().product();
        let features = if is_partial { *run.shape(joined).last()? } else { 2 * pairs };
        (features.is_multiple_of(pairs * step) && features / pairs <= MOST_PARTS).then_some(())?;
        let axes = vec![Axis::new([(cells / features, features)]), Axis::new([(pairs, step)])];
        Some(
            (0..features)
                .filter(|it| it % (pairs * step) < step)
                .map(|start| Cells { axes: axes.clone(), start })
                .collect(),
        )
    };
    Sweep { name: "rotary", combiner: None, is_image: false, seed: joined, cells: Box::new(cells) }.kernel(m)
}
