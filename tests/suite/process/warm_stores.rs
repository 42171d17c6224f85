//! CubeCL stores that hold every kernel which this run's children have compiled so far.
//!
//! One child has a store at a time. Whatever else it writes there, such as tuned plans, passed self-checks and Burn's
//! autotuning, is deleted before the next child starts, so that no test depends on which tests ran before it.

use std::path::{Path, PathBuf};
use std::sync::Mutex;

use cubecl::future::block_on;
use cubecl_environment::environment::{DEFAULT, file_name};
use cubecl_environment::persistence::{Access, Database};
use tempfile::TempDir;
use turso::Connection;

/// Names a folder for the stores. `scripts/test.sh` makes one, and removes it when the run ends.
const FOLDER: &str = "BURN_TILE_TEST_STORES";
/// The first words of the namespaces that are kept: each backend's kernels, and the device's peak rates, which Burn's
/// autotuning would spend seconds measuring in each process.
const KEPT: [&str; 5] = ["cuda", "hip", "metal", "vulkan", "throughput"];

static IDLE: Mutex<Vec<WarmStore>> = Mutex::new(Vec::new());
/// Every kept entry of the run, in the order in which children handed them back.
static ENTRIES: Mutex<Vec<Entry>> = Mutex::new(Vec::new());

#[derive(Clone)]
struct Entry {
    namespace: String,
    key: Vec<u8>,
    value: Vec<u8>,
}

pub struct WarmStore {
    folder: PathBuf,
    /// How many of [`ENTRIES`] have been copied into this store.
    copied: usize,
    /// Rows after this one were written by the child that has the store.
    last_row: i64,
}

impl WarmStore {
    /// An idle store or a new one, brought up to date. There is none if the run has no folder for stores.
    pub fn take() -> Option<Self> {
        let parent = std::env::var_os(FOLDER)?;
        let idle = IDLE.lock().unwrap().pop();
        Some(idle.unwrap_or_else(|| Self::new(parent.as_ref())).up_to_date())
    }

    /// Passes on what a child compiled. That child must have exited.
    pub fn hand_back(self) {
        self.sort_out();
        IDLE.lock().unwrap().push(self);
    }

    pub fn folder(&self) -> &Path {
        &self.folder
    }

    fn new(parent: &Path) -> Self {
        let store = Self { folder: TempDir::new_in(parent).unwrap().keep(), copied: 0, last_row: 0 };
        // CubeCL makes its tables when it opens the file.
        Database::open_at(&store.file(), Access::ReadWrite).unwrap();
        store
    }

    fn up_to_date(mut self) -> Self {
        block_on(self.catch_up()).unwrap();
        self
    }

    fn sort_out(&self) {
        let entries = block_on(self.delete_all_but_kept()).unwrap();
        ENTRIES.lock().unwrap().extend(entries);
    }

    fn file(&self) -> PathBuf {
        self.folder.join(file_name(DEFAULT))
    }

    /// CubeCL's own interface could find a child's few new rows only by reading all the others, so this uses its table.
    async fn connect(&self) -> turso::Result<Connection> {
        let builder = turso::Builder::new_local(self.file().to_str().unwrap()).experimental_multiprocess_wal(true);
        let connection = builder.build().await?.connect()?;
        connection.execute_batch("PRAGMA synchronous = OFF").await?;
        Ok(connection)
    }

    async fn catch_up(&mut self) -> turso::Result<()> {
        let (connection, missing) = (self.connect().await?, ENTRIES.lock().unwrap()[self.copied..].to_vec());
        self.copied += missing.len();
        connection.execute("BEGIN", ()).await?;
        let insert =
            "INSERT INTO entries (namespace, key, value, origin) VALUES (?1, ?2, ?3, 0) ON CONFLICT DO NOTHING";
        for Entry { namespace, key, value } in missing {
            connection.execute(insert, (namespace, key, value)).await?;
        }
        connection.execute("COMMIT", ()).await?;
        let mut last = connection.query("SELECT rowid FROM entries ORDER BY rowid DESC LIMIT 1", ()).await?;
        self.last_row = last.next().await?.map_or(Ok(0), |row| row.get(0))?;
        Ok(())
    }

    /// Returns the child's entries that are kept, and deletes its others.
    async fn delete_all_but_kept(&self) -> turso::Result<Vec<Entry>> {
        let (connection, mut kept, mut others) = (self.connect().await?, Vec::new(), Vec::new());
        let select = "SELECT namespace, key, value, rowid FROM entries WHERE rowid > ?1";
        let mut rows = connection.query(select, (self.last_row,)).await?;
        while let Some(row) = rows.next().await? {
            let entry = Entry { namespace: row.get(0)?, key: row.get(1)?, value: row.get(2)? };
            match entry.namespace.split(['/', '-']).next() {
                Some(word) if KEPT.contains(&word) => kept.push(entry),
                _ => others.push(row.get::<i64>(3)?),
            }
        }
        drop(rows);
        connection.execute("BEGIN", ()).await?;
        for row in others {
            connection.execute("DELETE FROM entries WHERE rowid = ?1", (row,)).await?;
        }
        connection.execute("COMMIT", ()).await?;
        Ok(kept)
    }
}

#[test]
fn only_kernels_and_peak_rates_reach_a_later_child() {
    let parent = TempDir::new().unwrap();
    let open = |store: &WarmStore| Database::open_at(&store.file(), Access::ReadWrite).unwrap();
    let namespaces = ["vulkan/made-up", "throughput/made-up", "burn-tile/made-up", "autotune/made-up"];
    let held = |store: &WarmStore| namespaces.map(|it| open(store).get(it, b"key").is_some());

    let first = WarmStore::new(parent.path()).up_to_date();
    for namespace in namespaces {
        open(&first).insert(namespace, b"key", b"value", cubecl_environment::persistence::Origin::Local);
    }
    assert_eq!(held(&first), [true; 4]);
    first.sort_out();
    let second = WarmStore::new(parent.path()).up_to_date();
    assert_eq!([&first, &second].map(held), [[true, true, false, false]; 2]);
}
