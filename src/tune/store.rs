//! Choices that outlive the process, in CubeCL's store and so in its bundles.

use std::num::NonZeroU16;

use cubecl_environment::persistence::{CacheOption, Namespace, Store, StoreOptions};

use super::Family;
use super::rank::check_merge;
use super::search::Progress;
use crate::signature::Signature;
use crate::tile::{Executor, Hardware, ParsePlanError, Path, Plan};

/// The first word of each value. Raise it when a change to the kernels makes earlier timings or passes misleading. A
/// value without one is of revision 1.
const KERNEL_REVISION: &str = "r2";

const BURN_WON: &str = "burn";
const TILE_WON: &str = "tile";
const PASSED: &str = "passed";
const FATAL: &str = "lost the device";
const PROCESSORS: &str = "processors";

/// A stored value.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Kept<T> {
    Current(T),
    /// From other kernels than these.
    Stale(T),
}

impl<T> Kept<T> {
    fn current(self) -> Option<T> {
        if let Self::Current(value) = self { Some(value) } else { None }
    }
}

/// What earlier runs found out about a bucket.
#[derive(Default)]
pub struct Record {
    pub progress: Option<Progress>,
    /// The winner among other kernels than these.
    pub earlier: Option<Plan>,
    /// Seconds on the device.
    pub used: f64,
}

/// Keys and values are the text that the report prints. Nothing read here is trusted: an entry that
/// does not parse, or that the device cannot run, costs a warning and a new tuning.
pub struct Choices {
    store: Store<String, String>,
    /// Where releases that took CUDA's two compilers for one kept these choices. They may be the other's.
    ambiguous: Option<Store<String, String>>,
    /// Otherwise it is only read, since CubeCL would warn at every write.
    is_writable: bool,
}

impl Choices {
    pub fn open(Executor { client, hardware, .. }: &Executor) -> Self {
        #[cfg(not(target_family = "wasm"))]
        let is_writable = super::recovery::store_is_writable();
        #[cfg(target_family = "wasm")]
        let is_writable = true;
        let Hardware { name, processors, .. } = hardware;
        let target = &client.properties().identity.fingerprint;
        // CubeCL's version is left out, so that plans outlast an upgrade.
        let open = |suffix: &str| {
            let namespace = format!("burn-tile/r1/{}{suffix}/{target}/{name}/{processors}", client.name());
            Store::new(StoreOptions::new().storage(Namespace::from(namespace)).cache(CacheOption::Lazy))
        };
        // The fingerprint is the same under WGSL and SPIR-V, and under both of CUDA's compilers.
        let (store, ambiguous) = match (hardware.tma, hardware.cuda_cpp) {
            (true, _) => (open("+tma"), None),
            (false, true) => (open("+cpp"), Some(open(""))),
            (false, false) => (open(""), None),
        };
        Self { store, ambiguous, is_writable }
    }

    pub fn record(&mut self, family: &dyn Family, bucket: &Signature, hardware: &Hardware) -> Record {
        let fitting = |text: &str| {
            let plan: Plan = text.parse().map_err(|error: ParsePlanError| error.to_string())?;
            let fits =
                plan.check_tiles(bucket.element, hardware).and_then(|()| check_merge(family, &plan, bucket, hardware));
            fits.map(|()| plan).map_err(|refusal| refusal.to_string())
        };
        let [plan_key, search_key, rival_key, used_key] = keys(bucket);
        let used = self.parsed("time", &used_key, seconds).and_then(Kept::current).unwrap_or(0.0);
        let search = |text: &str| {
            let parts: Vec<&str> = text.split("; ").collect();
            let [debt, champion, tried @ ..] = &parts[..] else { return Err("it names no plan".into()) };
            let tried = tried.iter().map(|it| fitting(it)).collect::<Result<_, _>>()?;
            Ok(Progress { debt: seconds(debt)?, tried, ..Progress::new(fitting(champion)?) })
        };
        let progress = self.parsed("search", &search_key, search).and_then(Kept::current);
        match self.parsed("plan", &plan_key, fitting) {
            Some(Kept::Current(champion)) => {
                let burn_wins = self.parsed("winner", &rival_key, winner).and_then(Kept::current);
                let progress = Progress {
                    is_over: true,
                    burn_wins,
                    debt: progress.map_or(0.0, |it| it.debt),
                    ..Progress::new(champion)
                };
                Record { progress: Some(progress), earlier: None, used }
            }
            Some(Kept::Stale(plan)) => Record { progress, earlier: Some(plan), used },
            None => Record { progress, earlier: None, used },
        }
    }

