//! The formula of what [`Rows`](super::Rows) found.

use std::collections::HashMap;

use burn_cubecl::tensor::CubeTensor;
use burn_ir::{BaseOperationIr, OperationIr, TensorId, TensorIr};

use super::Step;
use crate::bridge::element;
use crate::bridge::formula::{Columns, RowFormula};
use crate::fusion::context::{peek, range, shape};
use crate::fusion::patterns::arithmetic::Arithmetic;
use crate::fusion::patterns::trail::survivors;
use crate::fusion::segment::Context;
use crate::kernels::formula::{Binary, Node, Unary};
use crate::kernels::reduce::Reducer;
use crate::tile::{Combiner, Element};
use crate::tune::Tuner;

/// Where halves are swapped, a term is a pair with a cell from each half. A value then has a node for each.
type Value = Vec<usize>;

struct Compiler<'a> {
    context: &'a Context,
    rows: RowFormula,
    /// Of the last dimension.
    length: usize,
    /// As later operations see them.
    values: HashMap<TensorId, Value>,
    /// The first reduction's result.
    total: Option<usize>,
    an_input: Option<CubeTensor>,
}

pub fn compute(tuner: &Tuner, operations: &[OperationIr], context: &Context) -> Option<Vec<(TensorIr, CubeTensor)>> {
    let steps: Vec<(Step, &OperationIr)> = operations.iter().filter_map(|it| Some((Step::of(it)?, it))).collect();
    let has = |step: Step| steps.iter().any(|it| it.0 == step);
    let whole = shape(context, steps[0].0.whole(steps[0].1)?);
    let (&length, rows) = whole.split_last().filter(|_| !whole.contains(&0))?;
    let (name, combiner) = match steps.iter().filter(|it| matches!(it.0, Step::Reduce(_))).count() {
        0 => ("rotary", Combiner::Sums(0)),
        1 if has(Step::Arithmetic(Arithmetic::Unary(Unary::Sqrt))) => ("rms-norm", Combiner::Sums(1)),
        1 => ("sum-and-sweep", Combiner::Sums(1)),
        _ if !has(Step::Reduce(Reducer::Max)) => ("layer-norm", Combiner::Moments),
        _ if has(Step::Arithmetic(Arithmetic::Unary(Unary::Log))) => {
            ("log-softmax", Combiner::Exponentials { weighed: false })
        }
        _ => ("softmax", Combiner::Exponentials { weighed: false }),
    };
    let rows = RowFormula::new(rows, if has(Step::Join) { length / 2 } else { length });
    let mut compiler = Compiler { context, rows, length, values: HashMap::new(), total: None, an_input: None };
    let results: Vec<TensorIr> = survivors(operations).cloned().collect();
    for (step, operation) in steps {
        let (value, result) = (compiler.value_of(step, operation, combiner)?, operation.outputs().next()?);
        let survives = results.iter().any(|it| it.id == result.id);
        if survives {
            compiler.write(result, &value)?;
        }
        // A sum that comes before the reduction is a residual, which the model also holds as a tensor.
        let is_sum =
            matches!(step, Step::Arithmetic(Arithmetic::Binary(Binary::Add) | Arithmetic::WithScalar(Binary::Add, _)));
        let rounds = step == Step::Arithmetic(Arithmetic::Cast) || (compiler.total.is_none() && (survives || is_sum));
        let stored = element(result.dtype, result.dtype).ok().filter(|it| rounds && *it != Element::F32);
        let formula = &mut compiler.rows.program.formula;
        let seen = value.into_iter().map(|node| stored.map_or(node, |it| formula.unary(Unary::Round(it), node)));
        compiler.values.insert(result.id, seen.collect());
    }
    (!results.is_empty() && compiler.rows.fits(tuner)).then_some(())?;
    Some(results.into_iter().zip(compiler.rows.run(tuner, name, &compiler.an_input?).ok()?).collect())
}

