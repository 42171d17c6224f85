use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use anyhow::Result;
use burn::prelude::*;
use cubecl::MemoryScope;
use cubecl::client::Client;
use cubecl::logging::{LaunchObservation, LaunchObserver};

/// The result of `work`, and the most device memory that it had added at any launch.
pub fn peak_bytes<T>(client: &Client, device: &Device, work: impl FnOnce() -> Result<T>) -> Result<(T, u64)> {
    device.sync()?;
    let (before, peak) = (bytes_in_use(client), Arc::new(Peak { client: client.clone(), bytes: AtomicU64::new(0) }));
    let _watching = LaunchObservation::new(peak.clone());
    let result = work()?;
    device.sync()?;
    Ok((result, peak.bytes.load(Ordering::Relaxed).saturating_sub(before)))
}

fn bytes_in_use(client: &Client) -> u64 {
    client.memory_report(MemoryScope::Device).usage().bytes_in_use
}

/// Memory peaks at a launch, when all that the kernel uses is allocated.
struct Peak {
    client: Client,
    bytes: AtomicU64,
}

impl LaunchObserver for Peak {
    fn launched(&self, _: &'static str) {
        self.bytes.fetch_max(bytes_in_use(&self.client), Ordering::Relaxed);
    }
}
