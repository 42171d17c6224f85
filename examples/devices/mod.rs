//! Devices as a command line names them.

use anyhow::{Context, Result, anyhow};
use burn::remote::RemoteHost;
use burn::tensor::{Device, DeviceType};

pub const HELP: &str =
    "A backend or ws://HOST:PORT, with #N for its Nth device, such as vulkan#1. Repeat it for several";

/// Burn's default device if there are no `names`.
pub fn open(names: &[String]) -> Result<Vec<Device>> {
    match names {
        [] => Ok(vec![Device::default()]),
        _ => {
            names.iter().map(|name| open_one(name).with_context(|| format!("cannot open the device {name}"))).collect()
        }
    }
}

fn open_one(name: &str) -> Result<Device> {
    let (backend, index) = name.split_once('#').unwrap_or((name, "0"));
    let index: usize = index.parse().with_context(|| format!("`{index}` is not a number"))?;
    if backend.starts_with("ws://") {
        return Ok(Device::remote_options(&RemoteHost::websocket(backend)).device_index(index).init()?);
    }
    let built = [
        #[cfg(feature = "vulkan")]
        ("vulkan", DeviceType::Vulkan),
        #[cfg(feature = "wgpu")]
        ("wgpu", DeviceType::Wgpu),
        #[cfg(feature = "metal")]
        ("metal", DeviceType::Metal),
        #[cfg(feature = "cuda")]
        ("cuda", DeviceType::Cuda),
        #[cfg(feature = "rocm")]
        ("rocm", DeviceType::Rocm),
        ("flex", DeviceType::Flex),
    ];
    let known = built.each_ref().map(|(name, _)| *name).join(", ");
    let (_, kind) =
        built.into_iter().find(|(name, _)| *name == backend).with_context(|| format!("this build has {known}"))?;
    let found = Device::enumerate(kind).into_vec();
    found.get(index).cloned().ok_or_else(|| anyhow!("this machine has {}, counted from #0", found.len()))
}
