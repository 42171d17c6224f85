//! Sets of a graph's nodes.

use std::ops::{BitAnd, BitOr, BitOrAssign, Sub};

/// A bit for each position in the graph.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct Set(u128);

impl Set {
    /// A graph has at most this many nodes, which also bounds how long the queue waits.
    pub const CAPACITY: usize = u128::BITS as usize;

    pub fn of(position: usize) -> Self {
        Self(1 << position)
    }

    pub fn has(self, position: usize) -> bool {
        self.meets(Self::of(position))
    }

    pub fn meets(self, other: Self) -> bool {
        !(self & other).is_empty()
    }

    pub fn is_empty(self) -> bool {
        self.0 == 0
    }

    pub fn first(self) -> Option<usize> {
        self.0.checked_ilog2().map(|_| self.0.trailing_zeros() as usize)
    }

    /// The position after its last node.
    pub fn end(self) -> usize {
        Self::CAPACITY - self.0.leading_zeros() as usize
    }

    pub fn positions(self) -> impl DoubleEndedIterator<Item = usize> + Clone {
        (self.first().unwrap_or(0)..self.end()).filter(move |it| self.has(*it))
    }
}

impl FromIterator<usize> for Set {
    fn from_iter<I: IntoIterator<Item = usize>>(positions: I) -> Self {
        Self(positions.into_iter().fold(0, |all, it| all | 1 << it))
    }
}

impl BitOr for Set {
    type Output = Self;
    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

impl BitOrAssign for Set {
    fn bitor_assign(&mut self, other: Self) {
        self.0 |= other.0;
    }
}

impl BitAnd for Set {
    type Output = Self;
    fn bitand(self, other: Self) -> Self {
        Self(self.0 & other.0)
    }
}

impl Sub for Set {
    type Output = Self;
    fn sub(self, other: Self) -> Self {
        Self(self.0 & !other.0)
    }
}