    pub fn keep(&mut self, bucket: &Signature, Progress { champion, tried, debt, is_over, burn_wins }: &Progress) {
        let [plan_key, search_key, rival_key, _] = keys(bucket);
        match burn_wins {
            Some(wins) => self.write(rival_key, if *wins { BURN_WON } else { TILE_WON }),
            // It would be about another plan.
            None => self.purge(&rival_key),
        }
        // Once the search is over, only its cost is still of use.
        let plans: Vec<String> =
            [champion].into_iter().chain(tried.iter().filter(|_| !is_over)).map(Plan::to_string).collect();
        self.write(search_key, &format!("{debt:.3}; {}", plans.join("; ")));
        if *is_over {
            self.write(plan_key, &champion.to_string());
        }
    }

    /// Forgets all that was timed, but not the time used, so that the bucket is soon tuned again.
    pub fn forget(&mut self, bucket: &Signature) {
        let [timed @ .., _used] = keys(bucket);
        timed.iter().for_each(|key| self.purge(key));
    }

    /// Other processes may have added to it meanwhile.
    pub fn add_used(&mut self, bucket: &Signature, more: f64) {
        let [.., key] = keys(bucket);
        let so_far = self.parsed("time", &key, seconds).and_then(Kept::current).unwrap_or(0.0);
        self.write(key, &format!("{:.3}", so_far + more));
    }

    pub fn processors(&mut self) -> Option<usize> {
        let count =
            |text: &str| text.parse::<NonZeroU16>().map(|it| it.get().into()).map_err(|error| error.to_string());
        self.parsed("count", &PROCESSORS.into(), count).and_then(Kept::current)
    }

    pub fn keep_processors(&mut self, count: usize) {
        self.write(PROCESSORS.into(), &count.to_string());
    }

    pub fn has_passed(&mut self, path: Path) -> bool {
        self.read(&check_key(path)) == Some(Kept::Current(PASSED.into()))
    }

    pub fn keep_pass(&mut self, path: Path) {
        self.write(check_key(path), PASSED);
    }

    /// Whether the device was lost in this path's self-check.
    pub fn was_fatal(&mut self, path: Path) -> bool {
        self.read(&check_key(path)) == Some(Kept::Current(FATAL.into()))
    }

    pub fn keep_fatal(&mut self, path: Path) {
        self.write(check_key(path), FATAL);
    }

    pub fn forget_pass(&mut self, path: Path) {
        self.purge(&check_key(path));
    }

    fn parsed<T>(&mut self, what: &str, key: &String, parse: impl Fn(&str) -> Result<T, String>) -> Option<Kept<T>> {
        let (text, kept): (String, fn(T) -> Kept<T>) = match self.read(key)? {
            Kept::Current(text) => (text, Kept::Current),
            Kept::Stale(text) => (text, Kept::Stale),
        };
        let dropped = |cause: &String| {
            log::warn!("dropping the stored {what} `{text}` for {key}: {cause}");
            self.purge(key);
        };
        parse(&text).inspect_err(dropped).ok().map(kept)
    }

    fn read(&mut self, key: &String) -> Option<Kept<String>> {
        let own = self.store.remove(key);
        let (is_own, value) = (own.is_some(), own.or_else(|| self.ambiguous.as_mut()?.remove(key))?);
        let is_revision = |word: &str| word.strip_prefix('r').is_some_and(|number| number.parse::<u32>().is_ok());
        Some(match value.split_once(' ') {
            Some((KERNEL_REVISION, text)) if is_own => Kept::Current(text.into()),
            Some((other, text)) if is_revision(other) => Kept::Stale(text.into()),
            _ => Kept::Stale(value),
        })
    }

    fn purge(&mut self, key: &String) {
        if self.is_writable {
            self.store.purge_key(key);
        }
    }

    /// The store refuses to overwrite, so another value goes first.
    fn write(&mut self, key: String, text: &str) {
        match self.read(&key) {
            _ if !self.is_writable => return,
            Some(Kept::Current(held)) if held == text => return,
            Some(_) => self.purge(&key),
            None => {}
        }
        if let Err(error) = self.store.insert(key, format!("{KERNEL_REVISION} {text}")) {
            log::warn!("a tuned choice was not stored: {error}");
        }
    }
}

fn check_key(path: Path) -> String {
    format!("self-check {path}")
}

/// Those of its plan, its unfinished search, its winner and its time used.
fn keys(bucket: &Signature) -> [String; 4] {
    ["", " search", " against Burn", " used"].map(|suffix| format!("{bucket}{suffix}"))
}

fn seconds(text: &str) -> Result<f64, String> {
    text.parse().ok().filter(|it| (0.0..1e12).contains(it)).ok_or_else(|| "it is no number of seconds".into())
}

fn winner(text: &str) -> Result<bool, String> {
    [TILE_WON, BURN_WON].contains(&text).then_some(text == BURN_WON).ok_or_else(|| "it names neither side".into())
}
