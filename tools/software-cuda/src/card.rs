//! The cards that the driver can pose as.

/// CUDA 13.0, and the version of PTX that came with it.
pub const DRIVER_VERSION: i32 = 13_000;
pub const NEWEST_PTX: u32 = 90;

pub const MOST_THREADS: u32 = 1024;
pub const LARGEST_BLOCK: [u32; 3] = [1024, 1024, 64];
pub const LARGEST_GRID: [u32; 3] = [i32::MAX as u32, 65_535, 65_535];
/// The shared memory that a kernel may have without opting in to more.
pub const DEFAULT_SHARED_BYTES: usize = 48 << 10;

pub struct Card {
    pub key: &'static str,
    pub name: &'static str,
    /// The compute capability as PTX's targets spell it, so 8.9 is 89.
    pub capability: u32,
    pub multiprocessors: u32,
    pub threads_per_multiprocessor: u32,
    /// The shared memory of a block that has opted in.
    pub shared_bytes: usize,
    pub memory_bytes: usize,
}

pub static CARDS: [Card; 5] = [
    Card {
        key: "h100",
        name: "Software H100",
        capability: 90,
        multiprocessors: 132,
        threads_per_multiprocessor: 2048,
        shared_bytes: 227 << 10,
        memory_bytes: 80 << 30,
    },
    Card {
        key: "a100",
        name: "Software A100",
        capability: 80,
        multiprocessors: 108,
        threads_per_multiprocessor: 2048,
        shared_bytes: 163 << 10,
        memory_bytes: 40 << 30,
    },
    Card {
        key: "rtx4090",
        name: "Software RTX 4090",
        capability: 89,
        multiprocessors: 128,
        threads_per_multiprocessor: 1536,
        shared_bytes: 99 << 10,
        memory_bytes: 24 << 30,
    },
    Card {
        key: "rtx5090",
        name: "Software RTX 5090",
        capability: 120,
        multiprocessors: 170,
        threads_per_multiprocessor: 1536,
        shared_bytes: 99 << 10,
        memory_bytes: 32 << 30,
    },
    Card {
        key: "t4",
        name: "Software T4",
        capability: 75,
        multiprocessors: 40,
        threads_per_multiprocessor: 1024,
        shared_bytes: 64 << 10,
        memory_bytes: 15 << 30,
    },
];
