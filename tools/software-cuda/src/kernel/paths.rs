//! The groups into which a warp's lanes have diverged.

use crate::machine::Mask;

#[derive(Clone, Copy)]
pub struct Path {
    pub step: usize,
    pub lanes: Mask,
    pub rank: u32,
}

/// These are kept in the order of their ranks.
#[derive(Default)]
pub struct Paths(Vec<Path>);

impl Paths {
    pub fn get(&self, nth: usize) -> Option<Path> {
        self.0.get(nth).copied()
    }

    #[inline(always)]
    pub fn remove(&mut self, nth: usize) {
        if nth + 1 == self.0.len() { self.0.truncate(nth) } else { _ = self.0.remove(nth) }
    }

    /// `path` has at least one lane. Most warps never diverge, and so have no other.
    #[inline(always)]
    pub fn add(&mut self, path: Path) {
        if self.0.is_empty() { self.0.push(path) } else { self.merge(path) }
    }

    /// Lanes that are at the same step go on together.
    fn merge(&mut self, mut path: Path) {
        if let Some(nth) = self.0.iter().position(|other| other.step == path.step) {
            let other = self.0.remove(nth);
            path = Path { lanes: path.lanes | other.lanes, rank: path.rank.max(other.rank), ..path };
        }
        self.0.insert(self.0.partition_point(|other| other.rank <= path.rank), path);
    }
}