impl Compiler<'_> {
    fn value_of(&mut self, step: Step, operation: &OperationIr, combiner: Combiner) -> Option<Value> {
        let inputs: Vec<Value> = operation.inputs().map(|it| self.read(it)).collect::<Option<_>>()?;
        match (step, operation) {
            (Step::Arithmetic(arithmetic), _) => {
                let sides = 0..inputs.iter().map(Vec::len).max()?;
                let each = |side: usize| inputs.iter().map(|it| it[side.min(it.len() - 1)]).collect::<Vec<_>>();
                sides.map(|side| self.apply(arithmetic, &each(side))).collect()
            }
            (Step::Reduce(reducer), _) => Some(vec![self.reduce(reducer, inputs[0][0], combiner)?]),
            (Step::Half, OperationIr::BaseFloat(BaseOperationIr::Slice(it))) => {
                let (ranges, half) =
                    (it.ranges.iter().map(|it| range(self.context, it)).collect::<Vec<_>>(), self.rows.terms());
                let taken = ranges.last()?.to_range(self.length);
                let is_plain = ranges.len() == it.tensor.shape.rank() && ranges.iter().all(|it| it.step == 1);
                let side = [0..half, half..self.length].iter().position(|it| *it == taken).filter(|_| is_plain)?;
                Some(vec![*inputs[0].get(side)?])
            }
            _ => Some(inputs.concat()),
        }
    }

    fn read(&mut self, tensor: &TensorIr) -> Option<Value> {
        if let Some(value) = self.values.get(&tensor.id) {
            return Some(value.clone());
        }
        let tensor = peek(self.context, tensor).filter(|it| !it.meta.is_tiled())?;
        let firsts = (0..*tensor.meta.shape().last()?).step_by(self.rows.terms());
        let value = firsts.map(|first| self.rows.read(&tensor, Columns { first, step: 1 })).collect();
        self.an_input = Some(tensor);
        Some(value)
    }

    /// Moments give NaN as the mean of a row with an infinity. That is right for the distances from it, and for no other use.
    fn reads_mean(&self, nodes: &[usize]) -> bool {
        matches!(self.rows.program.reduced, Some((Combiner::Moments, _)))
            && self.total.is_some_and(|it| nodes.contains(&it))
    }

    fn write(&mut self, result: &TensorIr, value: &Value) -> Option<()> {
        (!self.reads_mean(value)).then_some(())?;
        let (length, terms) = (*shape(self.context, result).last()?, self.rows.terms());
        let columns = |side: usize| Columns { first: side * terms, step: usize::from(length > 1) };
        let parts: Vec<_> = value.iter().enumerate().map(|(side, node)| (*node, columns(side))).collect();
        self.rows.write(length, result.dtype, &parts).ok()
    }

    fn apply(&mut self, arithmetic: Arithmetic, inputs: &[usize]) -> Option<usize> {
        match self.rows.program.reduced.zip(self.total) {
            Some(((_, term), total)) if arithmetic == Arithmetic::Binary(Binary::Sub) && inputs == [term, total] => {
                self.distance()
            }
            _ if self.reads_mean(inputs) => None,
            _ => arithmetic.apply(&mut self.rows.program.formula, inputs, self.context),
        }
    }

    /// A term less the first reduction's result. A mean is taken off in two parts, which keeps the digits that a large
    /// common offset would take.
    fn distance(&mut self) -> Option<usize> {
        let ((combiner, term), formula) = (self.rows.program.reduced?, &mut self.rows.program.formula);
        let parts = if combiner == Combiner::Moments {
            [0, 3].map(|it| formula.push(Node::Total(it))).to_vec()
        } else {
            vec![self.total?]
        };
        Some(parts.into_iter().fold(term, |rest, part| formula.binary(Binary::Sub, rest, part)))
    }

    /// `None` if a second reduction is of other terms than the first one's.
    fn reduce(&mut self, reducer: Reducer, term: usize, combiner: Combiner) -> Option<usize> {
        let (distance, count) = (self.distance(), self.length as f32);
        let program = &mut self.rows.program;
        let formula = &mut program.formula;
        let mut total = formula.push(Node::Total(usize::from(distance.is_some())));
        match (distance, combiner) {
            (Some(it), Combiner::Moments) => (term == formula.binary(Binary::Mul, it, it)).then_some(())?,
            (Some(it), _) => (term == formula.unary(Unary::Exp, it)).then_some(())?,
            (None, _) => program.reduced = Some((combiner, term)),
        }
        if distance.is_none() && combiner == Combiner::Moments {
            let offset = formula.push(Node::Total(3));
            total = formula.binary(Binary::Add, total, offset);
        } else if reducer == Reducer::Mean {
            let count = formula.scalar(count);
            total = formula.binary(Binary::Div, total, count);
        }
        self.total.get_or_insert(total);
        Some(total)
    }
}
