//! The formula of what [`Rows`](super::Rows) found.

use std::collections::HashMap;

use burn::backend::DType;
use burn_cubecl::tensor::CubeTensor;
use burn_ir::{BaseOperationIr, OperationIr, TensorId, TensorIr};
use burn_std::Metadata;

use super::Step;
use crate::bridge::element;
use crate::bridge::formula::{Columns, RowFormula};
use crate::bridge::layout::{broadcast_strides, like_image};
use crate::fusion::context::{peek_strided, range, shape};
use crate::fusion::patterns::arithmetic::Arithmetic;
use crate::fusion::patterns::trail::survivors;
use crate::fusion::segment::Context;
use crate::fusion::variances;
use crate::kernels::formula::{Binary, Node, RowProgram, Unary};
use crate::kernels::reduce::Reducer;
use crate::tile::{Combiner, Element};
use crate::tune::Tuner;

/// Where halves are swapped, a term is a pair with a cell from each half. A value then has a node for each.
type Value = Vec<usize>;

struct Compiler<'a> {
    context: &'a Context,
    rows: RowFormula,
    /// The layout of the results for each term, if the rows are channels.
    image: Option<Metadata>,
    /// Of the last dimension.
    length: usize,
    /// As later operations see them.
    values: HashMap<TensorId, Value>,
    /// The first reduction's result.
    total: Option<usize>,
    /// The mean of the squared distances from that.
    variance: Option<usize>,
    an_input: Option<CubeTensor>,
}

type Results = Option<Vec<(TensorIr, CubeTensor)>>;

pub fn compute_by_token(tuner: &Tuner, operations: &[OperationIr], context: &Context) -> Results {
    compute(tuner, operations, context, false)
}

pub fn compute_by_channel(tuner: &Tuner, operations: &[OperationIr], context: &Context) -> Results {
    compute(tuner, operations, context, true)
}

/// Its name in the report, and what its partial states are. Sums are counted as they come.
fn classify(steps: &[(Step, &OperationIr)], by_channel: bool) -> (&'static str, Combiner) {
    let (mut dependent, mut is_nested) = (Vec::new(), false);
    for (step, operation) in steps {
        let (depends, reduces) =
            (operation.inputs().any(|it| dependent.contains(&it.id)), matches!(step, Step::Reduce(_)));
        dependent.extend(operation.outputs().map(|it| it.id).filter(|_| depends || reduces));
        is_nested |= depends && reduces;
    }
    let has = |step: Step| steps.iter().any(|it| it.0 == step);
    let [has_root, has_log] = [Unary::Sqrt, Unary::Log].map(|it| has(Step::Arithmetic(Arithmetic::Unary(it))));
    match (is_nested, has(Step::Reduce(Reducer::Max))) {
        (true, true) => (if has_log { "log-softmax" } else { "softmax" }, Combiner::Exponentials { weighed: false }),
        (true, false) => (if by_channel { "batch-norm" } else { "layer-norm" }, Combiner::Moments),
        _ if dependent.is_empty() => ("rotary", Combiner::Sums(0)),
        _ if by_channel => ("batch-norm-backward", Combiner::Sums(0)),
        _ => (if has_root { "rms-norm" } else { "sum-and-sweep" }, Combiner::Sums(0)),
    }
}

