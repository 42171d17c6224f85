use super::{Hardware, Merge, Partitioning, Plan, Refusal, Space};

/// The cubes of one launch, and how many steps each walks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Grid {
    pub space: Space,
    pub partitioning: Partitioning,
    /// The plan's merge, cut down so that no cube is left without a step. Both atomic merges are [`Merge::Atomic`] here.
    pub merge: Merge,
    pub cubes: usize,
    /// The most steps that a cube walks.
    pub share: usize,
    /// Whether splits differ by a step at most. Otherwise all but the last have the full share.
    pub is_balanced: bool,
}

impl Grid {
    pub fn new(space: &Space, plan: &Plan) -> Self {
        let partitioning = plan.partitioning;
        let (tiles, steps) = (partitioning.tiles(space), partitioning.steps(space));
        let split = |merge: fn(usize) -> Merge, splits: usize| {
            let splits = splits.min(steps).max(1);
            let merge = if splits == 1 { Merge::Whole } else { merge(splits) };
            (merge, tiles.saturating_mul(splits), steps.div_ceil(splits))
        };
        let (merge, cubes, share) = match plan.merge {
            Merge::Whole => (Merge::Whole, tiles, steps),
            Merge::Atomic(splits) | Merge::TmaAtomic(splits) => split(Merge::Atomic, splits),
            Merge::Workspace(splits) => split(Merge::Workspace, splits),
            Merge::StreamK(cubes) => {
                let work = tiles.saturating_mul(steps);
                let share = work.div_ceil(cubes).max(1);
                (Merge::StreamK(work.div_ceil(share)), work.div_ceil(share), share)
            }
        };
        Self {
            space: *space,
            partitioning,
            merge,
            cubes,
            share,
            is_balanced: matches!(merge, Merge::Atomic(_) | Merge::Workspace(_)),
        }
    }

    /// The same tiles, with splits that end every `share` steps however many there are, and that merge in order.
    pub fn cut_by_position(self, share: usize) -> Self {
        let parts = self.partitioning.steps(&self.space).div_ceil(share).max(1);
        let merge = if parts > 1 { Merge::Workspace(parts) } else { Merge::Whole };
        Self {
            merge,
            cubes: self.partitioning.tiles(&self.space).saturating_mul(parts),
            share,
            is_balanced: false,
            ..self
        }
    }

    pub fn check(&self, hardware: &Hardware) -> Result<(), Refusal> {
        let most = hardware.max_grid.iter().fold(1usize, |all, side| all.saturating_mul(*side));
        Refusal::unless_within("cubes", self.cubes, most.min(i32::MAX as usize))?;
        if let Merge::StreamK(_) = self.merge {
            Refusal::unless_within("steps in all", self.cubes.saturating_mul(self.share), i32::MAX as usize)?;
        }
        Ok(())
    }
}
