//! The memory that training needs, so that a size that cannot fit is refused before anything is allocated.
//!
//! Counts are f64, since flags may be large enough to overflow any integer. They err on the low side.

pub mod transformer;

use anyhow::{Result, ensure};
use burn::backend::DispatchDevice;
use burn::tensor::Device;
use indicatif::HumanBytes;
use sysinfo::{MemoryRefreshKind, RefreshKind, System};

/// In cells of four bytes.
pub struct Footprint {
    pub largest_tensor: f64,
    pub on_each_device: f64,
    pub on_host: f64,
}

impl Footprint {
    pub fn on_host(cells: f64) -> Self {
        Self { largest_tensor: 0.0, on_each_device: 0.0, on_host: cells }
    }

    /// `flags` are those that set the sizes, with their values.
    pub fn ensure_fits(&self, flags: &str, devices: &[Device]) -> Result<()> {
        let ensure_room = |cells: f64, limit: u64, place: &str, holder: &str| {
            let needed = HumanBytes((4.0 * cells) as u64);
            ensure!(
                needed.0 <= limit,
                "{flags} cannot fit: that needs at least {needed} {place}, and {holder} {}",
                HumanBytes(limit)
            );
            Ok(())
        };
        let mut on_host = self.on_host;
        for device in devices {
            match device.clone().without_autodiff().as_dispatch() {
                DispatchDevice::Cube(device) => {
                    let client = device.client();
                    let (memory, identity) = (&client.properties().memory, &client.properties().identity);
                    ensure_room(self.largest_tensor, memory.max_page_size, "in one tensor", "the device allows")?;
                    match memory.max_memory().filter(|_| identity.physical.is_some()) {
                        Some(limit) => ensure_room(self.on_each_device, limit, "of memory", "the device has")?,
                        None => on_host += self.on_each_device,
                    }
                }
                // A server does not tell its limits.
                DispatchDevice::Remote(_) => {}
                _ => on_host += self.on_each_device,
            }
        }
        ensure_room(on_host, host_bytes(), "of memory", "this machine has")
    }
}

fn host_bytes() -> u64 {
    let system = System::new_with_specifics(RefreshKind::nothing().with_memory(MemoryRefreshKind::everything()));
    system.cgroup_limits().map_or(system.total_memory(), |limits| limits.total_memory) + system.total_swap()
}
