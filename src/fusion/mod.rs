//! The drop-in. It reads Burn's queue into a `graph`, where `rules` claim the nodes that tile kernels run. The `schedule`
//! orders those claims, and hands the rest to Burn through the `guards`.

mod bound;
mod capture;
mod context;
mod graph;
mod guards;
mod lowering;
mod matching;
mod naming;
mod pattern;
mod queue;
mod rules;
mod schedule;
mod streams;
mod trace;
pub mod transcript;
mod variances;
mod watch;

use std::sync::Mutex;

use burn_cubecl::fusion::{BUILTIN_NAMES, RegistryError, register, remove};

#[cfg(test)]
pub use self::trace::sample::with_bias_and_exp;
use crate::lock::locked;
use crate::{Config, Error, Mode};

static INSTALLED: Mutex<bool> = Mutex::new(false);

/// Runs every model in this process on tile kernels, as the environment configures.
///
/// Call it at the top of `main`. A second call changes nothing.
///
/// # Errors
/// Those of [`install_with`], and [`Error::UnknownSetting`] for a bad value in one of the variables
/// that [`Config::from_env`] reads.
pub fn install() -> Result<(), Error> {
    install_with(Config::from_env()?)
}

/// Like [`install`], with `config` in place of the environment. The first call's configuration
/// holds for the whole process.
///
/// # Errors
/// [`Error::InstalledLate`] after the first tensor operation, and [`Error::Registration`] if another version of
/// this crate is installed.
pub fn install_with(config: Config) -> Result<(), Error> {
    let mut installed = locked(&INSTALLED);
    if !*installed {
        // Removing nothing tells whether the registry is sealed, so that a late call fails in every mode.
        remove("").map_err(refused)?;
        if config.mode != Mode::Off {
            register(queue::Provider).map_err(refused)?;
            // The schedule runs Burn's own fusers itself.
            BUILTIN_NAMES.into_iter().try_for_each(remove).map_err(refused)?;
            // Burn would otherwise copy a tensor's data from the device only when that is first looked at, by when the tensor
            // may have been overwritten in place. This switch has no other effect.
            burn_std::set_runtime_kind(burn_std::RuntimeKind::Async);
            // A device may open the store before any tuner exists.
            #[cfg(not(target_family = "wasm"))]
            crate::tune::recover_store();
            watch::start();
        }
        // It fails where there is no WebGPU, which opening a device then tells.
        #[cfg(all(target_family = "wasm", feature = "wgpu"))]
        drop(crate::browser::request_subgroups());
        *installed = true;
    }
    let active = config.clone().activate();
    if *active != config {
        log::warn!("burn-tile is already configured with {active:?}, so {config:?} is ignored");
    }
    Ok(())
}

/// Whether the drop-in runs Burn's queue.
pub fn is_running() -> bool {
    *locked(&INSTALLED) && Config::active().is_ok_and(|it| it.mode != Mode::Off)
}

fn refused(error: RegistryError) -> Error {
    match error {
        RegistryError::ServiceRunning => Error::InstalledLate,
        other => Error::Registration(other.to_string()),
    }
}
