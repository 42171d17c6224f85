//! Checks the file of CubeCL's store before it is used. CubeCL would warn about a damaged one on every run, and never store
//! anything again.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::time::{SystemTime, UNIX_EPOCH};
use std::{fs, io, panic};

use cubecl::config::{CubeClRuntimeConfig, RuntimeConfig};
use cubecl::future::block_on;

use crate::lock::locked;

/// The database, its write-ahead log and the log's index.
const SUFFIXES: [&str; 3] = ["", "-wal", "-tshm"];

#[derive(Clone, PartialEq)]
enum Health {
    Sound,
    /// It is damaged, or locked, or may not be written, or lies on a file system that the database refuses.
    Unusable(String),
    Damaged,
}

/// Sets the store aside if it is damaged. Call it before anything opens the store, since CubeCL keeps the file that it
/// opened. It leaves CubeCL's settings unloaded, so that the program can still set them.
pub fn recover_store() {
    let is_configured = CubeClRuntimeConfig::storage().lock().is_some();
    let store = if is_configured {
        cubecl::environment::path()
    } else {
        let environment = CubeClRuntimeConfig::from_current_dir().override_from_env().environment;
        environment.path.root().join(cubecl::environment::file_name(&environment.name))
    };
    if store.is_file() {
        check(&store, false);
    }
}

/// Whether the store that CubeCL uses can be written, once any damage is set aside. If not, it warns once.
pub fn store_is_writable() -> bool {
    check(&cubecl::environment::path(), true)
}

fn check(store: &Path, warns: bool) -> bool {
    /// Each store's health after any recovery, and whether a warning has told of it.
    static CHECKED: Mutex<Vec<(PathBuf, Health, bool)>> = Mutex::new(Vec::new());
    let mut checked = locked(&CHECKED);
    let nth = checked.iter().position(|it| it.0 == store).unwrap_or_else(|| {
        checked.push((store.into(), recovered(store), false));
        checked.len() - 1
    });
    let (_, health, has_warned) = &mut checked[nth];
    if *health != Health::Sound && warns && !std::mem::replace(has_warned, true) {
        let cause = if let Health::Unusable(cause) = health { cause.as_str() } else { "its database panics there" };
        log::warn!(
            "the tuning store {} cannot be written, so each run tunes for itself: {cause}. To name a local folder, put \
             `path = {{ directory = \"...\" }}` under `[environment]` in cubecl.toml",
            store.display()
        );
    }
    *health == Health::Sound
}

fn recovered(store: &Path) -> Health {
    let made = store.parent().map_or(Ok(()), fs::create_dir_all);
    let health = made.map(|()| examine(store)).and_then(|health| match health != Health::Sound && store.is_file() {
        true => set_aside(store, health),
        false => Ok(health),
    });
    health.unwrap_or_else(|error| Health::Unusable(error.to_string()))
}

/// A store is shown to be damaged if a copy of it fails where a new one works, since those share its file system, and none
/// of its locks or permissions. Damage to the log's index needs no copy, which would rebuild it. The health is that of what is then in its place.
fn set_aside(store: &Path, health: Health) -> io::Result<Health> {
    let scratch = Scratch::beside(store)?;
    let copy = scratch.0.join(store.file_name().unwrap_or_default());
    let present: Vec<&str> = SUFFIXES.into_iter().filter(|it| with_suffix(store, it).exists()).collect();
    if examine(&with_suffix(&copy, ".new")) != Health::Sound {
        return Ok(health);
    }
    if health != Health::Damaged {
        present.iter().try_for_each(|it| fs::write(with_suffix(&copy, it), fs::read(with_suffix(store, it))?))?;
        if examine(&copy) == Health::Sound {
            return Ok(health);
        }
    }
    let folder = new_folder(store, "damaged")?;
    let moved = folder.join(store.file_name().unwrap_or_default());
    present.iter().try_for_each(|it| fs::rename(with_suffix(store, it), with_suffix(&moved, it)))?;
    log::warn!("the tuning store is damaged; it is now in {}, and a new one takes its place", folder.display());
    Ok(Health::Sound)
}

/// A folder that is removed with its contents.
struct Scratch(PathBuf);

impl Scratch {
    fn beside(store: &Path) -> io::Result<Self> {
        new_folder(store, "check").map(Self)
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        drop(fs::remove_dir_all(&self.0));
    }
}

fn new_folder(store: &Path, purpose: &str) -> io::Result<PathBuf> {
    let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
    let folder = with_suffix(store, &format!(".{purpose}-{}", now.as_micros()));
    fs::create_dir(&folder).map(|()| folder)
}

/// Opens the database as CubeCL does, and so makes it if it is missing.
fn examine(database: &Path) -> Health {
    use turso::Error::{Busy, BusySnapshot};
    let check = async {
        let builder = turso::Builder::new_local(&database.to_string_lossy()).experimental_multiprocess_wal(true);
        let connection = builder.build().await?.connect()?;
        // Damage to the log's index shows only in a write, as a panic.
        match connection.execute_batch("PRAGMA synchronous = OFF; PRAGMA user_version = 0").await {
            Ok(()) | Err(Busy(_) | BusySnapshot(_)) => {}
            Err(error) => return Err(error),
        }
        connection.prepare("PRAGMA quick_check").await?.query_row(()).await?.get::<String>(0)
    };
    if database.to_str().is_none() {
        return Health::Unusable("its path is not valid UTF-8".into());
    }
    match panic::catch_unwind(panic::AssertUnwindSafe(|| block_on(check))) {
        Ok(Ok(verdict)) if verdict != "ok" => Health::Unusable(verdict),
        // Another process is at work in it.
        Ok(Ok(_) | Err(Busy(_) | BusySnapshot(_))) => Health::Sound,
        Ok(Err(error)) => Health::Unusable(error.to_string()),
        Err(_) => Health::Damaged,
    }
}

fn with_suffix(path: &Path, suffix: &str) -> PathBuf {
    OsString::from_iter([path.as_os_str(), suffix.as_ref()]).into()
}
