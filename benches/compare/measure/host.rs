//! What the host spends: on a warm call, and in memory.

use std::alloc::{GlobalAlloc, Layout, System};
use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Instant;

use anyhow::Result;
use burn::prelude::*;
use cubecl::dry_run::DryRun;

/// A dry run does all of the host's work and drops each launch, which leaves the device out of it.
pub fn time_tiny_products(calls: usize, device: &Device) -> Result<f64> {
    let operand = Tensor::<2>::from_data([[1.0; 4]; 4], device);
    let call = || operand.clone().matmul(operand.clone());
    call().try_into_data()?;
    let _dry = DryRun::new();
    let start = Instant::now();
    let results: Vec<Tensor<2>> = (0..calls).map(|_| call()).collect();
    device.sync()?;
    Ok(start.elapsed().as_secs_f64() / results.len() as f64)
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
