//! A problem as the tuner keys it and the report prints it. Its text is stored data.

use std::fmt;

use crate::tile::{Element, Fp8, Scheme, Space};

/// How a problem's extents are written.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Notation {
    /// `MxNxK`, the layouts of two operands, and any batch.
    Matrices,
    /// The same, and then the types that the operands are cast from.
    Cast([Element; 2]),
    /// The same, and then the scheme of the right operand.
    Quantized(Scheme),
    /// The same with `k` doubled, since it counts pairs, and then the schemes of both operands.
    Fp8(Fp8),
    /// Rows by terms, the layout of one operand, and then these words.
    Rows(&'static str),
    /// Entries by the values of each.
    Entries,
    /// Rows that are held by rows that are streamed, the features of each, and then these words.
    Heads(&'static str),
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
    /// For each operand, how many of its coordinates fall on one element of memory, as those of windows do. It is a
    /// power of two, and no part of the text.
    pub overlap: [usize; 2],
}

impl Signature {
    /// The largest problem that shares a plan with this one. Planning sees only that one, so a
    /// choice does not depend on which problem came first, and a plan that fits it fits them all.
    pub fn bucket(&self) -> Self {
        let Space { batch, m, n, k } = self.space;
        Self { space: Space { batch: round_up(batch), m: round_up(m), n: round_up(n), k: round_up(k) }, ..*self }
    }

    /// Its terms. Within a bucket, time is taken to follow them.
    pub fn work(&self) -> f64 {
        self.space.cells() as f64 * self.space.k as f64
    }

    /// The elements that one batch entry's operands take in memory, for each step along `k`.
    pub fn footprint(&self) -> [f64; 2] {
        let [m, n] = [self.space.m as f64 / self.overlap[0] as f64, self.space.n as f64 / self.overlap[1] as f64];
        match self.notation {
            Notation::Heads(_) => [n; 2],
            Notation::Quantized(scheme) => [m, n * scheme.bits() as f64 / (8 * self.element.bytes()) as f64],
            Notation::Cast(stored) => {
                [0, 1].map(|nth| [m, n][nth] * stored[nth].bytes() as f64 / self.element.bytes() as f64)
            }
            Notation::Matrices | Notation::Fp8(_) | Notation::Rows(_) | Notation::Entries => [m, n],
        }
    }

    /// The type that an operand is stored in, if it is cast from that.
    pub fn cast_from(&self, operand: usize) -> Option<Element> {
        if let Notation::Cast(stored) = self.notation {
            Some(stored[operand]).filter(|it| *it != self.element)
        } else {
            None
        }
    }

    /// That of a quantized right operand.
    pub fn scheme(&self) -> Option<Scheme> {
        if let Notation::Quantized(scheme) = self.notation { Some(scheme) } else { None }
    }

    pub fn fp8(&self) -> Option<Fp8> {
        if let Notation::Fp8(fp8) = self.notation { Some(fp8) } else { None }
    }
}

/// To two significant bits: 1, 2, 3, 4, 6, 8, 12, 16, 24 and so on.
pub fn round_up(extent: usize) -> usize {
    let extent = extent.max(1);
    extent.checked_next_multiple_of(1 << extent.ilog2().saturating_sub(1)).unwrap_or(extent)
}

impl fmt::Display for Signature {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Space { batch, m, n, k } = self.space;
        let lhs = if self.along_k[0] { 'N' } else { 'T' };
        let rhs = if self.along_k[1] { 'T' } else { 'N' };
        match self.notation {
            Notation::Fp8(_) => write!(f, "{} ", self.operation),
            _ => write!(f, "{} {} ", self.operation, self.element),
        }?;
        match self.notation {
            Notation::Matrices => write!(f, "{m}x{n}x{k} {lhs}{rhs}"),
            Notation::Cast([left, right]) => write!(f, "{m}x{n}x{k} {lhs}{rhs} from {left} and {right}"),
            Notation::Quantized(scheme) => write!(f, "{m}x{n}x{k} {lhs}{rhs} {scheme}"),
            Notation::Fp8(Fp8([left, right])) => write!(f, "{m}x{n}x{} {left} by {right}", 2 * k),
            Notation::Rows(words) => write!(f, "{n}x{k} {lhs}{words}"),
            Notation::Entries => write!(f, "{m}x{n}"),
            Notation::Heads(words) => write!(f, "{m}x{k} of {n}{words}"),
        }?;
        if batch != 1 {
            write!(f, " batch {batch}")?;
        }
        Ok(())
    }
}
