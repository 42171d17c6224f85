//! `softmax(f(query @ key)) @ value`, for any element-wise `f`, at any rank and with any views between the steps.
//!
//! One more score may be joined to each row and cut from its weights. Exporters also scale the query and the key before
//! their product, and replace weights that are NaN with zeros. A chain whose scores have to be stored after all
//! is a near miss, which the report tells of.

mod chain;

use std::sync::LazyLock;

use burn::backend::DType;
use burn_ir::ScalarIr;

use self::chain::{Chain, factor};
use super::heads::take_views;
use crate::fusion::bound::Bound;
use crate::fusion::graph::{Function, HEAVY, Node, ONE, Op, Operand, Set, Value};
use crate::fusion::matching::Match;
use crate::fusion::pattern::{Found, Pattern, variables};
use crate::fusion::schedule::{Kernel, kernel};
use crate::kernels::formula::{Binary, Unary};
use crate::kernels::reduce::Reducer::{ArgMax, Max, Sum};
use crate::{Reason, report};

/// The softmax, and the shift by a row's maximum that some models make before it too.
static SOFTMAX: LazyLock<[Pattern; 2]> = LazyLock::new(|| {
    let [scores] = variables();
    let shifted = scores - scores.reduce(Max);
    let terms = shifted.apply(Unary::Exp);
    [terms / terms.reduce(Sum), shifted]
});

pub fn rule(m: &mut Match<'_>) -> Option<Kernel> {
    let (graph, first) = (m.graph, Some(m.anchor).filter(|it| matches!(it.op, Op::Product) && it.is_served)?);
    first.inputs.iter().for_each(|it| take_views(m, *it));
    first.inputs.iter().for_each(|it| take_factor(m, *it));
    let (operand_views, second) = (m.own, second_product(m)?);
    let steps = graph.those(m.own & second.sources, |it| it.sources.has(first.position));
    let is_weights = |it: &Value| graph.maker(*it, steps).is_some();
    let side = second.inputs.iter().position(is_weights).filter(|it| !is_weights(&second.inputs[1 - it]))?;
    m.own = operand_views | steps | Set::of(second.position);
    take_views(m, second.inputs[1 - side]);
    let (weights, nan_weight) = unguarded(m, second.inputs[side]);
    let (operands, softmax) = ([first.inputs[0], first.inputs[1], second.inputs[1 - side]], softmax(m, weights));
    let made_for_operands = operands
        .iter()
        .filter_map(|it| m.maker(*it))
        .fold(Set::default(), |all, it| all | it.sources | Set::of(it.position));
    m.take_feeders(|node, own| graph.is_private(node.result(), own) && !made_for_operands.has(node.position));

    // Burn's module hands its weights out, and they are dropped only after the output projection. Autodiff keeps the
    // softmax's own intermediates, and waiting for those would only hold the queue back.
    let kept = Vec::from_iter(graph.results(m.own).filter(|it| *it != second.result()));
    let inner = softmax.as_ref().map_or(m.own, |(found, ..)| found.nodes - Set::of(found.nodes.end() - 1));
    if !kept.is_empty() && kept.iter().all(|it| graph[*it].end.is_none()) {
        let patience = if kept.iter().any(|it| graph.maker(*it, inner).is_some()) { 0 } else { 4 * HEAVY };
        m.waits = m.effort_until(Set::CAPACITY) <= patience;
    }
    let chain = softmax.filter(|_| second.is_served).ok_or(Reason::OtherWeights).map(|(found, scores, weighing)| {
        let (scaling, dim) = (scaling(m), found.reduced[0][0]);
        Chain { first: first.position, scaling, scores, dim, weighing, nan_weight, second: second.position, side }
    });
    let (chain, product) = (if kept.is_empty() { chain } else { Err(Reason::ScoresKept) }, first.result());
    let mut bound = Bound::new();
    kernel(move |run| {
        let place = chain.is_ok().then(|| bound.place(run, run.left)).flatten();
        (place.as_deref().is_some_and(Option::is_some) || !run.meets_an_empty_tensor()).then_some(())?;
        chain.as_ref().map_err(Reason::clone).and_then(|it| it.run(run, place)).unwrap_or_else(|reason| {
            let setting = run.setting;
            report::record_near_miss(&setting.tuner.name, setting.graph.dtype(product), run.shape(product), reason);
            None
        })
    })
}

/// Has the rule take a multiplication by one number that makes `operand` for it alone, and the views before that.
fn take_factor(m: &mut Match<'_>, mut operand: Value) {
    while let Some(view) = m.graph.maker(operand, m.own) {
        operand = view.inputs[0];
    }
    let Some(node) = m.maker(operand).filter(|it| it.is_served && m.graph.is_private(operand, m.own)) else { return };
    // After a layer, the multiplication is free in that one's epilogue.
    let is_apart = |scaled: Value| m.maker(scaled).is_none_or(|it| it.is_view());
    if let Some((scaled, _)) = factor(m.graph, node).filter(|it| is_apart(it.0))
        && m.take(node)
    {
        take_views(m, scaled);
    }
}

