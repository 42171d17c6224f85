//! The numbered barriers of `bar.sync`, `bar.arrive` and `bar.red`.

use super::Warp;
use super::clock::Clock;

pub const BARRIERS: usize = 16;

/// How many threads brought a true predicate to `bar.red`, and how many a false one.
#[derive(Clone, Copy, Default)]
pub struct Votes {
    pub ayes: u32,
    pub noes: u32,
}

#[derive(Default)]
pub struct Barrier {
    arrived_warps: usize,
    /// How often the barrier has opened.
    generation: u64,
    gathered: (Clock, Votes),
    published: (Clock, Votes),
}

impl Barrier {
    /// Gives the generation that the warp has joined.
    pub fn arrive(&mut self, warp: &mut Warp, votes: Votes) -> u64 {
        let (clock, tally) = &mut self.gathered;
        warp.release(clock);
        tally.ayes += votes.ayes;
        tally.noes += votes.noes;
        self.arrived_warps += 1;
        self.generation
    }

    pub fn open_if_reached_by(&mut self, warps: usize, generation: u64) {
        if self.generation == generation && self.arrived_warps >= warps {
            self.published = std::mem::take(&mut self.gathered);
            self.arrived_warps = 0;
            self.generation += 1;
        }
    }

    /// Lets the warp through if its generation has opened.
    pub fn pass(&self, warp: &mut Warp, generation: u64) -> Option<Votes> {
        let (clock, votes) = &self.published;
        (self.generation > generation).then(|| {
            warp.clock.join(clock);
            *votes
        })
    }
}
