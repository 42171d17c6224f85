//! Vector clocks, which say whether one access to shared memory is ordered before another.

use std::fmt::{self, Display};

const AGENTS: usize = 128;
/// The lane of an access that a warp makes as one, such as `ldmatrix`.
pub const WHOLE_WARP: usize = 32;

/// Whatever accesses shared memory in an order of its own.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct Agent(u8);

impl Agent {
    const BULK_STORES: usize = 32;
    const WARPGROUPS: usize = 64;
    const MBARRIERS: usize = 72;

    pub fn warp(warp: usize) -> Self {
        Self(warp as u8)
    }

    pub fn bulk_stores(warp: usize) -> Self {
        Self((Self::BULK_STORES + warp) as u8)
    }

    pub fn wgmma(warpgroup: usize) -> Self {
        Self((Self::WARPGROUPS + warpgroup) as u8)
    }

    /// The copies that one mbarrier tracks. Very many mbarriers share agents, which can hide a race but not invent one.
    pub fn mbarrier(nth: usize) -> Self {
        Self((Self::MBARRIERS + nth % (AGENTS - Self::MBARRIERS)) as u8)
    }

    pub fn is_asynchronous(self) -> bool {
        usize::from(self.0) >= Self::BULK_STORES
    }
}

/// For each agent, the latest epoch whose accesses are known to be complete. Epochs count from 1.
#[derive(Clone)]
pub struct Clock([u32; AGENTS]);

impl Default for Clock {
    fn default() -> Self {
        Self([0; AGENTS])
    }
}

impl Clock {
    #[inline(always)]
    pub fn covers(&self, access: &Access) -> bool {
        access.epoch <= self.0[usize::from(access.agent.0) % AGENTS]
    }

    pub fn raise(&mut self, agent: Agent, epoch: u32) {
        let known = &mut self.0[usize::from(agent.0)];
        *known = epoch.max(*known);
    }

    pub fn join(&mut self, other: &Self) {
        self.0.iter_mut().zip(&other.0).for_each(|(own, &other)| *own = other.max(*own));
    }
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Manner {
    #[default]
    Never,
    Plain,
    /// An atomic or volatile access, which does not race with another such.
    Strong,
    /// A write by a copy that no wait has completed yet.
    InFlight,
    /// A write by a copy that has completed.
    Copied,
}

#[derive(Clone, Copy, Default)]
pub struct Access {
    pub epoch: u32,
    pub line: u32,
    pub agent: Agent,
    pub lane: u8,
    pub manner: Manner,
}

impl Display for Access {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (usize::from(self.agent.0), usize::from(self.lane)) {
            (Agent::MBARRIERS.., _) => write!(f, "a copy")?,
            (agent @ Agent::WARPGROUPS.., _) => write!(f, "a wgmma of warpgroup {}", agent - Agent::WARPGROUPS)?,
            (agent @ Agent::BULK_STORES.., _) => write!(f, "a bulk store of warp {}", agent - Agent::BULK_STORES)?,
            (warp, WHOLE_WARP) => write!(f, "warp {warp}")?,
            (warp, lane) => write!(f, "lane {lane} of warp {warp}")?,
        }
        write!(f, " at line {}", self.line)
    }
}

/// An access that is being made, with what its thread knows to be complete.
#[derive(Clone, Copy)]
pub struct Accessor<'a> {
    pub access: Access,
    pub clock: &'a Clock,
}

impl Accessor<'_> {
    #[inline(always)]
    pub fn may_follow(&self, earlier: &Access) -> bool {
        let own = &self.access;
        let shares_a_thread = || own.lane == earlier.lane || usize::from(own.lane.max(earlier.lane)) == WHOLE_WARP;
        self.clock.covers(earlier)
            || (own.agent == earlier.agent && shares_a_thread())
            || (own.manner == Manner::Strong && earlier.manner == Manner::Strong)
    }
}
