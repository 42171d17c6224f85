//! Sets a damaged store aside. CubeCL would warn about it on every run, and never store anything again.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::time::{SystemTime, UNIX_EPOCH};
use std::{fs, io, panic};

use cubecl::future::block_on;

use crate::lock::locked;

/// The database, its write-ahead log and the log's index.
const SUFFIXES: [&str; 3] = ["", "-wal", "-tshm"];

#[derive(PartialEq)]
enum Health {
    Sound,
    /// It is damaged, or locked, or may not be written.
    Doubtful,
    Damaged,
}

/// Call it before anything opens the store, since CubeCL keeps the file that it opened.
pub fn recover_store() {
    static CHECKED: Mutex<Vec<PathBuf>> = Mutex::new(Vec::new());
    let (store, mut checked) = (cubecl::environment::path(), locked(&CHECKED));
    if !checked.contains(&store) {
        let health = if store.is_file() { examine(&store) } else { Health::Sound };
        if health != Health::Sound {
            let moved = set_aside(&store, health);
            moved.unwrap_or_else(|error| log::warn!("{} cannot be opened: {error}", store.display()));
        }
        checked.push(store);
    }
}

/// A copy settles a doubt, since it shares no lock and no permission.
fn set_aside(store: &Path, health: Health) -> io::Result<()> {
    let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
    let folder = with_suffix(store, &format!(".damaged-{}", now.as_micros()));
    let copy = folder.join(store.file_name().unwrap_or_default());
    let present: Vec<&str> = SUFFIXES.into_iter().filter(|it| with_suffix(store, it).exists()).collect();
    fs::create_dir(&folder)?;
    let copied = present.iter().try_for_each(|it| fs::write(with_suffix(&copy, it), fs::read(with_suffix(store, it))?));
    if copied.is_err() || (health == Health::Doubtful && examine(&copy) == Health::Sound) {
        return fs::remove_dir_all(folder).and(copied);
    }
    present.iter().try_for_each(|it| fs::rename(with_suffix(store, it), with_suffix(&copy, it)))?;
    log::warn!("the tuning store is damaged; it is now in {}, and a new one takes its place", folder.display());
    Ok(())
}

fn examine(database: &Path) -> Health {
    let check = async {
        let builder = turso::Builder::new_local(database.to_str()?).experimental_multiprocess_wal(true);
        let connection = builder.build().await.ok()?.connect().ok()?;
        // Damage to the log's index shows only in a write, as a panic. An error is a lock's or a permission's.
        let _ = connection.execute_batch("PRAGMA synchronous = OFF; PRAGMA user_version = 0").await;
        connection.query("PRAGMA quick_check", ()).await.ok()?.next().await.ok()??.get::<String>(0).ok()
    };
    match panic::catch_unwind(panic::AssertUnwindSafe(|| block_on(check))) {
        Ok(Some(verdict)) if verdict == "ok" => Health::Sound,
        Ok(_) => Health::Doubtful,
        Err(_) => Health::Damaged,
    }
}

fn with_suffix(path: &Path, suffix: &str) -> PathBuf {
    OsString::from_iter([path.as_os_str(), suffix.as_ref()]).into()
}
