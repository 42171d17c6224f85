//! An axis that is cut into groups whose sizes only the device knows.
//!
//! A group's pieces take *slots* from `start / piece + group` on, which no other group's reach. So a cube finds its group
//! by a search of the starts alone, pieces are of one length however uneven the groups are, and at most one slot for each
//! group is idle.

use cubecl::prelude::*;
use cubecl::server::Handle;

use crate::tile::layout::{ReadOnly, words};
use crate::tile::plan::{Grid, Merge};

#[derive(Clone, Debug)]
pub struct Ragged {
    /// Where each group starts, where the last one ends, and the axis's extent. None is less than the one before.
    pub starts: Handle,
    pub groups: usize,
    pub axis: RaggedAxis,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum RaggedAxis {
    /// Each group is the rows of one batch entry of the right operand. The rows after the last give zeros if it
    /// `fills_rest`, and are otherwise left as they are.
    Rows { fills_rest: bool },
    /// Each group is the terms of one batch entry of the result.
    Terms,
}

impl Ragged {
    /// The rows in a tile, or the terms in a split.
    fn piece(&self, grid: &Grid) -> usize {
        match (self.axis, grid.merge) {
            (RaggedAxis::Rows { .. }, _) => grid.partitioning.m.tile(),
            (RaggedAxis::Terms, Merge::Whole) => (grid.share + 1) * grid.partitioning.k.tile(),
            (RaggedAxis::Terms, _) => grid.share * grid.partitioning.k.tile(),
        }
    }

    /// The groups, and any rest.
    fn ranges(&self) -> usize {
        self.groups + usize::from(self.axis == RaggedAxis::Rows { fills_rest: true })
    }

    pub fn slots(&self, grid: &Grid) -> usize {
        let extent = if self.axis == RaggedAxis::Terms { grid.space.k } else { grid.space.m };
        extent / self.piece(grid) + self.ranges()
    }

    pub fn argument(&self, grid: &Grid) -> GroupsLaunch {
        GroupsLaunch::new(
            words(&self.starts),
            self.groups,
            self.ranges(),
            self.piece(grid),
            self.axis == RaggedAxis::Terms,
        )
    }
}

/// A [`Ragged`] axis on the device.
#[derive(CubeType, CubeLaunch)]
pub struct Groups {
    starts: ReadOnly<Box<[u32]>>,
    pub count: usize,
    ranges: usize,
    piece: usize,
    #[cube(comptime)]
    pub cuts_terms: bool,
}

#[cube]
impl Groups {
    pub fn start(&self, group: usize) -> usize {
        self.starts.inner[group] as usize
    }

    pub fn first_slot(&self, group: usize) -> usize {
        self.start(group) / self.piece + group
    }

    /// The group of a slot, and how far into it the slot's piece starts.
    pub fn find(&self, slot: usize) -> (usize, usize) {
        let mut group = 0usize;
        let mut count = self.ranges;
        // The loop tests last, since lavapipe runs the rest of a body after its exit.
        loop {
            let half = count / 2;
            group += select(self.first_slot(group + half) <= slot, half, 0usize);
            count -= half;
            if count == 1 {
                break;
            }
        }
        (group, (slot - self.first_slot(group)) * self.piece)
    }
}
