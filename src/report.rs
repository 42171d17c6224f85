use std::collections::HashMap;
use std::fmt;
use std::sync::{Arc, LazyLock, Mutex};
use std::time::Duration;

use serde::Serialize;

use crate::lock::locked;
use crate::signature::{Signature, round_up};
use crate::timing::Rate;
use crate::{Plan, Reason};

/// Problems past this many share a row with their bucket.
const MAX_PROBLEMS: usize = 768;
/// Those past this many share one row for tile kernels and one for Burn's.
const MAX_ROWS: usize = 1024;
/// Follows a bucket that stands for several problems.
const OR_LESS: &str = " or less";

/// The problem of a row that tells of a failed self-check.
pub(crate) const SELF_CHECK: &str = "self-check";

/// Where the choice of a plan came from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Source {
    /// The cost model's pick, untimed.
    Model,
    /// In a browser, the cost model's pick while a self-check or the count of processors is still running.
    Interim,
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
    /// The largest problem that takes the same plan.
    pub bucket: String,
    /// How often it ran this way.
    pub calls: u64,
    /// About how long those calls took on the device: from samples, or from the cost model until there are two. An
    /// operation that never reached planning has none, and neither has a pinned plan.
    pub time: Option<Duration>,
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

/// The calls of a bucket that ran one way share a line, and the lines that took the most time come first.
impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let on_burn: u64 =
            self.rows.iter().filter(|row| row.reason.is_some() && !row.is_check()).map(|row| row.calls).sum();
        write!(f, "burn-tile: {} calls on tile kernels, {on_burn} on Burn's", self.tile_launches)?;
        for rows in self.rows.chunk_by(|a, b| a.device == b.device) {
            let lines = by_bucket(rows);
            let width = lines.iter().map(|row| row.problem.len()).max().unwrap_or(0);
            write!(f, "\n{}\n{:>9} {:>10}  problem", rows[0].device, "calls", "about ms")?;
            for row in lines {
                let millis = row.time.map(|time| format!("{:.2}", time.as_secs_f64() * 1e3)).unwrap_or_default();
                write!(f, "\n{:>9} {millis:>10}  {:width$}", row.calls, row.problem)?;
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

fn by_bucket(rows: &[Row]) -> Vec<Row> {
    let mut groups: HashMap<_, Row> = HashMap::new();
    for row in rows {
        let merge = |line: &mut Row| {
            line.problem = format!("{}{OR_LESS}", row.bucket);
            line.calls += row.calls;
            line.time = line.time.into_iter().chain(row.time).reduce(Duration::saturating_add);
        };
        groups.entry((&row.bucket, row.plan, row.source, &row.reason)).and_modify(merge).or_insert_with(|| row.clone());
    }
    let mut lines: Vec<Row> = groups.into_values().collect();
    lines.sort_by(|a, b| (b.time, b.calls, &a.problem).cmp(&(a.time, a.calls, &b.problem)));
    lines
}

/// For each problem so far, its plan and calls, or why Burn's kernel ran.
///
/// Burn runs operations lazily, so read a result or call `device.sync()` first.
///
/// ```
/// println!("{}", burn_tile::report());
/// ```
pub fn report() -> Report {
    let ledger = locked(&LEDGER);
    let row = |((device, subject, route), tally): (&Key, &Tally)| {
        let (plan, source, reason) = match route {
            Route::Tile(choice) => (choice.map(|it| it.0), choice.map(|it| it.1), None),
            Route::Burn(reason) => (None, None, Some(reason.clone())),
        };
        let bucket = subject.bucket().to_string();
        let problem = if tally.is_shared { format!("{bucket}{OR_LESS}") } else { subject.to_string() };
        let time =
            tally.rate.as_ref().and_then(|rate| Duration::try_from_secs_f64(rate.best_guess() * tally.work).ok());
        Row { device: device.to_string(), problem, bucket, calls: tally.calls, time, plan, source, reason }
    };
    let mut rows: Vec<Row> = ledger.tallies.iter().map(row).collect();
    rows.sort_by(|a, b| (&a.device, b.calls, &a.problem).cmp(&(&b.device, a.calls, &b.problem)));
    Report { tile_launches: ledger.tile_launches, rows }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Subject {
    Planned(Signature),
    /// An operation that never reached planning, with its type and its operands' shapes.
    Unplanned(&'static str, &'static str, Vec<Vec<usize>>),
    Described(&'static str),
}

impl Subject {
    fn bucket(&self) -> Self {
        match self {
            Self::Planned(signature) => Self::Planned(signature.bucket()),
            Self::Unplanned(operation, dtype, shapes) => {
                let rounded = |shape: &Vec<usize>| shape.iter().copied().map(round_up).collect();
                Self::Unplanned(operation, dtype, shapes.iter().map(rounded).collect())
            }
            Self::Described(_) => self.clone(),
        }
    }
}

impl fmt::Display for Subject {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Planned(signature) => signature.fmt(f),
            Self::Unplanned(operation, dtype, shapes) => {
                let shapes: Vec<String> = shapes.iter().map(|shape| format!("{shape:?}")).collect();
                write!(f, "{operation} {dtype} {}", shapes.join(" @ "))
            }
            Self::Described(text) => text.fmt(f),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Route {
    Tile(Option<(Plan, Source)>),
    Burn(Reason),
}

type Key = (Arc<str>, Subject, Route);

#[derive(Default)]
struct Tally {
    calls: u64,
    work: f64,
    rate: Option<Arc<Rate>>,
    /// It counts smaller problems of its bucket too.
    is_shared: bool,
}

#[derive(Default)]
struct Ledger {
    tile_launches: u64,
    tallies: HashMap<Key, Tally>,
}

static LEDGER: LazyLock<Mutex<Ledger>> = LazyLock::new(Mutex::default);

impl Ledger {
    fn count(&mut self, mut key: Key, work: f64, mut rate: Option<Arc<Rate>>) {
        let on_tiles = matches!(key.2, Route::Tile(_));
        self.tile_launches += u64::from(on_tiles);
        let has_room = |key: &Key, most: usize| self.tallies.len() < most || self.tallies.contains_key(key);
        let mut is_shared = false;
        if !has_room(&key, MAX_PROBLEMS) && key.1 != Subject::Described(SELF_CHECK) {
            let bucket = key.1.bucket();
            (is_shared, key.1) = (bucket != key.1, bucket);
            if !has_room(&key, MAX_ROWS) {
                let route = if on_tiles { Route::Tile(None) } else { Route::Burn(Reason::Various) };
                (key.1, key.2, is_shared, rate) = (Subject::Described("further problems"), route, false, None);
            }
        }
        let tally = self.tallies.entry(key).or_default();
        *tally =
            Tally { calls: tally.calls + 1, work: tally.work + work, rate, is_shared: is_shared || tally.is_shared };
    }
}

pub(crate) fn record(device: &Arc<str>, subject: Subject, route: Route) {
    locked(&LEDGER).count((device.clone(), subject, route), 0.0, None);
}

pub(crate) fn record_timed(device: &Arc<str>, signature: Signature, route: Route, rate: Arc<Rate>) {
    locked(&LEDGER).count((device.clone(), Subject::Planned(signature), route), signature.work(), Some(rate));
}
