//! A product that is read only to be multiplied by a thin matrix on either side, perhaps after a scale. The gradients of a
//! low-rank adapter are `(l @ r) @ bᵀ` and `aᵀ @ (l @ r)`, and the other order never forms the large matrix.

use burn::backend::DType;

use crate::bridge::{Choice, Matmul};
use crate::fusion::graph::{Function, HEAVY, Op, Operand, Set, is_alias};
use crate::fusion::matching::Match;
use crate::fusion::schedule::{Kernel, kernel};
use crate::kernels::formula::Binary;

/// A layer's bias gets its gradient in between.
const PATIENCE: usize = 1;

pub fn rule(m: &mut Match<'_>) -> Option<Kernel> {
    let (graph, Op::Product, &[left, right]) = (m.graph, &m.anchor.op, &m.anchor.inputs[..]) else { return None };
    let (mut large, mut scale) = (m.anchor.result(), None);
    (graph.shape(large).len() == 2 && m.anchor.is_served).then_some(())?;
    while let Some(node) = m.sole_reader(large) {
        match &node.op {
            Op::ElementWise(Function::Binary(Binary::Mul), operands) if scale.is_none() => {
                let Operand::Scalar(factor) = operands[1] else { return None };
                scale = Some(factor);
            }
            _ => is_alias(&node.ir).then_some(())?,
        }
        (large, m.own) = (node.result(), m.own | Set::of(node.position));
    }
    let readers = graph[large].readers;
    graph.each(readers).all(|it| matches!(it.op, Op::Product) && it.inputs[0] != it.inputs[1]).then_some(())?;
    let patience = if readers.is_empty() { PATIENCE } else { 2 * HEAVY + PATIENCE };
    m.waits = graph[large].end.is_none() && m.effort_until(Set::CAPACITY) <= patience;

    let reader = |side: usize| graph.each(readers & m.free).find(|it| it.inputs[side] == large);
    let (after, before) = (reader(0)?, reader(1)?);
    let both = Set::from_iter([after.position, before.position]);
    m.own |= both;
    let is_alike = graph.each(m.own).flat_map(|it| &it.inputs).all(|it| graph.dtype(*it) == graph.dtype(large));
    let are_apart = !after.sources.has(before.position) && !before.sources.has(after.position);
    (is_alike && are_apart && graph.is_private(large, both)).then_some(())?;
    let (factors, results) = ([left, right, after.inputs[1], before.inputs[0]], [after.result(), before.result()]);
    kernel(move |run| {
        let [[rows, terms], [_, columns], [_, thin_after], [thin_before, _]] =
            factors.map(|it| [0, 1].map(|dim| run.shape(it)[dim] as f64));
        let thin = thin_after + thin_before;
        let is_far_cheaper = 2.0 * terms * (rows + columns) * thin < rows * columns * (terms + thin);
        (is_far_cheaper && !run.meets_an_empty_tensor()).then_some(())?;
        let scale = scale.map_or(Some(1.0), |it| run.scalar(it))? as f32;
        let (tuner, [left, right, after, before]) = (run.setting.tuner, factors.map(|it| run.strided(it)));
        let (left, right, after, before) = (left?, right?, after?, before?);
        // The recorded program has no such values, and they may pass the range of f16 where its own do not.
        let (dtype, wide) = (left.dtype, if left.dtype == DType::F16 { DType::F32 } else { left.dtype });
        let inner = [(&right, &after), (&before, &left)]
            .map(|(lhs, rhs)| Matmul::new(tuner, lhs, rhs)?.giving(wide)?.scaled(scale));
        let [Ok(of_right), Ok(of_left)] = inner else { return None };
        let outer = [(&left, &of_right), (&of_left, &right)]
            .map(|(lhs, rhs)| Matmul::new(tuner, lhs, rhs)?.in_type(wide)?.giving(dtype)?.compute(Choice::Tile));
        let [Ok(first), Ok(second)] = outer else { return None };
        run.give(results.into_iter().zip([first, second]))
    })
}
