//! Sequences that lie end to end. Kernels take them for a padded batch, and each tile starts where its sequence does.

use cubecl::prelude::*;

use super::Attention;
use crate::tile::{Arena, Optional, WordInput};

#[derive(CubeType, CubeLaunch)]
pub struct Sequences {
    pub offsets: Optional<WordInput>,
    key_heads: usize,
}

impl Attention {
    pub(super) fn sequences(&self, arena: &Arena) -> SequencesLaunch {
        SequencesLaunch::new(self.scores.offsets.as_ref().map(|it| arena.words(it)).into(), self.extents.key_heads)
    }
}

/// The rows of one key head of one sequence.
#[derive(CubeType, Clone, Copy)]
#[expand(derive(Clone, Copy))]
pub struct Window {
    pub batch: usize,
    /// The positions before them.
    pub start: usize,
    pub rows: usize,
}

#[cube]
impl Sequences {
    /// In a padded batch it has `rows`, and a position has `group` of them.
    pub fn window(&self, batch: usize, rows: usize, group: usize) -> Window {
        if comptime![self.offsets.is_some] {
            let (offsets, at) = (self.offsets.value.as_ref().unwrap(), batch / self.key_heads);
            Window {
                batch,
                start: offsets.at(at) as usize,
                rows: (offsets.at(at + 1) - offsets.at(at)) as usize * group,
            }
        } else {
            Window { batch, start: 0usize, rows }
        }
    }
}
