use std::borrow::Cow;
use std::collections::HashMap;
use std::fmt;
use std::sync::{Arc, LazyLock, Mutex, MutexGuard, PoisonError};

use serde::Serialize;

use crate::signature::Signature;
use crate::{Plan, Reason};

/// Problems past this many share one row for tile kernels and one for Burn's.
const MAX_ROWS: usize = 1024;

/// The problem of a row that tells of a failed self-check.
pub(crate) const SELF_CHECK: &str = "self-check";

/// Where the choice of a plan came from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Source {
    /// The cost model's pick, untimed.
    Model,
    /// Timed in this process.
    Tuned,
    /// Timed earlier, and read from CubeCL's store.
    Stored,
    /// Given by the caller.
    Pinned,
}

/// The calls of one problem that ran one way.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Row {
    /// The device's name.
    pub device: String,
    /// The operation, its type and its extents, such as `matmul f32 64x64x16384 TN`.
    pub problem: String,
    /// How often it ran this way.
    pub calls: u64,
    /// The plan, if a tile kernel ran. The row that further problems share has none.
    pub plan: Option<Plan>,
    /// Where the plan came from.
    pub source: Option<Source>,
    /// Why Burn's kernel ran, if it did. In a row whose problem is `self-check`, why some plans are barred.
    pub reason: Option<Reason>,
}

impl Row {
    fn is_check(&self) -> bool {
        self.problem == SELF_CHECK
    }
}

/// What has run so far. See [`report`].
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Report {
    tile_launches: u64,
    rows: Vec<Row>,
}

impl Report {
    /// Operations that tile kernels served. Each counts once, however many passes its merge took;
    /// runs made while tuning and runs on Burn's kernels do not count.
    pub fn tile_launches(&self) -> u64 {
        self.tile_launches
    }

    /// One row for each problem and way of running it: by device, and then most called first.
    pub fn rows(&self) -> &[Row] {
        &self.rows
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let on_burn: u64 =
            self.rows.iter().filter(|row| row.reason.is_some() && !row.is_check()).map(|row| row.calls).sum();
        write!(f, "burn-tile: {} calls on tile kernels, {on_burn} on Burn's", self.tile_launches)?;
        let width = self.rows.iter().map(|row| row.problem.len()).max().unwrap_or(0);
        for rows in self.rows.chunk_by(|a, b| a.device == b.device) {
            write!(f, "\n{}", rows[0].device)?;
            for row in rows {
                write!(f, "\n{:>9}  {:width$}", row.calls, row.problem)?;
                if let (Some(plan), Some(source)) = (row.plan, row.source) {
                    write!(f, "  {plan} ({})", format!("{source:?}").to_lowercase())?;
                }
                if let Some(reason) = &row.reason {
                    write!(f, "  {}: {reason}", if row.is_check() { "barred" } else { "Burn's kernel" })?;
                }
            }
        }
        Ok(())
    }
}

/// For each problem so far, its plan and calls, or why Burn's kernel ran.
///
/// Burn runs operations lazily, so read a result or call `device.sync()` first.
///
/// ```
/// println!("{}", burn_tile::report());
/// ```
pub fn report() -> Report {
    let ledger = ledger();
    let mut rows: Vec<Row> = (ledger.calls.iter())
        .map(|((device, subject, route), calls)| {
            let (plan, source, reason) = match route {
                Route::Tile(choice) => (choice.map(|it| it.0), choice.map(|it| it.1), None),
                Route::Burn(reason) => (None, None, Some(reason.clone())),
            };
            Row { device: device.to_string(), problem: subject.to_string(), calls: *calls, plan, source, reason }
        })
        .collect();
    rows.sort_by(|a, b| (&a.device, b.calls, &a.problem).cmp(&(&b.device, a.calls, &b.problem)));
    Report { tile_launches: ledger.tile_launches, rows }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Subject {
    Planned(Signature),
    /// An operation that never reached planning.
    Described(Cow<'static, str>),
}

impl fmt::Display for Subject {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Planned(signature) => signature.fmt(f),
            Self::Described(text) => text.fmt(f),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Route {
    Tile(Option<(Plan, Source)>),
    Burn(Reason),
}

#[derive(Default)]
struct Ledger {
    tile_launches: u64,
    calls: HashMap<(Arc<str>, Subject, Route), u64>,
}

fn ledger() -> MutexGuard<'static, Ledger> {
    static LEDGER: LazyLock<Mutex<Ledger>> = LazyLock::new(Mutex::default);
    LEDGER.lock().unwrap_or_else(PoisonError::into_inner)
}

pub(crate) fn record(device: &Arc<str>, subject: Subject, route: Route) {
    let mut ledger = ledger();
    let on_tiles = matches!(route, Route::Tile(_));
    ledger.tile_launches += u64::from(on_tiles);
    let mut key = (device.clone(), subject, route);
    if ledger.calls.len() >= MAX_ROWS
        && key.1 != Subject::Described(SELF_CHECK.into())
        && !ledger.calls.contains_key(&key)
    {
        key.1 = Subject::Described("further problems".into());
        key.2 = if on_tiles { Route::Tile(None) } else { Route::Burn(Reason::Various) };
    }
    *ledger.calls.entry(key).or_default() += 1;
}
