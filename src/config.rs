use std::env;
use std::sync::OnceLock;

use crate::Error;

/// Which kernels run. Mirrors `BURN_TILE`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Mode {
    /// `auto`: tile kernels, except where Burn's own has been timed, and is faster.
    #[default]
    Auto,
    /// `force`: a tile kernel wherever one can serve, which starts on atomic split-K where K is long.
    Force,
    /// `off`: stock Burn, for custom ops too.
    Off,
}

/// When plans are timed. Mirrors `BURN_TILE_TUNE`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Tune {
    /// `lazy`: a step at a time, where a problem takes a real share of the time and looks slow.
    #[default]
    Lazy,
    /// `full`: at first sight.
    Full,
    /// `off`: never. Stored choices still apply.
    Off,
}

/// How far results repeat bit for bit. Mirrors `BURN_TILE_DETERMINISM`.
///
/// Either guarantee implies [`Mode::Force`], and covers the operations that tile kernels serve.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Determinism {
    /// `off`: sums may be taken in any order.
    #[default]
    Off,
    /// `repeatable`: the same bits across calls and processes on one device.
    Repeatable,
    /// `batch-invariant`: also the same bits for a row, whatever else is in its batch.
    BatchInvariant,
}

/// The settings of [`install_with`](crate::install_with).
///
/// ```
/// use burn_tile::{Config, Determinism};
///
/// let config = Config::from_env()?.with_determinism(Determinism::Repeatable);
/// burn_tile::install_with(config)?;
/// # Ok::<(), burn_tile::Error>(())
/// ```
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Config {
    /// Which kernels run.
    pub mode: Mode,
    /// When plans are timed.
    pub tune: Tune,
    /// How far results repeat.
    pub determinism: Determinism,
}

static INSTALLED: OnceLock<Config> = OnceLock::new();

impl Config {
    /// Reads `BURN_TILE`, `BURN_TILE_TUNE` and `BURN_TILE_DETERMINISM`. One that is unset or empty
    /// takes its default.
    ///
    /// # Errors
    /// [`Error::UnknownSetting`], which lists the known values.
    pub fn from_env() -> Result<Self, Error> {
        Ok(Self {
            mode: setting("BURN_TILE", [("auto", Mode::Auto), ("force", Mode::Force), ("off", Mode::Off)])?,
            tune: setting("BURN_TILE_TUNE", [("lazy", Tune::Lazy), ("full", Tune::Full), ("off", Tune::Off)])?,
            determinism: setting(
                "BURN_TILE_DETERMINISM",
                [
                    ("off", Determinism::Off),
                    ("repeatable", Determinism::Repeatable),
                    ("batch-invariant", Determinism::BatchInvariant),
                ],
            )?,
        })
    }

    /// Sets [`Self::mode`].
    #[must_use]
    pub fn with_mode(self, mode: Mode) -> Self {
        Self { mode, ..self }
    }

    /// Sets [`Self::tune`].
    #[must_use]
    pub fn with_tune(self, tune: Tune) -> Self {
        Self { tune, ..self }
    }

    /// Sets [`Self::determinism`].
    #[must_use]
    pub fn with_determinism(self, determinism: Determinism) -> Self {
        Self { determinism, ..self }
    }

    /// Whether Burn's kernel may be chosen where a tile kernel could serve.
    pub(crate) fn admits_burn(&self) -> bool {
        self.mode == Mode::Auto && self.determinism == Determinism::Off
    }

    /// Makes this the process's configuration unless one was installed before, and returns the one in force.
    pub(crate) fn activate(self) -> &'static Self {
        INSTALLED.get_or_init(|| self)
    }

    /// The configuration in force. Custom ops work without `install`, and follow the environment until then.
    pub(crate) fn active() -> Result<&'static Self, Error> {
        static FROM_ENV: OnceLock<Config> = OnceLock::new();
        match INSTALLED.get().or(FROM_ENV.get()) {
            Some(config) => Ok(config),
            None => Self::from_env().map(|config| FROM_ENV.get_or_init(|| config)),
        }
    }
}

fn setting<T: Copy + Default>(variable: &'static str, known: [(&str, T); 3]) -> Result<T, Error> {
    let value = env::var_os(variable).unwrap_or_default();
    if value.is_empty() {
        return Ok(T::default());
    }
    let found = known.iter().find(|(name, _)| value == *name);
    found.map(|(_, setting)| *setting).ok_or_else(|| Error::UnknownSetting {
        variable,
        value: value.to_string_lossy().into_owned(),
        known: known.map(|(name, _)| name).join(", "),
    })
}
