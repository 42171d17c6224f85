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

    pub fn remove(&mut self, nth: usize) {
        self.0.remove(nth);
    }

    /// Lanes that are at the same step go on together.
    pub fn add(&mut self, mut path: Path) {
        if path.lanes == 0 {
            return;
        }
        if let Some(nth) = self.0.iter().position(|other| other.step == path.step) {
            let other = self.0.remove(nth);
            path = Path { lanes: path.lanes | other.lanes, rank: path.rank.max(other.rank), ..path };
        }
        self.0.insert(self.0.partition_point(|other| other.rank <= path.rank), path);
    }
}
