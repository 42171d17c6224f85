//! A problem as the tuner keys it and the report prints it. Its text is stored data.

use std::fmt;

use crate::tile::{Combiner, Element, Space};

/// Which kernel runs an operation, and so which plans it has.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Family {
    Product,
    /// A user's arithmetic, under those of a product's plans that load directly.
    Custom,
    RowReduction {
        combiner: Combiner,
        terms: Work,
        /// Whether each row is walked again, to write a result for each term.
        sweeps: bool,
        /// Whether its results are plain sums, which an accumulator can take.
        adds: bool,
    },
}

/// What a row reduction does to get a term.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Work {
    Read,
    /// It runs the element-wise operations that came before it.
    Traced,
    /// The same, where those cost about as little as the read.
    LightlyTraced,
    /// It does the arithmetic of its own operation.
    Computed,
}

/// What decides an operation's plan.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Signature {
    pub operation: &'static str,
    pub family: Family,
    pub element: Element,
    pub space: Space,
    /// For each operand, whether memory runs along `k`.
    pub along_k: [bool; 2],
}

impl fmt::Display for Signature {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Space { batch, m, n, k } = self.space;
        let lhs = if self.along_k[0] { 'N' } else { 'T' };
        if let Family::RowReduction { terms, .. } = self.family {
            let fused = match terms {
                Work::Traced => " fused",
                Work::LightlyTraced => " lightly fused",
                Work::Read | Work::Computed => "",
            };
            return write!(f, "{} {} {n}x{k} {lhs}{fused}", self.operation, self.element);
        }
        let rhs = if self.along_k[1] { 'T' } else { 'N' };
        write!(f, "{} {} {m}x{n}x{k} {lhs}{rhs}", self.operation, self.element)?;
        if batch != 1 {
            write!(f, " batch {batch}")?;
        }
        Ok(())
    }
}
