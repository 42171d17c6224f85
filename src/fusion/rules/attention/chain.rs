//! Runs an attention that the rule found. Its axes are the batch, the heads, the queries and the keys.

use std::iter::successors;

use burn_cubecl::tensor::CubeTensor;
use burn_ir::ScalarIr;
use burn_std::Metadata;
use burn_std::tensor::contiguous_strides;

use crate::Reason;
use crate::bridge::attention::{Attending, extents, score_input};
use crate::bridge::cells::{Cells, split};
use crate::fusion::graph::{Function, Graph, Node, Op, Operand, Set, Value};
use crate::fusion::lowering::Lowering;
use crate::fusion::rules::heads::unrepeated;
use crate::fusion::schedule::{Running, Setting};
use crate::kernels::attention::{Extents, Roots, ScoreFormula, Scores};
use crate::kernels::formula::{self, Binary, Formula};
use crate::tile::Axis;

pub struct Chain {
    pub first: usize,
    /// The nodes that scale the first product.
    pub scaling: Set,
    /// What the softmax takes, and along which dimension.
    pub scores: Value,
    pub dim: usize,
    /// The views and casts between the softmax and the second product.
    pub weighing: Set,
    /// What replaces each weight that is NaN.
    pub nan_weight: Option<ScalarIr>,
    pub second: usize,
    /// Which factor of the second product the weights are.
    pub side: usize,
}

/// The tensor that `node` multiplies by one number, and that number.
pub fn factor(graph: &Graph, node: &Node) -> Option<(Value, Operand)> {
    let Op::ElementWise(Function::Binary(Binary::Mul), operands) = &node.op else { return None };
    let is_number = |it: Operand| !matches!(it, Operand::Tensor(it) if !graph.is_of_rank(it, 0));
    [[0, 1], [1, 0]].into_iter().find_map(|order| match order.map(|nth| operands[nth]) {
        [Operand::Tensor(scaled), number] if is_number(number) => Some((scaled, number)),
        _ => None,
    })
}

/// The chain in the kernel's terms.
struct Lowered {
    operands: [(Value, Cells); 3],
    formula: Formula,
    reads: Vec<(CubeTensor, Cells)>,
    roots: Roots,
}

/// The same, where each tensor is named by the value that holds its memory.
pub struct Program {
    operands: [(Value, Metadata); 3],
    extents: Extents,
    scale: f32,
    formula: Formula,
    reads: Vec<(Value, Cells)>,
    roots: Roots,
}

impl Chain {
    /// It gives `Ok(None)` if the tuner has declined, which the report then already says.
    pub fn run(&self, run: &mut Running<'_>, mut place: Option<&mut Option<Program>>) -> Result<Option<()>, Reason> {
        let (all, known) = (run.left, place.as_deref_mut().and_then(Option::take));
        let program = known.map_or_else(|| self.program(run), Ok)?;
        let outcome = self.launch(run, &program);
        // A program that had some views run first reads their results.
        if let Some(place) = place.filter(|_| run.left == all) {
            *place = Some(program);
        }
        outcome
    }

    fn program(&self, run: &mut Running<'_>) -> Result<Program, Reason> {
        let Lowered { operands, formula, reads, roots } = self.lower(run).ok_or(Reason::OtherAttention)?;
        let (graph, scale) =
            (run.setting.graph, self.scale(run).filter(|it| it.is_finite()).ok_or(Reason::OtherAttention)?);
        operands
            .iter()
            .all(|it| graph.dtype(it.0) == graph.dtype(operands[0].0))
            .then_some(())
            .ok_or(Reason::MixedTypes)?;
        let tensors = unrepeated(run, &operands).ok_or(Reason::OtherAttention)?;
        let extents =
            extents(tensors.each_ref().map(|it| it.meta.shape().dims())).map_err(|_| Reason::OtherAttention)?;
        let holder = |it: &CubeTensor| run.holder(&it.handle, it.dtype).ok_or(Reason::OtherAttention);
        let [query, key, value] = tensors.map(|it| holder(&it).map(|held| (held, *it.meta)));
        let reads = reads.into_iter().map(|(it, cells)| holder(&it).map(|held| (held, cells)));
        let reads = reads.collect::<Result<_, _>>()?;
        Ok(Program { operands: [query?, key?, value?], extents, scale, formula, reads, roots })
    }

