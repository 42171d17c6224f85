//! Element-wise arithmetic as data, which a row reduction or a product's sink compiles in.

mod ports;
mod rows;

use std::sync::Arc;

use cubecl::prelude::*;
pub use ports::{Access, Port};
pub use rows::{Read, RowProgram};

use super::activation::{Activation, activate, activation_backward};
use crate::tile::{Element, rounded};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Unary {
    Neg,
    Abs,
    Exp,
    Log,
    Sqrt,
    Recip,
    Erf,
    Activate(Activation),
    /// To what a tensor of this type would hold.
    Round(Element),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Binary {
    Add,
    Sub,
    Mul,
    Div,
    Pow,
    Max,
    /// Zero where the second value is nonzero, and elsewhere the first. A product with a mask would keep a NaN.
    ZeroWhere,
    /// From an activation's input and its result's gradient, its input's gradient.
    ActivationBackward(Activation),
}

/// A value in f32. It refers to earlier nodes by position.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Node {
    /// One of those that the kernel loads.
    Read(usize),
    /// One of those that the kernel sums: a field of a partial state, or a product.
    Total(usize),
    Scalar(usize),
    Unary(Unary, usize),
    Binary(Binary, usize, usize),
}

/// The nodes are compiled in, and the scalars are not.
#[derive(Clone, Debug, Default)]
pub struct Formula {
    nodes: Vec<Node>,
    scalars: Vec<f32>,
}

impl Formula {
    /// The node's position.
    pub fn push(&mut self, node: Node) -> usize {
        self.nodes.iter().position(|it| *it == node).unwrap_or_else(|| {
            self.nodes.push(node);
            self.nodes.len() - 1
        })
    }

    pub fn unary(&mut self, function: Unary, of: usize) -> usize {
        self.push(Node::Unary(function, of))
    }

    pub fn binary(&mut self, function: Binary, lhs: usize, rhs: usize) -> usize {
        self.push(Node::Binary(function, lhs, rhs))
    }

    pub fn scalar(&mut self, value: f32) -> usize {
        self.scalars.push(value);
        self.push(Node::Scalar(self.scalars.len() - 1))
    }

    pub fn with_scalar(&mut self, function: Binary, lhs: usize, rhs: f32) -> usize {
        let rhs = self.scalar(rhs);
        self.binary(function, lhs, rhs)
    }

    /// Whether any of `roots` comes of this read.
    pub fn needs(&self, roots: impl IntoIterator<Item = usize>, read: usize) -> bool {
        let mut comes_of_it = Vec::with_capacity(self.nodes.len());
        for node in &self.nodes {
            comes_of_it.push(match *node {
                Node::Read(nth) => nth == read,
                Node::Total(_) | Node::Scalar(_) => false,
                Node::Unary(_, of) => comes_of_it[of],
                Node::Binary(_, lhs, rhs) => comes_of_it[lhs] || comes_of_it[rhs],
            });
        }
        roots.into_iter().any(|it| comes_of_it[it])
    }

    /// The nodes up to `last`.
    pub fn argument(&self, last: usize) -> EvaluatorLaunch {
        EvaluatorLaunch::new(self.scalars.iter().copied().collect(), self.nodes[..=last].into())
    }
}

/// A [`Formula`] on the device.
#[derive(CubeType, CubeLaunch)]
pub struct Evaluator {
    scalars: Sequence<f32>,
    #[cube(comptime)]
    nodes: Arc<[Node]>,
}

#[cube]
impl Evaluator {
    /// Every node's value. The compiler drops those that go unused, and their loads.
    pub fn values<N: Size>(
        &self,
        reads: &Sequence<Vector<f32, N>>,
        totals: &Sequence<Vector<f32, N>>,
    ) -> Sequence<Vector<f32, N>> {
        let mut values = Sequence::<Vector<f32, N>>::new();
        #[unroll]
        for position in 0..comptime![self.nodes.len()] {
            match comptime![self.nodes[position]] {
                Node::Read(nth) => values.push(reads[nth]),
                Node::Total(nth) => values.push(totals[nth]),
                Node::Scalar(nth) => values.push(Vector::new(self.scalars[nth])),
                Node::Unary(function, of) => values.push(unary::<N>(values[of], function)),
                Node::Binary(function, lhs, rhs) => values.push(binary::<N>(values[lhs], values[rhs], function)),
            }
        }
        values
    }

    pub fn last<N: Size>(&self, reads: &Sequence<Vector<f32, N>>, totals: &Sequence<Vector<f32, N>>) -> Vector<f32, N> {
        let values = self.values::<N>(reads, totals);
        values[comptime![self.nodes.len() - 1]]
    }
}

#[cube]
fn unary<N: Size>(x: Vector<f32, N>, #[comptime] function: Unary) -> Vector<f32, N> {
    match function {
        Unary::Neg => -x,
        Unary::Abs => x.abs(),
        Unary::Exp => x.exp(),
        Unary::Log => x.ln(),
        Unary::Sqrt => x.sqrt(),
        Unary::Recip => Vector::new(1.0f32) / x,
        Unary::Erf => x.erf(),
        Unary::Activate(activation) => activate::<N>(x, activation),
        Unary::Round(element) => rounded::<N>(x, element),
    }
}

#[cube]
fn binary<N: Size>(lhs: Vector<f32, N>, rhs: Vector<f32, N>, #[comptime] function: Binary) -> Vector<f32, N> {
    match function {
        Binary::Add => lhs + rhs,
        Binary::Sub => lhs - rhs,
        Binary::Mul => lhs * rhs,
        Binary::Div => lhs / rhs,
        Binary::Pow => lhs.powf(rhs),
        Binary::Max => max(lhs, rhs),
        Binary::ZeroWhere => select_many(rhs.equal(&Vector::new(0.0f32)), lhs, Vector::new(0.0f32)),
        Binary::ActivationBackward(activation) => activation_backward::<N>(lhs, rhs, activation),
    }
}
