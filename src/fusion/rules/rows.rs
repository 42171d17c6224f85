//! Reductions of each row along any axes, with any element-wise operations on either side.
//!
//! That is what norms, softmaxes and their gradients come to, however they are written.

use std::sync::LazyLock;

use super::feeders::PATIENCE;
use super::sweep::{Region, Sweep};
use crate::bridge::cells::Cells;
use crate::fusion::graph::{Function, Node, ONE, Op, Set};
use crate::fusion::matching::Match;
use crate::fusion::pattern::{Pattern, variables};
use crate::fusion::schedule::{Kernel, Running};
use crate::kernels::formula::Unary::{self, Exp, Log, Sqrt};
use crate::kernels::reduce::Reducer::{Max, Mean, Sum};
use crate::tile::Combiner;

/// A partial state holds this many sums.
const MOST_SUMS: usize = 3;

/// The terms of the reductions that one pass gives along with a mean, and along with a maximum.
static SECOND_TERMS: LazyLock<[Pattern; 2]> = LazyLock::new(|| {
    let [x, first] = variables();
    let distance = x - first.viewed();
    [(distance * distance).viewed(), distance.apply(Exp).viewed()]
});

pub fn widest(m: &mut Match<'_>) -> Option<Kernel> {
    rows(m, true)
}

/// A softmax or a standardisation by itself, for when the device cannot bind all that lies around it. Apart, Burn would
/// round the mean and add epsilon in the input's type.
pub fn narrowest(m: &mut Match<'_>) -> Option<Kernel> {
    rows(m, false)
}

fn rows(m: &mut Match<'_>, is_widest: bool) -> Option<Kernel> {
    let (graph, first, Op::Reduce(reducer @ (Sum | Mean | Max), dims)) = (m.graph, m.anchor, &m.anchor.op) else {
        return None;
    };
    let (terms, second) = (first.inputs[0], second(m, first));
    (dims.iter().any(|it| graph.shape(terms)[*it] != ONE) && (is_widest || second.is_some())).then_some(())?;
    m.own |= second.unwrap_or_default();
    let mut region = Region::around(graph, terms);
    region.follow(m, first);
    for node in m.later() {
        let sums = graph.those(m.own, |it| matches!(it.op, Op::Reduce(..)));
        let may_join =
            second.is_none() && *reducer != Max && sums.positions().count() < MOST_SUMS && !node.sources.meets(sums);
        if may_join
            && is_sum_like(m, node, first)
            && m.effort_until(node.position) <= PATIENCE
            && self::second(m, node).is_none()
            && m.take(node)
        {
            region.add_terms(graph, node.inputs[0]);
        }
        if region.follow(m, node) && !is_widest && second.is_some_and(|it| it.end() <= node.position) {
            break;
        }
    }
    m.wait(PATIENCE);
    region.trim(m);
    // A maximum is served only as the shift of a sum of exponentials.
    let is_whole = region.spreads(m) && second.map_or(*reducer != Max, |it| (it - m.own).is_empty());
    m.take_feeders(|node, own| match is_widest {
        true => graph.is_private(node.result(), own) || region.could_write(graph, node),
        false => graph.is_private(node.result(), own) && node.is_view(),
    });
    is_whole.then_some(())?;

    // Burn's batch norm reduces a view that has the channels first.
    let mut views = Region::lineage(graph, terms).map(|it| it.0).take_while(|it| it.is_view());
    let is_by_channel =
        views.any(|it| matches!(&it.op, Op::Permute(axes) if axes[0] == 1) && m.sole_reader(it.result()).is_some());
    let has = |function: Unary| graph.each(m.own).any(|it| it.function() == Some(Function::Unary(function)));
    let (combiner, name) = match (second, reducer) {
        (Some(_), Max) => (Combiner::Exponentials { weighed: false }, if has(Log) { "log-softmax" } else { "softmax" }),
        (Some(_), _) => (Combiner::Moments, if is_by_channel { "batch-norm" } else { "layer-norm" }),
        _ if is_by_channel => (Combiner::Sums(0), "batch-norm-backward"),
        _ => (Combiner::Sums(0), if has(Sqrt) { "rms-norm" } else { "sum-and-sweep" }),
    };
    let (rank, dims) = (graph.shape(terms).len(), dims.clone());
    let is_image = is_by_channel || dims != [rank - 1];
    let kept = Vec::from_iter((0..rank).filter(|it| !dims.contains(it)));
    let cells = move |run: &Running<'_>| Some(vec![Cells::of(run.shape(terms), &[&kept, &dims])]);
    Sweep { name, combiner: Some(combiner), is_image, seed: terms, cells: Box::new(cells) }.kernel(m)
}

/// Whether `node` is a sum or a mean over the same rows as `first`.
fn is_sum_like(m: &Match<'_>, node: &Node, first: &Node) -> bool {
    let (Op::Reduce(Sum | Mean, dims), Op::Reduce(_, first_dims)) = (&node.op, &first.op) else { return false };
    dims == first_dims && m.graph.shape(node.inputs[0]) == m.graph.shape(first.inputs[0])
}

/// The nodes of a variance that comes of the mean `first`, or of a sum of exponentials that comes of the maximum `first`.
fn second(m: &Match<'_>, first: &Node) -> Option<Set> {
    let Op::Reduce(reducer @ (Mean | Max), _) = first.op else { return None };
    m.later().filter(|it| is_sum_like(m, it, first)).find_map(|node| {
        let found = SECOND_TERMS[usize::from(reducer == Max)].find(m, node.inputs[0])?;
        (found.tensor(1) == Some(first.result())).then_some(found.nodes | Set::of(node.position))
    })
}