fn compute(tuner: &Tuner, operations: &[OperationIr], context: &Context, by_channel: bool) -> Results {
    let steps: Vec<(Step, &OperationIr)> = operations.iter().filter_map(|it| Some((Step::of(it)?, it))).collect();
    let (whole, (name, combiner)) = (shape(context, steps[0].0.whole(steps[0].1)?), classify(&steps, by_channel));
    let (&length, tokens) = whole.split_last().filter(|_| !whole.contains(&0))?;
    let image = by_channel.then(|| peek_strided(context, steps[0].1.inputs().next()?));
    let image = image.map_or(Some(None), |it| it.map(|it| Some(like_image(&it))))?;
    let rows = match &image {
        Some(layout) => RowFormula::over(whole, layout.strides(), |dim| dim != 1),
        None => RowFormula::new(tokens, if steps.iter().any(|it| it.0 == Step::Join) { length / 2 } else { length }),
    };
    let mut compiler =
        Compiler { context, rows, image, length, values: HashMap::new(), total: None, variance: None, an_input: None };
    let results: Vec<TensorIr> = survivors(operations).cloned().collect();
    let mut narrow_variance = None;
    for (step, operation) in steps {
        let (value, result) = (compiler.value_of(step, operation, combiner)?, operation.outputs().next()?);
        let survives = results.iter().any(|it| it.id == result.id);
        if survives {
            if by_channel && result.dtype == DType::F16 && compiler.variance == Some(value[0]) {
                narrow_variance = Some(compiler.rows.program.outputs.len());
            }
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
    if let Some(variance) = narrow_variance.and(compiler.variance) {
        compiler.rows.write_rows(&[variance], &[compiler.rows.rows()], DType::F32).ok()?;
    }
    (!results.is_empty() && compiler.rows.fits(tuner)).then_some(())?;
    let name = match combiner {
        _ if compiler.rows.program.sweeps() => name,
        Combiner::Exponentials { .. } => "logsumexp",
        Combiner::Moments => "moments",
        _ => "sums",
    };
    let tensors = compiler.rows.run(tuner, name, &compiler.an_input?).ok()?;
    if let Some(nth) = narrow_variance {
        variances::keep(&tensors[nth], &tensors[results.len()]);
    }
    Some(results.into_iter().zip(tensors).collect())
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
            (Step::Ones, _) => Some(vec![self.rows.program.formula.scalar(1.0); self.sides()]),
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
        let tensor = peek_strided(self.context, tensor)?;
        let value = match &self.image {
            Some(image) if image.shape() == tensor.meta.shape() => {
                vec![self.rows.read_strided(&tensor, tensor.meta.strides(), 0)]
            }
            Some(image) => {
                let mut strides = vec![0; image.rank()];
                strides[1] = broadcast_strides(&tensor).into_iter().sum();
                vec![self.rows.read_strided(&tensor, &strides, 0)]
            }
            None => {
                let firsts = (0..*tensor.meta.shape().last()?).step_by(self.rows.terms());
                firsts.map(|first| self.rows.read(&tensor, Columns { first, step: 1 })).collect()
            }
        };
        self.an_input = Some(tensor);
        Some(value)
    }

    /// The nodes in the value of a tensor for each term.
    fn sides(&self) -> usize {
        if self.image.is_some() { 1 } else { self.length / self.rows.terms() }
    }

    fn write(&mut self, result: &TensorIr, value: &Value) -> Option<()> {
        let (shape, terms) = (shape(self.context, result), self.rows.terms());
        match &self.image {
            Some(image) if image.shape() == shape => {
                return self.rows.write_terms(value[0], image.clone(), result.dtype).ok();
            }
            Some(_) => return self.rows.write_rows(value, shape, result.dtype).ok(),
            None => {}
        }
        let length = *shape.last()?;
        let columns = |side: usize| Columns { first: side * terms, step: usize::from(length > 1) };
        let parts: Vec<_> = value.iter().enumerate().map(|(side, node)| (*node, columns(side))).collect();
        self.rows.write(length, result.dtype, &parts).ok()
    }

    fn apply(&mut self, arithmetic: Arithmetic, inputs: &[usize]) -> Option<usize> {
        match self.rows.program.reduced.as_ref().zip(self.total) {
            Some(((_, terms), total))
                if arithmetic == Arithmetic::Binary(Binary::Sub) && inputs == [terms[0], total] =>
            {
                self.distance()
            }
            _ => arithmetic.apply(&mut self.rows.program.formula, inputs, self.context),
        }
    }

    /// A term less the first reduction's result. A mean is taken off in two parts, which keeps the digits that a large
    /// common offset would take.
    fn distance(&mut self) -> Option<usize> {
        let ((combiner, terms), formula) = (self.rows.program.reduced.clone()?, &mut self.rows.program.formula);
        let parts = if combiner == Combiner::Moments {
            [0, 3].map(|it| formula.push(Node::Total(it))).to_vec()
        } else {
            vec![self.total?]
        };
        Some(parts.into_iter().fold(terms[0], |rest, part| formula.binary(Binary::Sub, rest, part)))
    }

    /// `None` if a reduction of what comes of the first is of other terms than the first one's.
    fn reduce(&mut self, reducer: Reducer, term: usize, combiner: Combiner) -> Option<usize> {
        let (distance, count) = (self.distance(), self.rows.terms() as f32);
        let RowProgram { formula, reduced, .. } = &mut self.rows.program;
        let (own, terms) = reduced.get_or_insert_with(|| (combiner, vec![term]));
        let field = match (combiner, distance) {
            (Combiner::Sums(_), _) => {
                terms.extend((!terms.contains(&term)).then_some(term));
                *own = Combiner::Sums(terms.len());
                terms.iter().position(|it| *it == term)?
            }
            (_, None) => 0,
            (Combiner::Moments, Some(it)) => (term == formula.binary(Binary::Mul, it, it)).then_some(1)?,
            (_, Some(it)) => (term == formula.unary(Unary::Exp, it)).then_some(1)?,
        };
        let mut total = formula.push(Node::Total(field));
        if (combiner, field) == (Combiner::Moments, 0) {
            let offset = formula.push(Node::Total(3));
            total = formula.binary(Binary::Add, total, offset);
        } else if reducer == Reducer::Mean {
            total = formula.with_scalar(Binary::Div, total, count);
            self.variance = (combiner == Combiner::Moments).then_some(total);
        }
        self.total.get_or_insert(total);
        Some(total)
    }
}
