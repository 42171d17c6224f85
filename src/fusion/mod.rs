//! The drop-in door: fusers that take over Burn's own operations.

mod builtin;
mod context;
mod convolution;
mod epilogue;
mod product;
mod reduction;
mod replay;
mod search;
mod sink;
mod trace;
mod watch;

use std::sync::{Mutex, PoisonError};

use burn_cubecl::fusion::{RegistryError, register, remove};

use self::builtin::Builtin;
use crate::{Config, Error, Mode};

/// Above any score of Burn's own fusers, which count saved reads and writes in hundreds.
const WINNING_SCORE: u64 = 1 << 40;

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
    static INSTALLED: Mutex<bool> = Mutex::new(false);
    let mut installed = INSTALLED.lock().unwrap_or_else(PoisonError::into_inner);
    if !*installed {
        // Removing nothing tells whether the registry is sealed, so that a late call fails in every mode.
        remove("").map_err(refused)?;
        let active = config.clone().activate();
        if active.mode != Mode::Off {
            for builtin in Builtin::ALL {
                remove(builtin.burns_name()).and_then(|()| register(builtin)).map_err(refused)?;
            }
            register(product::Provider).map_err(refused)?;
            register(reduction::Provider).map_err(refused)?;
            register(convolution::Provider).map_err(refused)?;
            search::keep_queue_order();
            watch::start();
        }
        *installed = true;
    }
    let active = config.clone().activate();
    if *active != config {
        log::warn!("burn-tile is already configured with {active:?}, so {config:?} is ignored");
    }
    Ok(())
}

fn refused(error: RegistryError) -> Error {
    match error {
        RegistryError::ServiceRunning => Error::InstalledLate,
        other => Error::Registration(other.to_string()),
    }
}
