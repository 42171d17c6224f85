//! `f(x @ w₁ + b₁, x @ w₂ + b₂)` for any element-wise `f`, as in a gated MLP.

use super::layers::{self, Layer};
use crate::bridge::cells::Cells;
use crate::bridge::layout::reshaped;
use crate::fusion::bound::Bound;
use crate::fusion::graph::Value;
use crate::fusion::lowering::Lowering;
use crate::fusion::matching::Match;
use crate::fusion::schedule::{Kernel, Running, kernel};
use crate::kernels::formula::{Formula, Node};
use crate::kernels::matmul::Group;
use crate::tile::Axis;

pub fn rule(m: &mut Match<'_>) -> Option<Kernel> {
    let (graph, mut layers, mut joined) = (m.graph, vec![Layer::take(m, m.anchor, &[])?], None);
    let (shape, dtype) = (graph.shape(layers[0].result), graph.dtype(layers[0].result));
    for node in m.later() {
        let is_second = layers.len() == 1 && node.outputs.iter().all(|it| graph.shape(*it) == shape);
        if let Some(layer) = is_second.then(|| Layer::take(m, node, &layers)).flatten() {
            layers.push(layer);
        } else if m.own.has(node.position) || (node.effort == 0 && !m.is_linked(node)) {
            continue;
        } else if !(node.suits_formula()
            && node.inputs.iter().all(|it| graph.maker(*it, m.own).is_some())
            && m.take(node))
        {
            break;
        } else if layers.len() == 2 && node.function().is_some() && graph.results(m.own).eq([node.result()]) {
            joined = (graph.dtype(node.result()) == dtype).then_some((m.own, node.result())).or(joined);
        }
    }
    m.wait(0);
    let result;
    (m.own, result) = joined?;
    let mut bound = Bound::new();
    kernel(move |run| {
        (layers::rows(run, &layers[0]) <= Group::MAX_ROWS).then_some(())?;
        let joined = layers::compute(run, &layers, &mut bound, || gate(run, &layers, result).map(Some))?.remove(0);
        run.give([(result, reshaped(joined, run.shape(result))?)])
    })
}

/// The formula with its last node, unless it joins cells that lie at different places of the two layers.
fn gate(run: &Running<'_>, layers: &[Layer], result: Value) -> Option<(Formula, usize)> {
    let count: usize = run.shape(result).iter().product();
    (count > 0 && count == run.shape(layers[0].result).iter().product::<usize>()).then_some(())?;
    let (mut lowering, cells) = (Lowering::new(run), Cells { axes: vec![Axis::new([(count, 1)])], start: 0 });
    for (nth, layer) in layers.iter().enumerate() {
        let total = lowering.formula.push(Node::Total(nth));
        let stored = lowering.round(total, layer.result);
        lowering.define(layer.result, Some(cells.clone()), stored);
    }
    let last = lowering.at(result, cells)?;
    lowering.reads.is_empty().then_some((lowering.formula, last))
}
