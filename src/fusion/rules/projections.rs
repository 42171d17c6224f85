//! `x @ w₁ + b₁`, `x @ w₂ + b₂` and perhaps a third, as the projections of an attention are.

use super::layers::{self, Layer};
use crate::fusion::bound::Bound;
use crate::fusion::capture;
use crate::fusion::graph::{Op, Set};
use crate::fusion::matching::Match;
use crate::fusion::schedule::{Kernel, kernel};
use crate::kernels::matmul::Group;

/// An attention has three projections, and waiting for a fourth would hold up every one.
const MOST_LAYERS: usize = 3;
/// A layer of more multiplications than this for each processor takes longer than a launch does. It is then worth its own
/// choice of kernel, Burn's among them.
const MOST_WORK: usize = 1 << 22;
/// This is room for a norm and a rotary embedding of one projection before the next.
const PATIENCE: usize = 16;

pub fn rule(m: &mut Match<'_>) -> Option<Kernel> {
    let (graph, mut layers) = (m.graph, vec![Layer::take(m, m.anchor, &[])?]);
    let viewed =
        std::iter::successors(Some(layers[0].tokens), |it| Some(m.maker(*it).filter(|it| it.is_view())?.inputs[0]));
    let patience = if viewed.into_iter().any(|it| graph[it].end.is_none()) { PATIENCE } else { 0 };
    m.waits = true;
    for node in m.later() {
        if layers.len() == MOST_LAYERS || m.effort_until(node.position) > PATIENCE {
            break;
        }
        match Layer::take(m, node, &layers) {
            Some(layer) => layers.push(layer),
            None if node.effort == 0 || node.sources.meets(m.own) => {}
            None => {
                m.waits = false;
                break;
            }
        }
    }
    m.waits &= m.effort_until(Set::CAPACITY) <= if layers.len() == MOST_LAYERS { 0 } else { patience };
    // A layer whose result goes straight into arithmetic does better alone, with that in its epilogue.
    let is_arithmetic = |layer: &Layer| {
        graph.each(graph[layer.result].readers).any(|it| matches!(it.op, Op::ElementWise(..) | Op::Reduce(..)))
    };
    if let Some(nth) = layers.iter().position(is_arithmetic) {
        layers.truncate(nth);
        m.waits = false;
    }
    m.own = layers.iter().fold(Set::of(m.anchor.position), |all, it| all | it.nodes);
    (layers.len() > 1).then_some(())?;
    let mut bound = Bound::new();
    kernel(move |run| {
        let (rows, weights) = (layers::rows(run, &layers[0]), run.shape(layers[0].weight).iter().product());
        (rows <= Group::MAX_ROWS || rows.saturating_mul(weights) <= MOST_WORK * run.setting.tuner.hardware.processors)
            .then_some(())?;
        let results = layers::compute(run, &layers, &mut bound, || Some(None))?;
        // The results lie in one buffer, which a captured graph that reads one of them has to know.
        capture::shares(&results[0], run.context);
        run.give(layers.iter().map(|it| it.result).zip(results))
    })
}
