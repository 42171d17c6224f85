//! What to put in a bug report about a device.

use std::fmt;

use burn::backend::DispatchDevice;
use burn::tensor::Device;
use cubecl::future::block_on;

use crate::kernels::{CHECKED, math_library};
use crate::tile::{Class, Element, Hardware};
use crate::{Config, Error, Reason, Refusal, bridge};

/// A device as the planner sees it, and the outcome of each path's self-check. See [`diagnose`].
#[derive(Clone, Debug)]
pub struct Diagnosis {
    runtime: &'static str,
    hardware: Hardware,
    checks: Vec<(String, Result<(), Refusal>)>,
}

impl Diagnosis {
    /// Each instruction, loader and type that the device has, such as `mma async f16`, and why it failed if it did.
    pub fn checks(&self) -> &[(String, Result<(), Refusal>)] {
        &self.checks
    }
}

/// Describes a device, and runs all its self-checks, whatever is stored.
///
/// # Errors
/// [`Error::NotServed`] if tile kernels do not run on it in this process, and [`Error::UnknownSetting`] for a bad
/// environment variable.
pub fn diagnose(device: &Device) -> Result<Diagnosis, Error> {
    let (config, device) = (Config::active()?, device.clone().without_autodiff());
    #[allow(irrefutable_let_patterns, reason = "other backends are features of Burn")]
    let DispatchDevice::Cube(device) = device.as_dispatch() else {
        return Err(Error::NotServed(Reason::OtherBackend.to_string()));
    };
    let tuner = bridge::open(&device.client());
    let paths = CHECKED.iter().flat_map(|family| family.paths(&tuner.hardware).into_iter().map(move |it| (family, it)));
    let checks = paths.map(|(family, path)| (path.to_string(), tuner.check_anew(*family, path)));
    let checks = checks.chain([("math library".into(), math_library::self_check(&tuner).and_then(block_on))]);
    Ok(Diagnosis {
        runtime: tuner.client.name(),
        hardware: tuner.planned_for(config).clone(),
        checks: checks.collect(),
    })
}

impl fmt::Display for Diagnosis {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let it = &self.hardware;
        let class = match it.class {
            Class::Gpu => "a GPU",
            Class::Cpu => "a CPU's SIMD lanes",
            Class::Threads => "a CPU's threads",
        };
        let list = |words: Vec<String>| if words.is_empty() { "none".into() } else { words.join(", ") };
        let matrix = |element: &Element| {
            let (instruction, [m, n, k]) = it.matrix_instruction(*element)?;
            Some(format!("{element} {m}x{n}x{k} ({})", instruction.name()))
        };
        let has = [
            (it.atomic_lanes > 0, "f32 atomics"),
            (it.wide_addresses, "64-bit indices"),
            (it.copy_async, "asynchronous copies"),
            (it.tma, "TMA"),
            (it.wgmma, "wgmma"),
            (it.fp8, "FP8"),
        ];
        let lines = [
            ("burn-tile", env!("CARGO_PKG_VERSION").into()),
            ("device", format!("{} through {}, planned as {class}", it.name, self.runtime)),
            (
                "processors",
                format!("{}{}", it.processors, if it.counts_processors { "" } else { ", which it does not report" }),
            ),
            ("planes", format!("{}{} units", if it.fixed_plane { "" } else { "up to " }, it.plane)),
            ("cubes", format!("up to {} units and {} KiB of shared memory", it.max_units, it.shared_bytes >> 10)),
            (
                "buffers",
                format!(
                    "up to {} MiB, of {}",
                    it.max_buffer_bytes >> 20,
                    list(it.elements.iter().map(Element::to_string).collect())
                ),
            ),
            ("matrices", list(it.elements.iter().filter_map(matrix).collect())),
            ("also", list(has.into_iter().filter(|it| it.0).map(|it| it.1.into()).collect())),
        ];
        lines.iter().try_for_each(|(name, value)| writeln!(f, "{name:11} {value}"))?;
        self.checks.iter().try_for_each(|(path, outcome)| match outcome {
            Ok(()) => write!(f, "\n{path:24} passed its self-check"),
            Err(refusal) => write!(f, "\n{path:24} FAILED: {refusal}"),
        })
    }
}
