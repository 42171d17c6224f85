use std::fmt;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, LazyLock, Mutex};
use std::time::Duration;

use burn::backend::DType;
use cubecl_environment::collections::HashMap;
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

/// Attentions of one size that stored all their scores, where the drop-in would otherwise have made one launch of each.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct NearMiss {
    /// The device's name.
    pub device: String,
    /// The type and the shape of the largest scores among them, such as `attention f32 [8, 12, 512, 512]`.
    pub problem: String,
    /// How many there were.
    pub calls: u64,
    /// The size of those scores. Autodiff keeps several tensors of that size.
    pub bytes: u64,
    /// Why the scores were stored.
    pub reason: Reason,
}

impl fmt::Display for NearMiss {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { problem, calls, bytes, reason, .. } = self;
        let (size, unit) = if *bytes < 1_000_000 { (*bytes as f64 / 1e3, "kB") } else { (*bytes as f64 / 1e6, "MB") };
        write!(f, "near miss: {calls} x {problem} stored {size:.1} {unit} of scores, since {reason}")?;
        if matches!(reason, Reason::ScoresKept | Reason::OtherWeights) {
            write!(f, "; burn_tile::ops::attention stores none")?;
        }
        Ok(())
    }
}

/// What has run so far. See [`report`].
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Report {
    tile_launches: u64,
    rows: Vec<Row>,
    near_misses: Vec<NearMiss>,
    #[serde(skip)]
    sees_burns_kernels: bool,
}

impl Report {
    /// Operations that tile kernels served. Each counts once, however many passes its merge took;
    /// runs made while tuning and runs on Burn's kernels do not count.
    pub fn tile_launches(&self) -> u64 {
        self.tile_launches
    }

    /// One row for each problem and way of running it: by device, and then most called first. Under
    /// [`install`](crate::install), each device's rows end with one for each other kernel of Burn's that ran.
    pub fn rows(&self) -> &[Row] {
        &self.rows
    }

    /// The attentions that stored their scores, the largest first.
    pub fn near_misses(&self) -> &[NearMiss] {
        &self.near_misses
    }
}

/// The calls of a bucket that ran one way share a line, and the lines that took the most time come first.
impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let on_burn: u64 =
            self.rows.iter().filter(|row| row.reason.is_some() && !row.is_check()).map(|row| row.calls).sum();
        write!(f, "burn-tile: {} calls on tile kernels", self.tile_launches)?;
        match self.sees_burns_kernels {
            true => write!(f, ", {on_burn} on Burn's")?,
            false if on_burn > 0 => write!(f, ", at least {on_burn} on Burn's")?,
            false => {}
        }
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
        self.near_misses.iter().try_for_each(|it| write!(f, "\n{it}"))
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
    let row = |((device, subject, route), tally): (&Key, &Arc<Mutex<Tally>>)| {
        let tally = locked(tally);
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
    let is_other = |row: &Row| row.reason == Some(Reason::NoTileKernel);
    rows.sort_by(|a, b| {
        (&a.device, is_other(a), b.calls, &a.problem).cmp(&(&b.device, is_other(b), a.calls, &b.problem))
    });
    let mut near_misses: Vec<NearMiss> = ledger.near_misses.values().cloned().collect();
    near_misses.sort_by(|a, b| (b.bytes, &a.problem).cmp(&(a.bytes, &b.problem)));
    let sees_burns_kernels = SEES_BURNS_KERNELS.load(Ordering::Relaxed);
    let tile_launches = rows.iter().filter(|it| it.reason.is_none()).map(|it| it.calls).sum();
    Report { tile_launches, rows, near_misses, sees_burns_kernels }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Subject {
    Planned(Signature),
    /// An operation that never reached planning, with its type and its operands' shapes.
    Unplanned(&'static str, &'static str, Vec<Vec<usize>>),
    /// One of Burn's kernels that no rule claimed, with the type and the shape of its result.
    Burns(Arc<str>, &'static str, Vec<usize>),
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
            Self::Burns(name, dtype, shape) => {
                Self::Burns(name.clone(), dtype, shape.iter().copied().map(round_up).collect())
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
            Self::Burns(name, dtype, shape) => write!(f, "{name} {dtype} {shape:?}"),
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
    tallies: HashMap<Key, Arc<Mutex<Tally>>>,
    /// Scores whose sizes round up to one power of two share an entry, which bounds their number.
    near_misses: HashMap<(Arc<str>, Reason, u64), NearMiss>,
}

static SEES_BURNS_KERNELS: AtomicBool = AtomicBool::new(false);

static LEDGER: LazyLock<Mutex<Ledger>> = LazyLock::new(Mutex::default);

impl Ledger {
    fn count(&mut self, mut key: Key, work: f64, mut rate: Option<Arc<Rate>>) -> &Arc<Mutex<Tally>> {
        let on_tiles = matches!(key.2, Route::Tile(_));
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
        let shared: &Arc<Mutex<Tally>> = self.tallies.entry(key).or_default();
        let mut tally = locked(shared);
        *tally =
            Tally { calls: tally.calls + 1, work: tally.work + work, rate, is_shared: is_shared || tally.is_shared };
        shared
    }
}

/// The row of one problem that ran one way, for further calls that need not look for it.
pub(crate) struct Counter {
    signature: Signature,
    route: Route,
    tally: Arc<Mutex<Tally>>,
}

impl Counter {
    pub(crate) fn is_for(&self, signature: &Signature, route: &Route) -> bool {
        self.signature == *signature && self.route == *route
    }

    pub(crate) fn count(&self) {
        let mut tally = locked(&self.tally);
        tally.calls += 1;
        tally.work += self.signature.work();
    }
}

/// Notes that from now on each of Burn's kernels is recorded, so that a count of them means something.
pub(crate) fn sees_burns_kernels() {
    SEES_BURNS_KERNELS.store(true, Ordering::Relaxed);
}

pub(crate) fn record_near_miss(device: &Arc<str>, dtype: DType, scores: &[usize], reason: Reason) {
    let (bytes, mut ledger) = (scores.iter().fold(dtype.size() as u64, |all, it| all * *it as u64), locked(&LEDGER));
    let new =
        || NearMiss { device: device.to_string(), problem: String::new(), calls: 0, bytes: 0, reason: reason.clone() };
    let miss =
        ledger.near_misses.entry((device.clone(), reason.clone(), bytes.next_power_of_two())).or_insert_with(new);
    miss.calls += 1;
    if bytes > miss.bytes {
        (miss.bytes, miss.problem) = (bytes, format!("attention {} {scores:?}", dtype.name()));
    }
}

pub(crate) fn record(device: &Arc<str>, subject: Subject, route: Route) {
    locked(&LEDGER).count((device.clone(), subject, route), 0.0, None);
}

pub(crate) fn record_timed(device: &Arc<str>, signature: Signature, route: Route, rate: Arc<Rate>) -> Counter {
    let key = (device.clone(), Subject::Planned(signature), route.clone());
    Counter { signature, route, tally: locked(&LEDGER).count(key, signature.work(), Some(rate)).clone() }
}