    fn launch(&self, run: &mut Running<'_>, program: &Program) -> Result<Option<()>, Reason> {
        let &Program { ref operands, extents, scale, ref formula, ref reads, roots } = program;
        let Setting { graph, device, tuner } = run.setting;
        let [query, key, value] = operands.each_ref().map(|(held, layout)| {
            let memory = run.memory(*held).cloned().ok_or(Reason::OtherAttention);
            memory
                .map(|it| CubeTensor::new(tuner.client.clone(), it, layout.clone(), device.clone(), graph.dtype(*held)))
        });
        let input = |(held, Cells { axes, start }): &(Value, Cells)| {
            let [key_heads, group] = split(&axes[1], extents.group)?;
            score_input(&run.tensor(*held)?, [&axes[0], &key_heads, &axes[2], &group, &axes[3]], *start)
        };
        let inputs = reads.iter().map(input).collect::<Option<_>>().ok_or(Reason::OtherAttention)?;
        let formula = (roots != Roots::default()).then(|| ScoreFormula { formula: formula.clone(), inputs, roots });
        let empty_row = if roots.voids_rows { 0.0 } else { f32::NAN };
        let scores = Scores { scale, formula, is_quiet: roots.sink.is_some(), empty_row, ..Scores::default() };
        let tensors = [query?, key?, value?];
        let Ok([output, _]) = Attending::new(tuner, extents, tensors.each_ref(), scores)?.forward(None) else {
            return Ok(None);
        };
        let result = graph.nodes[self.second].result();
        Ok(run.give([(result, self.as_recorded(output, run.shape(result)))]))
    }

    fn scale(&self, run: &Running<'_>) -> Option<f32> {
        let factor = |node: &Node| match &node.op {
            Op::ElementWise(Function::Binary(function), operands) => {
                let Operand::Scalar(scalar) = operands[1] else { return None };
                run.scalar(scalar).map(|it| if *function == Binary::Div { 1.0 / it } else { it })
            }
            _ => Some(1.0),
        };
        run.setting.graph.each(self.scaling).map(factor).product::<Option<f64>>().map(|it| it as f32)
    }

