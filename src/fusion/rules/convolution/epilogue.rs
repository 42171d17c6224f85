//! The element-wise operations after a convolution, such as a batch norm, an activation and a residual, as its sink.

use burn_cubecl::ops::permute_nchw_to_nhwc_shape;
use burn_std::Metadata;
use burn_std::tensor::contiguous_strides;

use crate::bridge::cells::Cells;
use crate::bridge::convolution::Convolving;
use crate::fusion::bound::Bound;
use crate::fusion::graph::{Set, Value};
use crate::fusion::lowering::{Lowering, Unbound};
use crate::fusion::matching::Match;
use crate::fusion::rules::sweep::Region;
use crate::fusion::schedule::Running;
use crate::kernels::formula::{Binary, Node};
use crate::tile::Axis;

/// The least that a kernel binds beside a sink: a split's sums, and the two operands for their padding.
const OWN_BINDINGS: usize = 3;

pub struct Epilogue {
    output: Value,
    bias: Option<Value>,
    /// These have the output's shape. It is one of them if something else reads it.
    results: Vec<Value>,
    bound: Bound<Option<Unbound>>,
}

impl Epilogue {
    /// Has the rule take what follows its anchor.
    pub fn take(m: &mut Match<'_>, bias: Option<Value>) -> Option<Self> {
        let (graph, anchor) = (m.graph, m.anchor);
        Region::grow(m, anchor.result(), |it| it.function().is_some());
        m.take_feeders(|node, own| graph.is_private(node.result(), own) && !anchor.sources.has(node.position));
        let results = Vec::from_iter(graph.results(m.own));
        let is_worthwhile = m.own != Set::of(anchor.position) && !results.is_empty();
        is_worthwhile.then(|| Self { output: anchor.result(), bias, results, bound: Bound::new() })
    }

    /// The kernel's outcome, unless the convolution has to run by itself.
    pub fn run(&mut self, run: &mut Running<'_>, convolving: &Convolving<'_>) -> Option<Option<()>> {
        let Self { output, bias, results, bound } = self;
        let formula =
            bound.place(run, run.left)?.get_or_insert_with(|| lower(run, *output, *bias, results)).as_mut()?;
        let tensors = formula.with_memory(run, |it| convolving.followed_by(run.setting.tuner, it).ok());
        Some(tensors.and_then(|it| run.give(results.iter().copied().zip(it))))
    }
}

fn lower(run: &Running<'_>, output: Value, bias: Option<Value>, results: &[Value]) -> Option<Unbound> {
    let (graph, shape, tuner) = (run.setting.graph, run.shape(output), run.setting.tuner);
    (!run.meets_an_empty_tensor() && bias.is_none_or(|it| run.shape(it) == &shape[1..2])).then_some(())?;
    let pixels = Vec::from_iter([0].into_iter().chain(2..shape.len()));
    let (cells, mut lowering) = (Cells::of(shape, &[&pixels, &[1]]), Lowering::new(run));
    let (rows, channels) = (cells.axes[0].extent(), shape[1]);
    let mut sum = lowering.formula.push(Node::Total(0));
    if let Some(bias) = bias {
        let bias =
            lowering.at(bias, Cells { axes: vec![Axis::new([(rows, 0)]), Axis::new([(channels, 1)])], start: 0 })?;
        sum = lowering.formula.binary(Binary::Add, sum, bias);
    }
    let rounded = lowering.round(sum, output);
    lowering.define(output, Some(cells.clone()), rounded);
    lowering.rounding = graph.those(run.left, |it| it.outputs.iter().any(|it| results.contains(it)));
    let nodes: Vec<usize> = results.iter().map(|it| lowering.stored(*it, cells.clone())).collect::<Option<_>>()?;

    let mut strides = contiguous_strides(&permute_nchw_to_nhwc_shape(shape.to_vec().into())).to_vec();
    strides[1..].rotate_right(1);
    let channels_last = [Axis::new([(rows, channels)]), Axis::new([(channels, 1)])];
    let mut formula = lowering.over_rows(channels_last)?;
    for (result, node) in results.iter().zip(nodes) {
        formula.write_terms(node, Metadata::new(shape.to_vec(), strides.clone()), graph.dtype(*result)).ok()?;
    }
    (formula.fits(tuner) && formula.program.fits_a_sink(OWN_BINDINGS, &tuner.hardware)).then_some(())?;
    Unbound::new(run, formula)
}
