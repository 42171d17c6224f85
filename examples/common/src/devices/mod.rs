//! Devices as a command line names them.

pub mod token;

use anyhow::{Context, Result, anyhow, bail};
use burn::remote::{ConnectError, RemoteHost};
use burn::tensor::{Device, DeviceType};
use token::{Token, VARIABLE};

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

/// False for a driver that runs GPU code on a CPU, which small problems suit better.
pub fn is_gpu(device: &Device) -> bool {
    device.identity().is_some_and(|it| it.physical.is_some() && !it.name.starts_with("Software "))
}

pub fn is_cuda(device: &Device) -> bool {
    device.identity().is_some_and(|it| it.fingerprint.starts_with("ptx"))
}

fn open_one(name: &str) -> Result<Device> {
    let (backend, index) = name.split_once('#').unwrap_or((name, "0"));
    let index = usize::from(index.parse::<u16>().with_context(|| format!("`{index}` is not a number of a device"))?);
    if backend.starts_with("ws://") {
        return connect(backend, index);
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

fn connect(url: &str, index: usize) -> Result<Device> {
    let dial = |token: &Option<Token>| {
        let secret = token.as_ref().map_or("", |it| &it.secret);
        Device::remote_options(&RemoteHost::websocket(url).with_credential(secret)).device_index(index).init()
    };
    let mut token = Token::for_client(url)?;
    let mut outcome = dial(&token);
    // Burn waits for a server that is starting, which may only then have written its token.
    if token.is_none() && matches!(outcome, Err(ConnectError::Unauthorized)) {
        token = Token::for_client(url)?;
        if token.is_some() {
            outcome = dial(&token);
        }
    }
    let remedy = format!("Set {VARIABLE} to a copy of the file that the server named when it started");
    match (outcome, token) {
        (Err(ConnectError::Unauthorized), None) => bail!("the server asks for a token. {remedy}"),
        (Err(ConnectError::Unauthorized), Some(token)) => {
            bail!("the server refused the token in {}. {remedy}", token.path.display())
        }
        (outcome, _) => Ok(outcome?),
    }
}
