//! Linear layers that take one input, for the rules that run several in one launch.
//!
//! The queue shows only that their inputs have one shape. Whether those are one tensor shows when they run.

use burn_cubecl::tensor::CubeTensor;
use burn_std::Metadata;

use crate::bridge::cells::Cells;
use crate::bridge::group::{Layers, UnboundLayers};
use crate::bridge::{element, is_same_tensor};
use crate::fusion::bound::Bound;
use crate::fusion::graph::{Function, Node, Op, Set, Value};
use crate::fusion::matching::Match;
use crate::fusion::schedule::Running;
use crate::kernels::formula::{Binary, Formula};

pub struct Layer {
    pub nodes: Set,
    pub tokens: Value,
    pub weight: Value,
    bias: Option<Value>,
    pub result: Value,
}

impl Layer {
    /// Has the rule take `tokens @ weight + bias`, if `node` is such a product and goes with the `earlier` layers.
    pub fn take(m: &mut Match<'_>, node: &Node, earlier: &[Self]) -> Option<Self> {
        let (graph, Op::Product, &[tokens, weight]) = (m.graph, &node.op, &node.inputs[..]) else { return None };
        let is_alike = earlier.iter().all(|it| graph.shape(it.tokens) == graph.shape(tokens));
        let is_served = graph.is_of_rank(weight, 2) && element(graph.dtype(tokens), graph.dtype(node.result())).is_ok();
        (is_served && is_alike && !node.sources.meets(m.own) && m.take(node)).then_some(())?;
        let mut layer = Self { nodes: Set::of(node.position), tokens, weight, bias: None, result: node.result() };
        let sum = m.sole_reader(layer.result).filter(|it| it.function() == Some(Function::Binary(Binary::Add)));
        let is_bias =
            |it: &&Value| graph.is_of_rank(**it, 1) && graph.maker(**it, graph.all()).is_none_or(|it| it.effort == 0);
        if let Some((sum, &bias)) = sum.and_then(|it| Some((it, it.inputs.iter().find(is_bias)?)))
            && graph.shape(sum.result()) == graph.shape(layer.result)
            && m.take(sum)
        {
            (layer.nodes, layer.bias, layer.result) = (layer.nodes | Set::of(sum.position), Some(bias), sum.result());
        }
        Some(layer)
    }
}

/// Each layer's result, or the one that `gate` makes of two.
pub fn compute(
    run: &Running<'_>,
    layers: &[Layer],
    bound: &mut Bound<UnboundLayers>,
    gate: impl FnOnce() -> Option<Option<(Formula, usize)>>,
) -> Option<Vec<CubeTensor>> {
    let (tuner, tokens) = (run.setting.tuner, run.tensor(layers[0].tokens)?);
    let (biases, mut place) = (biases(run, layers)?, bound.place(run, run.left));
    let ready = match place.as_deref_mut().and_then(Option::take) {
        Some(known) => {
            let weights: Vec<_> = layers.iter().map(|it| run.memory(it.weight)).collect::<Option<_>>()?;
            known.bound(tuner, &tokens, &weights, &biases)
        }
        None => {
            let is_same = |it: &Layer| run.tensor(it.tokens).is_some_and(|it| is_same_tensor(&it, &tokens));
            layers[1..].iter().all(is_same).then_some(())?;
            let weights: Vec<_> = layers.iter().map(|it| run.tensor(it.weight)).collect::<Option<_>>()?;
            Layers::new(tuner, &tokens, &weights, &biases, gate()?)?
        }
    };
    let results = ready.compute().ok();
    if let Some(place) = place {
        *place = Some(ready.unbound());
    }
    results
}

/// Each layer's result, for tokens that are a view which has not run, such as one step of a sequence.
pub fn compute_in_view(run: &Running<'_>, layers: &[Layer]) -> Option<Vec<CubeTensor>> {
    let shape = run.shape(layers[0].tokens);
    let dimensions = Vec::from_iter(0..shape.len());
    let (mut tokens, cells) =
        run.in_memory(layers[0].tokens, Cells::of(shape, &Vec::from_iter(dimensions.chunks(1))))?;
    let strides: Vec<usize> = cells.axes.iter().map(|it| it.stride()).collect::<Option<_>>()?;
    *tokens.meta = Metadata::new(shape.to_vec(), strides);
    let weights: Vec<_> = layers.iter().map(|it| run.tensor(it.weight)).collect::<Option<_>>()?;
    Layers::new(run.setting.tuner, &tokens, &weights, &biases(run, layers)?, None)?
        .starting_at(cells.start)
        .compute()
        .ok()
}

fn biases(run: &Running<'_>, layers: &[Layer]) -> Option<Vec<Option<CubeTensor>>> {
    layers.iter().map(|layer| layer.bias.map_or(Some(None), |it| run.tensor(it).map(Some))).collect()
}

/// The rows of the tokens.
pub fn rows(run: &Running<'_>, layer: &Layer) -> usize {
    run.shape(layer.tokens).iter().rev().skip(1).product()
}
