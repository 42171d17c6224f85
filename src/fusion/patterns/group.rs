//! Layers that take one input: apart, as the projections of an attention are, or as a gated pair.
//!
//! The queue shows only that their inputs have one shape. Whether they are one tensor, of few rows, shows when they run.

use std::collections::HashMap;

use burn_cubecl::tensor::CubeTensor;
use burn_ir::{BaseOperationIr, FloatOperationIr, MatmulOpIr, NumericOperationIr, OperationIr, TensorIr, TensorStatus};

use super::arithmetic::Arithmetic;
use super::trail::{Trail, survivors};
use crate::bridge::group::Layers;
use crate::bridge::layout::reshaped;
use crate::bridge::{element, is_same_tensor};
use crate::fusion::context::{peek, shape};
use crate::fusion::graphs;
use crate::fusion::segment::Context;
use crate::fusion::trace::{ONE, is_product};
use crate::kernels::formula::{Formula, Node, Unary};
use crate::kernels::matmul;
use crate::tune::Tuner;

/// Each is a copy of the mainloop in the kernel.
const MAX_LAYERS: usize = 3;

struct Layer<'a> {
    product: &'a MatmulOpIr,
    bias: Option<&'a TensorIr>,
    result: &'a TensorIr,
}

/// The layers among `operations`, and the other operations.
fn layers(operations: &[OperationIr]) -> (Vec<Layer<'_>>, Vec<&OperationIr>) {
    let (mut layers, mut others): (Vec<Layer<'_>>, _) = Default::default();
    for operation in operations {
        match (operation, layers.iter().position(|it| adds_bias(operation, it, operations))) {
            (OperationIr::Float(_, FloatOperationIr::Matmul(product)), _) => {
                layers.push(Layer { product, bias: None, result: &product.out })
            }
            (OperationIr::NumericFloat(_, NumericOperationIr::Add(it)), Some(nth)) => {
                (layers[nth].bias, layers[nth].result) = (Some(&it.rhs), &it.out);
            }
            (OperationIr::Drop(_), _) => {}
            _ => Vec::push(&mut others, operation),
        }
    }
    (layers, others)
}

fn adds_bias(operation: &OperationIr, layer: &Layer<'_>, own: &[OperationIr]) -> bool {
    let OperationIr::NumericFloat(_, NumericOperationIr::Add(it)) = operation else { return false };
    let is_row = it.rhs.shape.iter().rev().skip(1).all(|it| *it == ONE) && it.out.shape == it.lhs.shape;
    let is_given = own.iter().flat_map(OperationIr::outputs).all(|made| made.id != it.rhs.id);
    it.lhs.id == layer.product.out.id && it.lhs.status == TensorStatus::ReadWrite && is_row && is_given
}

fn as_layer(operation: &OperationIr) -> Option<&MatmulOpIr> {
    let OperationIr::Float(_, FloatOperationIr::Matmul(it)) = operation else { return None };
    let is_matrix = it.rhs.shape.iter().rev().skip(2).all(|it| *it == ONE);
    (is_matrix && element(it.lhs.dtype, it.out.dtype).is_ok()).then_some(it)
}

#[derive(Clone)]
pub struct Group {
    pub trail: Trail,
    pub is_gated: bool,
}

impl Group {
    pub fn starting(operation: &OperationIr, is_gated: bool) -> Option<Self> {
        as_layer(operation).map(|_| Self { trail: Trail::default(), is_gated })
    }

    /// Whether it goes on.
    pub fn take(&mut self, operation: &OperationIr) -> bool {
        let own = self.trail.own.clone();
        let (layers, _) = layers(&own);
        let is_another = as_layer(operation).is_some_and(|new| {
            let is_alike = |it: &Layer<'_>| {
                it.product.lhs.shape == new.lhs.shape && (!self.is_gated || it.result.shape == new.out.shape)
            };
            layers.len() < if self.is_gated { 2 } else { MAX_LAYERS }
                && layers.iter().all(is_alike)
                && !self.trail.reads_a_result(operation)
        });
        let goes_on = if is_another
            || layers.iter().any(|it| adds_bias(operation, it, &own))
            || (self.is_gated && self.joins(operation))
        {
            self.trail.adopt(operation)
        } else if self.is_gated {
            self.trail.pass(operation, false)
        } else {
            self.goes_on_after(operation, &layers)
        };
        if goes_on && self.is_whole() {
            self.trail.mark();
        }
        goes_on
    }

    /// Whether it is a step from the layers' results to their joined one.
    fn joins(&self, operation: &OperationIr) -> bool {
        let keeps_cells = match operation {
            OperationIr::BaseFloat(BaseOperationIr::Reshape(_)) => true,
            // Burn's `matmul` puts a batch of single rows side by side, and back.
            OperationIr::BaseFloat(BaseOperationIr::SwapDims(it)) => {
                it.dim1.abs_diff(it.dim2) == 1 && [it.dim1, it.dim2].iter().any(|dim| it.input.shape[*dim] == ONE)
            }
            other => {
                Arithmetic::of(other).is_some() && other.nodes().windows(2).all(|pair| pair[0].shape == pair[1].shape)
            }
        };
        keeps_cells && operation.inputs().all(|it| self.trail.maker(it).is_some())
    }

    fn goes_on_after(&mut self, operation: &OperationIr, layers: &[Layer<'_>]) -> bool {
        let is_element_wise =
            matches!(operation, OperationIr::NumericFloat(..) | OperationIr::Float(..)) && !is_product(operation);
        let reads = |layer: &Layer<'_>| operation.inputs().any(|it| it.id == layer.result.id);
        // Such a layer does better alone, with this operation in its epilogue.
        match layers.iter().position(reads).filter(|_| is_element_wise || Arithmetic::of(operation).is_some()) {
            Some(0 | 1) => self.trail.forget(),
            Some(nth) => self.trail.forget_from(layers[nth].product.out.id),
            None if layers.len() == MAX_LAYERS && reads(&layers[MAX_LAYERS - 1]) => {}
            None => return !matches!(operation, OperationIr::Module(_)) && self.trail.pass(operation, true),
        }
        false
    }

    fn is_whole(&self) -> bool {
        let (layers, joins) = layers(&self.trail.own);
        let results: Vec<&TensorIr> = survivors(&self.trail.own).collect();
        let is_joined =
            || matches!(results[..], [result] if result.dtype == layers[0].result.dtype && !joins.is_empty());
        layers.len() > 1
            && layers.iter().all(|it| it.bias.is_some() == layers[0].bias.is_some())
            && (!self.is_gated || is_joined())
    }
}

pub fn compute_apart(
    tuner: &Tuner,
    operations: &[OperationIr],
    context: &Context,
) -> Option<Vec<(TensorIr, CubeTensor)>> {
    let (layers, _) = layers(operations);
    let outputs = run(tuner, &layers, None, context)?;
    // They lie in one buffer, which a graph that reads one of them has to know.
    graphs::shares(&outputs[0], context);
    let results = layers.iter().map(|it| it.result.clone()).zip(outputs);
    Some(results.filter(|(result, _)| survivors(operations).any(|it| it.id == result.id)).collect())
}

pub fn compute_gated(
    tuner: &Tuner,
    operations: &[OperationIr],
    context: &Context,
) -> Option<Vec<(TensorIr, CubeTensor)>> {
    let ((layers, joins), mut formula, mut nodes) = (layers(operations), Formula::default(), HashMap::new());
    let stored = |formula: &mut Formula, node: usize, tensor: &TensorIr| {
        Some(formula.unary(Unary::Round(element(tensor.dtype, tensor.dtype).ok()?), node))
    };
    for (nth, layer) in layers.iter().enumerate() {
        let total = formula.push(Node::Total(nth));
        nodes.insert(layer.result.id, stored(&mut formula, total, layer.result)?);
    }
    for operation in joins {
        let (inputs, result): (Vec<usize>, _) = (
            operation.inputs().map(|it| nodes.get(&it.id).copied()).collect::<Option<_>>()?,
            operation.outputs().next()?,
        );
        let node = match Arithmetic::of(operation) {
            Some(Arithmetic::Cast) | None => stored(&mut formula, inputs[0], result)?,
            Some(arithmetic) => arithmetic.apply(&mut formula, &inputs, context)?,
        };
        nodes.insert(result.id, node);
    }
    let result = survivors(operations).next()?;
    let output = run(tuner, &layers, Some((formula, nodes[&result.id])), context)?.remove(0);
    Some(vec![(result.clone(), reshaped(output, shape(context, result))?)])
}

fn run(
    tuner: &Tuner,
    layers: &[Layer<'_>],
    gate: Option<(Formula, usize)>,
    context: &Context,
) -> Option<Vec<CubeTensor>> {
    let all = |each: &mut dyn Iterator<Item = &TensorIr>| each.map(|it| peek(context, it)).collect::<Option<Vec<_>>>();
    let inputs = all(&mut layers.iter().map(|it| &it.product.lhs))?;
    // With more, each layer is worth its own choice of kernel, Burn's among them.
    let has_few_rows = inputs[0].meta.num_elements() <= matmul::Group::MAX_ROWS * inputs[0].meta.shape().last()?;
    (has_few_rows && inputs.iter().all(|it| is_same_tensor(it, &inputs[0]))).then_some(())?;
    let (weights, biases) =
        (all(&mut layers.iter().map(|it| &it.product.rhs))?, all(&mut layers.iter().filter_map(|it| it.bias))?);
    Layers::new(tuner, &inputs[0], &weights, &biases, gate)?.compute().ok()
}
