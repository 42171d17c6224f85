//! What a name can stand for.

use super::Space;

/// Where a block's shared memory starts. Recent cards keep the first KiB for themselves, so 0 is never valid.
pub const SHARED_BASE: usize = 1024;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Symbol {
    /// An index into the program's registers.
    Register(usize),
    /// An index into the program's labels.
    Label(usize),
    Variable(Space, u64),
    /// Its address is known only once all static shared memory has been placed.
    DynamicShared,
    Special(Special),
}

/// The read-only registers. The indices are axes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Special {
    Thread(usize),
    BlockSize(usize),
    Block(usize),
    GridSize(usize),
    Lane,
    Warp,
    LanesBelow,
    DynamicSharedBytes,
    /// The time at which the block started.
    Clock,
    Constant(u32),
}

impl Special {
    pub fn named(name: &str) -> Option<Self> {
        let (stem, axis) = name.split_once('.').unwrap_or((name, ""));
        let axis = ["x", "y", "z"].iter().position(|&known| known == axis);
        // Every cluster is one block.
        Some(match stem {
            "%tid" => Self::Thread(axis?),
            "%ntid" => Self::BlockSize(axis?),
            "%ctaid" | "%clusterid" => Self::Block(axis?),
            "%nctaid" | "%nclusterid" => Self::GridSize(axis?),
            "%cluster_ctaid" | "%cluster_ctarank" => Self::Constant(0),
            "%cluster_nctaid" | "%cluster_nctarank" => Self::Constant(1),
            "%laneid" => Self::Lane,
            "%warpid" => Self::Warp,
            "%lanemask_lt" => Self::LanesBelow,
            "%dynamic_smem_size" => Self::DynamicSharedBytes,
            "%clock" | "%clock64" | "%globaltimer" => Self::Clock,
            "WARP_SZ" => Self::Constant(32),
            _ => return None,
        })
    }
}
