//! The query, the key and the value of an attention, read through the views that repeat or reorder their heads.

use burn_cubecl::tensor::CubeTensor;
use burn_std::Metadata;

use crate::bridge::cells::{Cells, split};
use crate::fusion::graph::{Set, Value};
use crate::fusion::matching::Match;
use crate::fusion::schedule::Running;

/// Has the rule take the views that make `operand` for it alone.
pub fn take_views(m: &mut Match<'_>, mut operand: Value) {
    while let Some(view) =
        m.maker(operand).filter(|it| it.is_view() && it.is_served && m.graph.is_private(operand, m.own))
        && m.take(view)
    {
        operand = view.inputs[0];
    }
}

/// Tensors of `[batch, heads, positions, features]` with these cells, in which the key and the value have each repeated
/// head once. Where no strides can stand for an operand's views, those views run.
pub fn unrepeated(run: &mut Running<'_>, operands: &[(Value, Cells); 3]) -> Option<[CubeTensor; 3]> {
    let found = operands.clone().map(|(value, cells)| run.in_memory(value, cells));
    let repeats = |nth: usize| found[nth].as_ref()?.1.axes[1].carriers().next_back().filter(|it| it.stride == 0);
    let [of_key, of_value] = [1, 2].map(|nth| repeats(nth).map_or(1, |it| it.extent));
    let group = (1..=of_key).rfind(|it| of_key.is_multiple_of(*it) && of_value.is_multiple_of(*it))?;
    let strided = |nth: usize| {
        let (mut tensor, Cells { mut axes, start }) = found[nth].clone()?;
        [axes[1], _] = split(&axes[1], if nth == 0 { 1 } else { group }).filter(|_| start == 0)?;
        let strides =
            axes.iter().map(|it| if it.extent() == 1 { Some(1) } else { it.stride() }).collect::<Option<Vec<_>>>()?;
        *tensor.meta = Metadata::new(Vec::from_iter(axes.iter().map(|it| it.extent())), strides);
        Some(tensor)
    };
    let (graph, tensors) = (run.setting.graph, [0, 1, 2].map(strided));
    let Some(nth) = tensors.iter().position(Option::is_none) else { return Some(tensors.map(Option::unwrap)) };
    let views = graph.maker(operands[nth].0, run.left).map(|it| (it.ancestors | Set::of(it.position)) & run.left)?;
    graph.each(views).all(|it| it.is_view()).then(|| run.apart(views))?;
    unrepeated(run, operands)
}
