//! Claims nothing. It holds back the operations that a rule may yet take, once the operation that they feed has come.

use crate::fusion::graph::{Node, Op, Set};
use crate::fusion::matching::Match;
use crate::fusion::schedule::Kernel;

/// Heads are often repeated before a whole softmax, and dropped only after the layer's last product.
const PATIENCE_FOR_REPEATS: usize = 64;
/// A gradient makes the terms of a sum between two uses of one value. A product still ends the wait.
pub const PATIENCE: usize = 8;

pub fn rule(m: &mut Match<'_>) -> Option<Kernel> {
    let repeats = matches!(m.anchor.op, Op::Expand) && m.graph.dtype(m.anchor.result()).is_float();
    let feeds = |it: &Node| it.is_view() || matches!(it.op, Op::ElementWise(..) | Op::Slice(_) | Op::Dequantize);
    feeds(m.anchor).then_some(())?;
    for node in m.later().filter(|it| if repeats { it.is_view() } else { feeds(it) }) {
        m.own |= Set::from_iter(m.is_linked(node).then_some(node.position));
    }
    m.wait(if repeats { PATIENCE_FOR_REPEATS } else { PATIENCE });
    None
}
