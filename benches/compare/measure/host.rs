//! What the host spends: on a warm call, and in memory.

use std::alloc::{GlobalAlloc, Layout, System};
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Instant;

use anyhow::Result;
use burn::prelude::*;
use cubecl::dry_run::DryRun;
use cubecl::logging::{LaunchObservation, LaunchObserver};
use serde::{Deserialize, Serialize};

use super::callgrind;
use super::llama::{Cache, Llama, numbers};

/// The Llama starts with this many positions. Lengths then never repeat, and the next 32 share one bucket.
const CACHED: usize = 96;

#[derive(Clone, Copy, Debug, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Program {
    /// Products of 4x4x4 with one input, of which the plugin takes three in a launch
    Product,
    /// A decoding step of a small Llama
    Llama,
}

/// A program whose blocks are cached and whose kernels are compiled.
pub struct Warm {
    /// It ends with a sync.
    batch: Box<dyn FnMut() -> Result<()>>,
    launches: usize,
}

#[derive(Serialize, Deserialize)]
pub struct Timing {
    pub seconds: f64,
    pub launches: usize,
}

impl Warm {
    pub fn new(program: Program, device: &Device) -> Result<Self> {
        let device = device.clone();
        let mut batch: Box<dyn FnMut() -> Result<()>> = match program {
            Program::Product => {
                let operand = numbers([4, 4], &device);
                // CubeCL's pool walks all live allocations to make one, so each result is dropped at once.
                Box::new(move || {
                    (0..200).for_each(|_| drop(operand.clone().matmul(operand.clone())));
                    Ok(device.sync()?)
                })
            }
            Program::Llama => {
                let (model, mut cache) = (Llama::new(&device), Cache::of_length(CACHED, &device));
                Box::new(move || {
                    let _token = model.decode(1, &mut cache);
                    Ok(device.sync()?)
                })
            }
        };
        // Self-checks have to run, so the first batch is no dry run.
        batch()?;
        let (_dry, launches) = (DryRun::new(), Arc::new(Launches::default()));
        (0..3).try_for_each(|_| batch())?;
        let _watching = LaunchObservation::new(launches.clone());
        batch()?;
        Ok(Self { batch, launches: launches.0.load(Ordering::Relaxed) })
    }

    /// A dry run does all of the host's work and drops each launch, which leaves the device out of it.
    pub fn time(&mut self, batches: usize) -> Result<Timing> {
        let (_dry, start) = (DryRun::new(), Instant::now());
        callgrind::counting(|| (0..batches).try_for_each(|_| (self.batch)()))?;
        Ok(Timing { seconds: start.elapsed().as_secs_f64(), launches: batches * self.launches })
    }
}

#[derive(Default)]
struct Launches(AtomicUsize);

impl LaunchObserver for Launches {
    fn launched(&self, _: &'static str) {
        self.0.fetch_add(1, Ordering::Relaxed);
    }
}

/// Each index gives a different shape. Extents are multiples of 8 from 32 up, which reaches thousands of
/// buckets with few kernels, so that CubeCL's cache of those does not hide the tuner's own memory.
pub fn heap_after_shapes(indices: Range<u64>, device: &Device) -> Result<usize> {
    const EXTENTS: u64 = 22;
    let operand = |rows: usize, columns: usize, transposed: bool| match transposed {
        true => Tensor::<2>::empty([columns, rows], device).transpose(),
        false => Tensor::empty([rows, columns], device),
    };
    let _dry = DryRun::new();
    for index in indices {
        let digits = [0, 1, 2].map(|place| index * 7919 / EXTENTS.pow(place) % EXTENTS);
        let [m, n, k] = digits.map(|digit| 8 * (4.0 * 1.21f64.powi(digit as i32)).round() as usize);
        let mut random = fastrand::Rng::with_seed(index);
        let _result = operand(m, k, random.bool()).matmul(operand(k, n, random.bool()));
        device.sync()?;
    }
    Ok(HEAP.0.load(Ordering::Relaxed))
}

#[global_allocator]
static HEAP: Counting = Counting(AtomicUsize::new(0));

struct Counting(AtomicUsize);

// SAFETY: both methods pass their arguments to the system allocator unchanged.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        self.0.fetch_add(layout.size(), Ordering::Relaxed);
        // SAFETY: the caller's contract is the system allocator's.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        self.0.fetch_sub(layout.size(), Ordering::Relaxed);
        // SAFETY: the pointer came from `alloc` above.
        unsafe { System.dealloc(pointer, layout) }
    }
}
