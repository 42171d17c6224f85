//! What the warps of a block share, and their way into every state space.

use super::barrier::Barrier;
use super::mbarrier::Mbarriers;
use super::shared::SharedMemory;
use super::{Agent, BARRIERS, Fallible, Fault, GlobalMemory, LANES, Manner, Warp, check_alignment};
use super::{Lanes, Mask, Outcome, each_lane, lanes_of};
use crate::finding::Kind;
use crate::ptx::Space;

/// The generic address at which a state space starts.
pub const fn window(space: Space) -> u64 {
    match space {
        Space::Generic | Space::Global => 0,
        Space::Shared => 2 << 32,
        Space::Local => 4 << 32,
        Space::Parameter => 6 << 32,
    }
}

/// The state space that an address means, and the address within it.
#[inline(always)]
pub fn locate(space: Space, address: u64) -> (Space, u64) {
    match space {
        Space::Generic => [Space::Shared, Space::Local, Space::Parameter]
            .into_iter()
            .find(|&space| address >> 32 == window(space) >> 32)
            .map_or((Space::Global, address), |space| (space, address - window(space))),
        // A compiler may keep these addresses in 32 bits, in which an offset wraps round.
        Space::Shared | Space::Local => (space, address & u64::from(u32::MAX)),
        _ => (space, address),
    }
}

pub struct Block<'a> {
    pub card: usize,
    pub global: &'a mut GlobalMemory,
    parameters: &'a [u8],
    pub shared: SharedMemory,
    pub barriers: [Barrier; BARRIERS],
    pub mbarriers: Mbarriers,
    pub warps: usize,
    pub live_warps: usize,
    /// How many groups of `wgmma` each warp has committed.
    pub wgmma_commits: [u32; LANES],
}

impl<'a> Block<'a> {
    pub fn new(card: usize, global: &'a mut GlobalMemory, parameters: &'a [u8], warps: usize) -> Self {
        Self {
            card,
            global,
            parameters,
            shared: SharedMemory::default(),
            barriers: Default::default(),
            mbarriers: Mbarriers::default(),
            warps,
            live_warps: warps,
            wgmma_commits: [0; LANES],
        }
    }

    pub fn restart(&mut self, shared_bytes: usize) {
        self.shared.reset(shared_bytes);
        self.barriers = Default::default();
        self.mbarriers = Mbarriers::default();
        self.live_warps = self.warps;
        self.wgmma_commits = [0; LANES];
    }

    /// Checks that nothing still uses the shared memory, which passes to another block, and lands the last stores.
    pub fn finish(&mut self, warp: &mut Warp) -> Fallible<()> {
        if let Some(group) = warp.bulk_stores.latest_group() {
            let reader = warp.asynchronous_reader(0, Agent::bulk_stores(warp.index), group);
            if !warp.clock.covers(&reader.access) {
                return Err(Fault::new(Kind::MissingWait, "the block ends while a bulk store reads its shared memory"));
            }
        }
        warp.bulk_stores.retire(u32::MAX).try_for_each(|store| store.land(self.global, self.card))?;
        self.mbarriers.check_idle()
    }

    /// Reads `N` bytes, which must be aligned to `N`.
    #[inline(always)]
    pub fn read<const N: usize>(
        &mut self,
        warp: &mut Warp,
        (lane, manner): (usize, Manner),
        (space, address): (Space, u64),
    ) -> Fallible<[u8; N]> {
        check_alignment(address, N)?;
        let source: &[u8] = match space {
            Space::Shared => return self.shared.read(&warp.accessor(lane, manner), address as usize),
            Space::Global | Space::Generic => self.global.bytes(self.card, address, N)?,
            Space::Local => warp.local(lane, address, N)?,
            Space::Parameter => self.parameter(address, N)?,
        };
        let mut bytes = [0; N];
        bytes.copy_from_slice(source);
        Ok(bytes)
    }

    #[inline(always)]
    pub fn write<const N: usize>(
        &mut self,
        warp: &mut Warp,
        (lane, manner): (usize, Manner),
        (space, address): (Space, u64),
        bytes: [u8; N],
    ) -> Fallible<()> {
        check_alignment(address, N)?;
        let target = match space {
            Space::Shared => return self.shared.write(&warp.accessor(lane, manner), address as usize, bytes),
            Space::Global | Space::Generic => self.global.bytes(self.card, address, N)?,
            Space::Local => warp.local(lane, address, N)?,
            Space::Parameter => return Err(Fault::new(Kind::OutOfBounds, "a kernel's parameters cannot be written")),
        };
        target.copy_from_slice(&bytes);
        Ok(())
    }

    /// A read by each of the `active` lanes.
    #[inline(always)]
    pub fn read_lanes<const N: usize>(
        &mut self,
        warp: &mut Warp,
        (active, manner): (Mask, Manner),
        (space, addresses): (Space, &Lanes<u64>),
        values: &mut Lanes<[u8; N]>,
    ) -> Outcome {
        if space == Space::Shared {
            let mut accessor = warp.accessor(0, manner);
            return each_lane(active, |lane| {
                accessor.access.lane = lane as u8;
                self.shared.read(&accessor, addresses[lane] as u32 as usize).map(|bytes| values[lane] = bytes)
            });
        }
        if matches!(space, Space::Global | Space::Generic)
            && let Some((bytes, offsets)) = self.global.common_allocation::<N>(self.card, active, addresses)
        {
            lanes_of(active).for_each(|lane| values[lane].copy_from_slice(&bytes[offsets[lane] as usize..][..N]));
            return Ok(());
        }
        each_lane(active, |lane| {
            self.read(warp, (lane, manner), locate(space, addresses[lane])).map(|bytes| values[lane] = bytes)
        })
    }

    /// A write by each of the `active` lanes.
    #[inline(always)]
    pub fn write_lanes<const N: usize>(
        &mut self,
        warp: &mut Warp,
        (active, manner): (Mask, Manner),
        (space, addresses): (Space, &Lanes<u64>),
        values: &Lanes<[u8; N]>,
    ) -> Outcome {
        if matches!(space, Space::Global | Space::Generic)
            && let Some((bytes, offsets)) = self.global.common_allocation::<N>(self.card, active, addresses)
        {
            lanes_of(active).for_each(|lane| bytes[offsets[lane] as usize..][..N].copy_from_slice(&values[lane]));
            return Ok(());
        }
        each_lane(active, |lane| self.write(warp, (lane, manner), locate(space, addresses[lane]), values[lane]))
    }

    #[inline]
    pub fn parameter(&self, address: u64, length: usize) -> Fallible<&[u8]> {
        self.parameters.get(address as usize..).and_then(|rest| rest.get(..length)).ok_or_else(|| {
            let size = self.parameters.len();
            Fault::new(Kind::OutOfBounds, format!("{length} bytes of the parameters lie at byte {address} of {size}"))
        })
    }
}
