//! Burn's `RotaryEncoding`: `sum((pairs @ signs) * table)`, with reshapes between, where each sum has two terms.
//!
//! The kernel reads the signs like any operand, so their values need not be Burn's.

use super::feeders::PATIENCE;
use super::sweep::{Region, Sweep};
use crate::bridge::cells::Cells;
use crate::fusion::graph::{Function, Node, Op};
use crate::fusion::matching::Match;
use crate::fusion::schedule::{Kernel, Running};
use crate::kernels::formula::Binary::Mul;
use crate::kernels::reduce::Reducer::Sum;

pub fn rule(m: &mut Match<'_>) -> Option<Kernel> {
    let (graph, Op::Product, &[pairs, signs]) = (m.graph, &m.anchor.op, &m.anchor.inputs[..]) else { return None };
    (m.anchor.is_served && graph.is_of_rank(signs, 2)).then_some(())?;
    let has_pairs = |it: &Node| it.inputs.iter().any(|it| graph.shape(*it).last() == graph.shape(pairs).last());
    let is_layout =
        |it: &Node, own| graph.is_private(it.result(), own) && it.function().is_none_or(|it| it == Function::Same);
    m.take_feeders(is_layout);
    let scaled = next(m, m.anchor).filter(|it| it.function() == Some(Function::Binary(Mul)) && has_pairs(it))?;
    let rank = graph.shape(scaled.result()).len();
    let sum =
        next(m, scaled).filter(|it| matches!(&it.op, Op::Reduce(Sum, dims) if *dims == [rank - 1]) && has_pairs(it))?;
    let turned = sum.result();
    Region::grow(m, turned, |_| true);
    m.take_feeders(is_layout);

    // A term is a pair of neighbouring features.
    let cells = move |run: &Running<'_>| {
        let [rows @ .., features, 1] = run.shape(turned) else { return None };
        let cells = Cells::of(&[rows.iter().product(), features / 2, 2], &[&[0], &[1]]);
        features.is_multiple_of(2).then(|| vec![cells.clone(), cells.moved_by(1)])
    };
    Sweep { name: "rotary", combiner: None, is_image: false, seed: turned, cells: Box::new(cells) }.kernel(m)
}

/// Has the rule take the one operation that reads the result of `node`, past any reshapes.
fn next<'g>(m: &mut Match<'g>, node: &Node) -> Option<&'g Node> {
    let Some(reader) = m.sole_reader(node.result()) else {
        m.wait(PATIENCE);
        return None;
    };
    m.take(reader).then_some(())?;
    if matches!(reader.op, Op::Reshape) { next(m, reader) } else { Some(reader) }
}