/// The weights before `mask_fill(is_nan(weights), number)`, and that number.
fn unguarded(m: &Match<'_>, weights: Value) -> (Value, Option<ScalarIr>) {
    let guard = || {
        let Op::ElementWise(Function::Select, operands) = &m.graph.maker(weights, m.own)?.op else { return None };
        let [Operand::Tensor(mask), Operand::Scalar(number), Operand::Tensor(inner)] = operands[..] else {
            return None;
        };
        let test = m.graph.maker(mask, m.own)?;
        (test.function() == Some(Function::Unary(Unary::IsNan)) && test.inputs == [inner])
            .then_some((inner, Some(number)))
    };
    guard().unwrap_or((weights, None))
}

/// Follows all that comes of the first product, through a maximum, an exponential and a division, up to the next product.
fn second_product<'g>(m: &mut Match<'g>) -> Option<&'g Node> {
    let [mut has_maximum, mut has_exponential, mut has_weights] = [false; 3];
    for node in m.later().filter(|it| it.sources.has(m.anchor.position)).collect::<Vec<_>>() {
        let is = |function: Binary| node.function() == Some(Function::Binary(function));
        match node.op {
            Op::Product if has_weights => return Some(node),
            // Weights may be dropped out or masked. Sums of them belong to a loss or to a gradient.
            _ if has_weights && (is(Binary::Add) || is(Binary::Sub)) => return None,
            Op::Reduce(Max | ArgMax, _) | Op::Cat(_) if !has_exponential => {}
            Op::Reduce(Sum, _) if has_exponential && !has_weights => {}
            Op::Slice(_) if !has_weights => return None,
            _ if node.suits_formula() => {}
            _ => return None,
        }
        has_weights |= has_exponential && is(Binary::Div);
        has_exponential |= has_maximum && node.function() == Some(Function::Unary(Unary::Exp));
        has_maximum |= matches!(node.op, Op::Reduce(Max | ArgMax, _));
        m.own |= Set::of(node.position);
    }
    // A mask or a bias may be built before the softmax, and the values after it. Most products by one matrix are layers.
    let is_by_one_matrix = m.graph.is_of_rank(m.anchor.inputs[1], 2);
    let before_softmax = if is_by_one_matrix { HEAVY - 1 } else { 2 * HEAVY + 2 };
    m.wait(if has_maximum { 4 * HEAVY } else { before_softmax });
    None
}

/// The softmax along one dimension that gives `weights`, its scores, and the views and casts that come after it.
fn softmax(m: &Match<'_>, mut weights: Value) -> Option<(Found, Value, Set)> {
    let mut weighing = Set::default();
    let keeps_values = |it: &&Node| it.function().is_none_or(|it| it == Function::Same) && it.suits_formula();
    while let Some(node) = m.graph.maker(weights, m.own).filter(keeps_values) {
        (weights, weighing) = (*node.inputs.first()?, weighing | Set::of(node.position));
    }
    let found = SOFTMAX[0].find(m, weights)?;
    let is_along = |other: &Found| other.reduced.iter().all(|it| it.len() == 1 && *it == found.reduced[0]);
    // A sum that has become an alias names no dimension, and is the softmax's only if there is one key.
    let is_summed = |it: &Value| found.reduced.len() == 3 || m.graph.shape(*it)[found.reduced[0][0]] == ONE;
    let scores = found.tensor(0).filter(|it| is_along(&found) && is_summed(it))?;
    let unshifted = SOFTMAX[1].find(m, scores).filter(is_along).and_then(|it| it.tensor(0));
    Some((found, unshifted.unwrap_or(scores), weighing))
}

/// The nodes from the first product to its last multiplication by a scalar. The kernel has that scale for free.
fn scaling(m: &Match<'_>) -> Set {
    let (mut latest, mut passed, mut scaling) = (m.anchor, Set::default(), Set::default());
    while let Some(node) = m.sole_reader(latest.result()) {
        (latest, passed) = (node, passed | Set::of(node.position));
        match &node.op {
            Op::ElementWise(Function::Binary(Binary::Mul | Binary::Div), it) if matches!(it[1], Operand::Scalar(_)) => {
                scaling = passed
            }
            _ if node.is_view()
                || (node.function() == Some(Function::Same) && m.graph.dtype(node.result()) == DType::F32) => {}
            _ => break,
        }
    }
    scaling
}
