//! One step of a recurrent cell: layers of its input, layers of its state, and any element-wise gates that join them.
//!
//! The layers of each of the two are one launch, and the gates a third. The step is read where it lies in the sequence, and
//! its result is written where it goes.

use super::layers::{self, Layer};
use super::sweep::{Assignment, Region, Sweep};
use crate::bridge::cells::Cells;
use crate::fusion::capture;
use crate::fusion::graph::{Op, Set};
use crate::fusion::matching::Match;
use crate::fusion::schedule::{Kernel, Running, kernel};

/// An LSTM has this many gates. Each layer is a copy of the mainloop in the kernel.
const MOST_LAYERS: usize = 4;

pub fn rule(m: &mut Match<'_>) -> Option<Kernel> {
    let (graph, mut groups) = (m.graph, vec![vec![Layer::take(m, m.anchor, &[])?]]);
    let (seed, mut assignment) = (groups[0][0].result, None);
    for node in m.later() {
        let is_alike = node.outputs.iter().all(|it| graph.shape(*it) == graph.shape(seed));
        let is_taken = match node.op {
            _ if m.own.has(node.position) => true,
            Op::Reshape if m.is_linked(node) => m.take(node),
            _ if node.effort == 0 => true,
            _ if assignment.is_some() => false,
            Op::Product => {
                let nth = groups.iter().position(|it| it[0].tokens == node.inputs[0]).unwrap_or(groups.len());
                let has_room = nth < 2 && groups.get(nth).is_none_or(|it| it.len() < MOST_LAYERS);
                let layer = (has_room && is_alike).then(|| Layer::take(m, node, &[])).flatten();
                groups.extend((layer.is_some() && nth == groups.len()).then(Vec::new));
                layer.map(|it| groups[nth].push(it)).is_some()
            }
            Op::ElementWise(..) => is_alike && node.suits_formula() && m.is_linked(node) && m.take(node),
            _ => {
                let is_last =
                    |it: &Assignment| graph.maker(it.value, m.own).is_some() && graph.maker(it.old, m.own).is_none();
                assignment = Assignment::of(graph, node).filter(is_last).filter(|_| m.take(node));
                assignment.is_some()
            }
        };
        if !is_taken {
            break;
        }
    }
    (groups.len() == 2).then_some(())?;
    m.wait(0);
    groups.iter().all(|it| it.len() > 1).then_some(())?;

    let nodes_of = |group: &[Layer]| group.iter().fold(Set::default(), |all, it| all | it.nodes);
    let mut parts = Vec::from_iter(groups.iter().map(|it| nodes_of(it)));
    Region::around(graph, seed).trim(m);
    m.own = m.own - parts[0] - parts[1];
    graph.each(m.own).any(|it| parts.iter().all(|part| it.sources.meets(*part))).then_some(())?;
    let cells = move |run: &Running<'_>| {
        let last = run.shape(seed).len() - 1;
        Some(vec![Cells::of(run.shape(seed), &[&Vec::from_iter(0..last), &[last]])])
    };
    let mut gates = Sweep { name: "gates", combiner: None, is_image: false, seed, cells: Box::new(cells) }.kernel(m)?;
    for (part, group) in parts.iter_mut().zip(&groups) {
        let (mut tokens, mut readers) = (group[0].tokens, *part);
        while let Some(view) = m.maker(tokens).filter(|it| it.is_view() || matches!(it.op, Op::Slice(_)))
            && graph.is_private(tokens, readers)
        {
            (tokens, readers) = (view.inputs[0], readers | Set::of(view.position));
        }
        (*part, m.own) = (readers, m.own | readers);
    }
    kernel(move |run| {
        (!run.meets_an_empty_tensor()).then_some(())?;
        for (part, group) in parts.iter().zip(&groups) {
            let results = layers::compute_in_view(run, group)?;
            // The results lie in one buffer, which a captured graph that reads one of them has to know.
            capture::shares(&results[0], run.context);
            run.give(group.iter().map(|it| it.result).zip(results))?;
            run.left = run.left - *part;
        }
        gates(run)
    })
}