    /// Works back from the output's cells to those of every tensor before it.
    fn lower(&self, run: &Running<'_>) -> Option<Lowered> {
        let (graph, side) = (run.setting.graph, self.side);
        let (first, second) = (&graph.nodes[self.first], &graph.nodes[self.second]);
        let back_through = |nodes: Set, cells: Cells| {
            let mut views = graph.each(nodes).rev().filter(|it| it.function().is_none());
            views.try_fold(cells, |cells, view| Some(run.pulled(view, &cells)?.1))
        };
        let with = |cells: &Cells, kept: &[usize], last: (usize, usize)| Cells {
            axes: kept.iter().map(|it| cells.axes[*it].clone()).chain([Axis::new([last])]).collect(),
            start: cells.start,
        };
        let (out, rank) = (run.shape(second.result()), run.shape(second.result()).len());
        let (leading, keys) = (Vec::from_iter(0..rank - 2), run.shape(second.inputs[side])[rank - 1 - side]);
        let (batch, heads) = leading.split_at(usize::from(rank > 3));
        let rows = Cells::of(out, &[batch, heads, &[rank - 2 + side]]);
        let factors = run.factors(second, &rows)?;
        let [(weights, across), (value, down)] = [side, 1 - side].map(|it| &factors[it]);
        let value = with(
            &with(value, &[0, 1], (keys, *down)),
            &[0, 1, 2],
            (out[rank - 1 - side], if side == 0 { 1 } else { keys }),
        );

        let (scores, shape) =
            (back_through(self.weighing, with(weights, &[0, 1, 2], (keys, *across)))?, run.shape(self.scores));
        let (length, stride) = (shape[self.dim], contiguous_strides(shape)[self.dim]);
        // The keys have to run along the softmax's dimension, and fill all of it but for a sink.
        let along = scores.along(shape, self.dim).filter(|it| it.axes[..3].iter().all(|it| it.stride() == Some(0)))?;
        (scores.axes[3] == Axis::new([(keys, stride)]) && (keys..=keys + 1).contains(&length)).then_some(())?;
        let (mut lowering, scaled) =
            (Lowering::new(run), graph.each(self.scaling).next_back().unwrap_or(first).result());
        let (mut total, mut unscaled) = (lowering.formula.push(formula::Node::Total(0)), [None; 2]);
        for (input, unscaled) in first.inputs.iter().zip(&mut unscaled) {
            let mut makers = successors(graph.maker(*input, run.left), |it| graph.maker(it.inputs[0], run.left));
            let Some((tensor, number)) = makers.find(|it| !it.is_view()).and_then(|it| factor(graph, it)) else {
                continue;
            };
            let number = match number {
                Operand::Tensor(it) => {
                    let axes = scores.axes.iter().map(|it| Axis::new([(it.extent(), 0)])).collect();
                    lowering.at(it, Cells { axes, start: 0 })?
                }
                Operand::Scalar(it) => lowering.formula.scalar(run.scalar(it)? as f32),
                Operand::Constant(it) => lowering.formula.scalar(it),
            };
            (total, *unscaled) = (lowering.formula.binary(Binary::Mul, total, number), Some(tensor));
        }
        lowering.define(scaled, None, total);
        let mut roots = Roots::default();
        if length > keys {
            // The sink is the row's first score or its last, and has to be one that the product takes no part in.
            let start = if along.start == 0 { scores.start + keys * stride } else { scores.start - stride };
            let sink = lowering.at(self.scores, Cells { start, ..with(&scores, &[0, 1, 2], (keys, 0)) })?;
            roots.sink = Some(lowering.cells_of(scaled).is_none().then_some(sink)?);
        }
        roots.score = lowering.at(self.scores, scores)?;
        if let Some(number) = self.nan_weight {
            (run.scalar(number)? == 0.0 && roots.sink.is_none()).then_some(())?;
            let (formula, score) = (&mut lowering.formula, roots.score);
            // The greatest float stands for NaN and infinity, so a score that really has that value takes the next below.
            let [most, next] = [f32::MAX, f32::MAX.next_down()].map(|it| formula.scalar(it));
            let [is_ordinary, is_finite] =
                [Binary::Less, Binary::LessOrEqual].map(|it| formula.binary(it, score, most));
            let extreme = formula.push(formula::Node::Select(is_finite, next, most));
            (roots.score, roots.voids_rows) = (formula.push(formula::Node::Select(is_ordinary, score, extreme)), true);
        }

        let factors = run.factors(first, &back_through(self.scaling, lowering.cells_of(scaled)?)?)?;
        let is_still = |nth: usize, axis: usize| factors[nth].0.axes[axis].stride() == Some(0);
        let of_query = (0..2).find(|it| is_still(*it, 3) && is_still(1 - it, 2))?;
        let size = *run.shape(first.inputs[0]).last()?;
        let operand = |nth: usize, positions: usize| {
            let cells = with(&factors[nth].0, &[0, 1, positions], (size, factors[nth].1));
            match unscaled[nth] {
                Some(tensor) => Some((tensor, run.behind_views(first.inputs[nth], cells)?.1)),
                None => Some((first.inputs[nth], cells)),
            }
        };
        let operands = [operand(of_query, 2)?, operand(1 - of_query, 3)?, (second.inputs[1 - side], value)];
        let is_query_whole = run.shape(first.inputs[of_query]).iter().product::<usize>() == operands[0].1.count();
        is_query_whole.then_some(Lowered { operands, formula: lowering.formula, reads: lowering.reads, roots })
    }

    /// The kernel's `[batch, heads, queries, size]` in the shape of the second product.
    fn as_recorded(&self, mut output: CubeTensor, shape: &[usize]) -> CubeTensor {
        let (own, leading) = (output.meta.strides().to_vec(), &shape[..shape.len() - 2]);
        let (batch, heads) = leading.split_at(usize::from(leading.len() > 1));
        let heads = Vec::from_iter(contiguous_strides(heads).iter().map(|it| it * own[1]));
        *output.meta = Metadata::new(
            shape.to_vec(),
            [&own[..batch.len()], &heads, &[own[2 + self.side], own[3 - self.side]]].concat(),
        );
        output
    }
}
