//! How a value is combined into memory, by an atomic, a bulk reduction or a collective.

use crate::number::{Exact, Rounding};
use crate::ptx::Type;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reduction {
    Add,
    Min,
    Max,
    And,
    Or,
    Xor,
    Increment,
    Decrement,
    Exchange,
}

/// The little-endian value of at most eight bytes.
#[inline(always)]
pub fn from_bytes(bytes: &[u8]) -> u64 {
    bytes.iter().rev().fold(0, |value, &byte| value << 8 | u64::from(byte))
}

impl Reduction {
    pub const NAMED: [(&str, Self); 9] = [
        ("add", Self::Add),
        ("min", Self::Min),
        ("max", Self::Max),
        ("and", Self::And),
        ("or", Self::Or),
        ("xor", Self::Xor),
        ("inc", Self::Increment),
        ("dec", Self::Decrement),
        ("exch", Self::Exchange),
    ];

    /// Combines each element of `terms` into the one of `target`.
    pub fn apply(self, ty: Type, target: &mut [u8], terms: &[u8]) {
        let element = match ty {
            Type::FloatPair(format) => Type::Float(format),
            Type::Unsigned(128) => Type::U64,
            _ => ty,
        };
        let size = element.bytes();
        for (target, term) in target.chunks_exact_mut(size).zip(terms.chunks_exact(size)) {
            let result = self.combine(element, from_bytes(target), from_bytes(term));
            target.iter_mut().zip(result.to_le_bytes()).for_each(|(target, byte)| *target = byte);
        }
    }

    pub fn combine(self, ty: Type, old: u64, term: u64) -> u64 {
        match (self, ty) {
            (Self::Add, Type::Float(format)) => {
                format.encode(Exact::sum(format.decode(old), format.decode(term)), Rounding::NearestEven)
            }
            (Self::Min, Type::Float(format)) => format.nearest(format.decode(old).min(format.decode(term))),
            (Self::Max, Type::Float(format)) => format.nearest(format.decode(old).max(format.decode(term))),
            (Self::Add, _) => old.wrapping_add(term),
            (Self::Min, _) => ty.integer(old).min(ty.integer(term)) as u64,
            (Self::Max, _) => ty.integer(old).max(ty.integer(term)) as u64,
            (Self::And, _) => old & term,
            (Self::Or, _) => old | term,
            (Self::Xor, _) => old ^ term,
            (Self::Increment, _) if old >= term => 0,
            (Self::Increment, _) => old + 1,
            (Self::Decrement, _) if old == 0 || old > term => term,
            (Self::Decrement, _) => old - 1,
            (Self::Exchange, _) => term,
        }
    }
}
