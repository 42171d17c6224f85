//! A problem as the tuner keys it and the report prints it. Its text is stored data.

use std::fmt;

use crate::tile::{Element, Space};

/// How a problem's extents are written.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Notation {
    /// `MxNxK`, the layouts of two operands, and any batch.
    Matrices,
    /// Rows by terms, the layout of one operand, and then these words.
    Rows(&'static str),
}

/// What decides an operation's plan.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Signature {
    pub operation: &'static str,
    pub notation: Notation,
    pub element: Element,
    pub space: Space,
    /// For each operand, whether memory runs along `k`.
    pub along_k: [bool; 2],
}

impl fmt::Display for Signature {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Space { batch, m, n, k } = self.space;
        let lhs = if self.along_k[0] { 'N' } else { 'T' };
        if let Notation::Rows(words) = self.notation {
            return write!(f, "{} {} {n}x{k} {lhs}{words}", self.operation, self.element);
        }
        let rhs = if self.along_k[1] { 'T' } else { 'N' };
        write!(f, "{} {} {m}x{n}x{k} {lhs}{rhs}", self.operation, self.element)?;
        if batch != 1 {
            write!(f, " batch {batch}")?;
        }
        Ok(())
    }
}
