//! Element-wise arithmetic as data, which a row reduction, a product's sink or attention compiles in.

mod functions;
mod outcomes;
mod ports;
mod rows;
mod sink;

use std::sync::Arc;

use cubecl::prelude::*;
pub use functions::{Binary, Unary};
pub use outcomes::rounded;
pub use ports::{Access, Flag, Port};
pub use rows::{Read, RowProgram};

use self::functions::{binary, chosen, unary};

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
    /// The second node where the first is true, and elsewhere the third.
    Select(usize, usize, usize),
}

/// The nodes are compiled in, and the scalars are not.
#[derive(Clone, Debug, Default)]
pub struct Formula {
    nodes: Vec<Node>,
    /// For each node, the [bits](read_bit) of the reads that it comes of.
    sources: Vec<u128>,
    scalars: Vec<f32>,
}

/// All reads past the bits share the last, so a kernel may then bind a tensor that it does not load.
fn read_bit(read: usize) -> u128 {
    1 << read.min(u128::BITS as usize - 1)
}

impl Formula {
    /// The node's position.
    pub fn push(&mut self, node: Node) -> usize {
        self.nodes.iter().position(|it| *it == node).unwrap_or_else(|| {
            let sources = &self.sources;
            let own = match node {
                Node::Read(nth) => read_bit(nth),
                Node::Total(_) | Node::Scalar(_) => 0,
                Node::Unary(_, of) => sources[of],
                Node::Binary(_, lhs, rhs) => sources[lhs] | sources[rhs],
                Node::Select(condition, a, b) => sources[condition] | sources[a] | sources[b],
            };
            self.sources.push(own);
            self.nodes.push(node);
            self.nodes.len() - 1
        })
    }

    pub fn node(&self, position: usize) -> Node {
        self.nodes[position]
    }

    /// The value of a node that is a scalar.
    pub fn number(&self, position: usize) -> Option<f32> {
        if let Node::Scalar(nth) = self.nodes[position] { Some(self.scalars[nth]) } else { None }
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
        roots.into_iter().any(|it| self.sources[it] & read_bit(read) != 0)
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
                Node::Select(condition, a, b) => values.push(chosen::<N>(values[condition], values[a], values[b])),
            }
        }
        values
    }

    pub fn last<N: Size>(&self, reads: &Sequence<Vector<f32, N>>, totals: &Sequence<Vector<f32, N>>) -> Vector<f32, N> {
        let values = self.values::<N>(reads, totals);
        values[comptime![self.nodes.len() - 1]]
    }
}
