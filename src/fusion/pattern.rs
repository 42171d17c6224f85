//! Formulas that are written as Rust expressions, and found in the graph from their last operation back.

use std::ops::{Add, Div, Mul, Sub};

use burn_ir::ScalarIr;

use super::graph::{Function, Op, Operand, Set, Value, is_alias};
use super::matching::Match;
use super::schedule::Running;
use crate::bridge::is_same_tensor;
use crate::kernels::formula::{Binary, Unary};
use crate::kernels::reduce::Reducer;

/// Each is built once, in a static, and never freed.
#[derive(Clone, Copy)]
pub struct Pattern(&'static Form);

enum Form {
    Variable(usize),
    Number(f64),
    Apply(Function, Vec<Pattern>),
    Reduce(Reducer, Pattern),
    Viewed(Pattern),
}

/// Variables stand for any tensor or scalar, and for the same one wherever they appear.
pub fn variables<const N: usize>() -> [Pattern; N] {
    std::array::from_fn(|nth| Pattern::new(Form::Variable(nth)))
}

#[derive(Clone, Default)]
pub struct Found {
    pub nodes: Set,
    /// The dimensions of each reduction.
    pub reduced: Vec<Vec<usize>>,
    variables: Vec<(usize, Operand)>,
    numbers: Vec<(ScalarIr, f64)>,
    /// A tensor from another thread has a new id at each use, so two ids may stand for one variable.
    twins: Vec<[Value; 2]>,
}

impl Found {
    pub fn operand(&self, variable: usize) -> Option<Operand> {
        self.variables.iter().find(|it| it.0 == variable).map(|it| it.1)
    }

    pub fn tensor(&self, variable: usize) -> Option<Value> {
        if let Operand::Tensor(value) = self.operand(variable)? { Some(value) } else { None }
    }

    /// Whether the numbers and the memory, which only a running block shows, are as the pattern has them.
    pub fn holds(&self, run: &Running<'_>) -> bool {
        let is_one =
            |[a, b]: &[Value; 2]| run.strided(*a).zip(run.strided(*b)).is_some_and(|it| is_same_tensor(&it.0, &it.1));
        self.numbers.iter().all(|(it, number)| run.scalar(*it) == Some(*number)) && self.twins.iter().all(is_one)
    }
}

impl Pattern {
    fn new(form: Form) -> Self {
        Self(Box::leak(Box::new(form)))
    }

    pub fn apply(self, function: Unary) -> Self {
        Self::new(Form::Apply(Function::Unary(function), vec![self]))
    }

    pub fn with(self, function: Binary, other: impl Into<Self>) -> Self {
        Self::new(Form::Apply(Function::Binary(function), vec![self, other.into()]))
    }

    pub fn reduce(self, reducer: Reducer) -> Self {
        Self::new(Form::Reduce(reducer, self))
    }

    /// The same values under any number of views.
    pub fn viewed(self) -> Self {
        Self::new(Form::Viewed(self))
    }

    /// The free nodes that compute `value` by this formula. A sum's or a product's operands may come in either order.
    pub fn find(self, m: &Match<'_>, value: Value) -> Option<Found> {
        self.extend(m, Operand::Tensor(value), Found::default())
    }

    /// Has the rule own this formula, if that ends at its anchor and no intermediate is needed elsewhere. It also gives
    /// the formula's result.
    pub fn claim(self, m: &mut Match<'_>) -> Option<(Found, Value)> {
        let result = *m.anchor.outputs.first()?;
        let found = self.find(m, result).filter(|found| m.graph.results(found.nodes).all(|it| it == result))?;
        m.own = found.nodes;
        Some((found, result))
    }

    fn extend(self, m: &Match<'_>, operand: Operand, mut found: Found) -> Option<Found> {
        let node = match (self.0, operand) {
            (Form::Number(number), Operand::Scalar(scalar)) => {
                found.numbers.push((scalar, *number));
                return Some(found);
            }
            (Form::Variable(nth), _) => {
                let is_given = |it: Value| m.graph.maker(it, m.graph.all()).is_none();
                match (found.operand(*nth), operand) {
                    (None, _) => found.variables.push((*nth, operand)),
                    (Some(earlier), _) if earlier == operand => {}
                    (Some(Operand::Tensor(a)), Operand::Tensor(b)) if is_given(a) && is_given(b) => {
                        found.twins.push([a, b])
                    }
                    _ => return None,
                }
                return Some(found);
            }
            (Form::Viewed(inner), Operand::Tensor(value)) => match m.maker(value).filter(|it| it.is_view()) {
                None => return inner.extend(m, operand, found),
                Some(view) => view,
            },
            (_, Operand::Tensor(value)) => m.maker(value)?,
            _ => return None,
        };
        found.nodes |= Set::of(node.position);
        let input = || Operand::Tensor(node.inputs[0]);
        match (self.0, &node.op) {
            (Form::Viewed(_), _) => self.extend(m, input(), found),
            // A sum of single values has become an alias.
            (Form::Reduce(Reducer::Sum, terms), _) if is_alias(&node.ir) => terms.extend(m, input(), found),
            (Form::Reduce(reducer, terms), Op::Reduce(own, dimensions)) if own == reducer => {
                found.reduced.push(dimensions.clone());
                terms.extend(m, input(), found)
            }
            (Form::Apply(function, patterns), Op::ElementWise(own, operands)) if own == function => {
                let in_order = |operands: &[Operand]| {
                    patterns
                        .iter()
                        .zip(operands)
                        .try_fold(found.clone(), |found, (it, operand)| it.extend(m, *operand, found))
                };
                let commutes = matches!(function, Function::Binary(Binary::Add | Binary::Mul));
                in_order(operands).or_else(|| commutes.then(|| in_order(&[operands[1], operands[0]]))?)
            }
            _ => None,
        }
    }
}

impl From<f64> for Pattern {
    fn from(number: f64) -> Self {
        Self::new(Form::Number(number))
    }
}

macro_rules! operators {
    ($($name:ident $method:ident)*) => {$(
        impl<T: Into<Pattern>> $name<T> for Pattern {
            type Output = Self;
            fn $method(self, other: T) -> Self {
                self.with(Binary::$name, other)
            }
        }
    )*};
}

operators!(Add add Sub sub Mul mul Div div);
