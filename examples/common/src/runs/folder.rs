use std::collections::BTreeMap;
use std::fs::{self, File, TryLockError};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use anyhow::{Context, Result, bail, ensure};
use tempfile::NamedTempFile;
use walkdir::WalkDir;

const PRIVATE: &str = ".burn-tile";
const LOCK: &str = ".burn-tile/lock";
const LEDGER: &str = ".burn-tile/written.json";
const SCRATCH: &str = ".burn-tile/scratch";

/// Each file that a run wrote, and its BLAKE3 hash. A log has none, since it grows.
type Ledger = BTreeMap<PathBuf, Option<String>>;

/// A folder that one run has to itself, and in which it replaces or removes only what runs wrote. Names are relative
/// to it.
pub struct RunFolder {
    path: PathBuf,
    ledger: Mutex<Ledger>,
    /// The system frees it however the process ends.
    _lock: File,
}

impl RunFolder {
    pub fn open(path: &Path) -> Result<Self> {
        Self::lock_and_read(path).with_context(|| format!("cannot use {}", path.display()))
    }

    fn lock_and_read(path: &Path) -> Result<Self> {
        fs::create_dir_all(path.join(PRIVATE))?;
        let lock = File::options().create(true).append(true).open(path.join(LOCK))?;
        match lock.try_lock() {
            Err(TryLockError::WouldBlock) => bail!("another run is using it"),
            outcome => outcome?,
        }
        let (ledger, scratch) = (path.join(LEDGER), path.join(SCRATCH));
        let ledger = match ledger.exists() {
            true => serde_json::from_slice(&fs::read(ledger)?).with_context(|| format!("its {LEDGER} is damaged"))?,
            false => Ledger::new(),
        };
        // A run that was killed while it saved has left its files there.
        if scratch.exists() {
            fs::remove_dir_all(&scratch)?;
        }
        fs::create_dir(scratch)?;
        Ok(Self { path: path.into(), ledger: Mutex::new(ledger), _lock: lock })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn ensure_vacant(&self, name: impl AsRef<Path>) -> Result<()> {
        let path = self.path.join(name);
        ensure!(
            path.symlink_metadata().is_err(),
            "{} is in this run's way; move it, or use another folder",
            path.display()
        );
        Ok(())
    }

    /// The name is vacant, or that of a file which is as a run wrote it.
    pub fn ensure_replaceable(&self, name: &str) -> Result<()> {
        let (path, written) =
            (self.path.join(name), self.ledger.lock().expect("no holder panics").get(Path::new(name)).cloned());
        let is_own = path.symlink_metadata().is_ok_and(|it| it.is_file()) && written == Some(hash(&path).ok());
        if is_own { Ok(()) } else { self.ensure_vacant(name) }
    }

    /// Gives a file that is [replaceable](Self::ensure_replaceable) these bytes.
    pub fn replace(&self, name: &str, bytes: &[u8]) -> Result<()> {
        self.ensure_replaceable(name)?;
        self.remove(name)?;
        self.add(name, |path| Ok(fs::write(path, bytes)?))
    }

    /// `write` makes a file or a folder at the path that it is given, which gets `name` once it is whole.
    pub fn add(&self, name: impl AsRef<Path>, write: impl FnOnce(&Path) -> Result<()>) -> Result<()> {
        let (name, scratch) = (name.as_ref(), tempfile::tempdir_in(self.path.join(SCRATCH))?);
        let (staged, target) = (scratch.path().join(name), self.path.join(name));
        create_parent(&staged)?;
        write(&staged)?;
        let mut written = Ledger::new();
        for entry in WalkDir::new(&staged) {
            let path = entry?.into_path();
            if path.is_file() {
                File::options().append(true).open(&path)?.sync_all()?;
                written.insert(path.strip_prefix(scratch.path())?.into(), Some(hash(&path)?));
            }
        }
        self.ensure_vacant(name)?;
        self.record(|ledger| ledger.extend(written))?;
        create_parent(&target)?;
        fs::rename(staged, &target)?;
        // The new name must outlast a power cut before an older checkpoint goes.
        #[cfg(unix)]
        File::open(target.parent().unwrap_or(&self.path))?.sync_all()?;
        Ok(())
    }

    /// Makes an empty file, which stays the run's whatever is then written to it.
    pub fn add_log(&self, name: &Path) -> Result<()> {
        self.add(name, |path| Ok(fs::write(path, "")?))?;
        self.record(|ledger| ledger.extend([(name.into(), None)]))
    }

    /// Removes the files at or under `name` that are as a run wrote them, and then the folder if they were all it had.
    pub fn remove(&self, name: impl AsRef<Path>) -> Result<()> {
        let name = name.as_ref();
        let mut own = self.ledger.lock().expect("no holder panics").clone();
        own.retain(|file, _| file.starts_with(name));
        if own.is_empty() {
            return Ok(());
        }
        for (file, written) in &own {
            let path = self.path.join(file);
            let is_file = path.symlink_metadata().is_ok_and(|it| it.is_file());
            if is_file && (written.is_none() || *written == Some(hash(&path)?)) {
                fs::remove_file(&path).with_context(|| format!("cannot remove {}", path.display()))?;
            }
        }
        // It fails on all but an empty folder.
        let _ = fs::remove_dir(self.path.join(name));
        self.record(|ledger| ledger.retain(|file, _| !own.contains_key(file)))
    }

    fn record(&self, change: impl FnOnce(&mut Ledger)) -> Result<()> {
        let mut ledger = self.ledger.lock().expect("no holder panics");
        change(&mut ledger);
        let mut file = NamedTempFile::new_in(self.path.join(SCRATCH))?;
        file.write_all(&serde_json::to_vec_pretty(&*ledger)?)?;
        file.as_file().sync_all()?;
        file.persist(self.path.join(LEDGER))?;
        Ok(())
    }
}

fn create_parent(path: &Path) -> Result<()> {
    let parent = path.parent().unwrap_or(path);
    fs::create_dir_all(parent).with_context(|| format!("cannot create {}", parent.display()))
}

fn hash(path: &Path) -> io::Result<String> {
    Ok(blake3::Hasher::new().update_reader(File::open(path)?)?.finalize().to_string())
}
