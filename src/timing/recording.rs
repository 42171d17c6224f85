//! Watches CubeCL's launches for [`profile`].

use std::cell::{Cell, RefCell};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, LazyLock, Mutex};
use std::time::Duration;

use burn::tensor::Device;
use cubecl::future::block_on;
use cubecl::logging::{LaunchObservation, LaunchObserver, TimingRequest};
use cubecl::profile::{ProfileDuration, TimingMethod};
use cubecl_environment::time::Instant;

use super::profile::{Launch, Profile};
use super::rate::resolve;
use crate::Plan;
use crate::lock::locked;
use crate::signature::Signature;

/// Runs `work`, and times each kernel that it launches, Burn's own included. It works without
/// [`install`](crate::install) too, which shows what that changes.
///
/// It waits for `device` before and after. Run the work once beforehand, or the profile holds Burn's tuning. CubeCL
/// watches the whole process, so launches that other threads make meanwhile are listed too. Those of a remote device,
/// a replayed graph or a backend other than CubeCL's are not.
///
/// ```
/// use burn::prelude::*;
///
/// burn_tile::install()?;
/// let device = Device::default();
/// let x = Tensor::<2>::ones([8, 4096], &device);
/// let (gram, profile) = burn_tile::profile(&device, || x.clone().matmul(x.transpose()));
/// assert!(profile.launches().iter().any(|launch| launch.is_tile));
/// println!("{profile}");
/// # Ok::<(), burn_tile::Error>(())
/// ```
#[cfg(not(target_family = "wasm"))]
pub fn profile<T>(device: &Device, work: impl FnOnce() -> T) -> (T, Profile) {
    // A failure also stays on its tensor, for whoever reads that.
    let wait = || device.sync().unwrap_or_else(|error| log::warn!("while profiling: {error}"));
    wait();
    let recording = Recording::start();
    let result = work();
    wait();
    (result, summarise(&recording.end()))
}

/// [`profile`](crate::profile) for a browser, where nothing may block. It awaits the device after `work` has returned.
pub async fn profile_async<T>(device: &Device, work: impl FnOnce() -> T) -> (T, Profile) {
    let submit = || device.flush().unwrap_or_else(|error| log::warn!("while profiling: {error}"));
    submit();
    let recording = Recording::start();
    let result = work();
    submit();
    let seen = recording.end();
    for launch in &seen {
        launch.arrive().await;
    }
    (result, summarise(&seen))
}

type Label = (Signature, Plan);

thread_local! {
    static LABEL: Cell<Option<Label>> = const { Cell::new(None) };
    /// The launch that this thread made last, whose reading follows at once.
    static LATEST: RefCell<Option<Arc<Seen>>> = const { RefCell::new(None) };
}

/// Well before any start, since a device's clock is only roughly set by the host's.
static EPOCH: LazyLock<Instant> =
    LazyLock::new(|| Instant::now().checked_sub(Duration::from_secs(86_400)).unwrap_or_else(Instant::now));

static IS_PROFILING: AtomicBool = AtomicBool::new(false);

pub fn is_profiling() -> bool {
    IS_PROFILING.load(Ordering::Relaxed)
}

/// Credits the launches of `launches` to a problem and its plan.
pub fn labelled<R>(signature: Signature, plan: Plan, launches: impl FnOnce() -> R) -> R {
    let outer = LABEL.replace(Some((signature, plan)));
    let result = launches();
    LABEL.set(outer);
    result
}

struct Seen {
    kernel: &'static str,
    label: Option<Label>,
    reading: Mutex<Reading>,
}

enum Reading {
    Unread(ProfileDuration),
    /// The device's start, if it told that, and the length.
    Read(Option<Duration>, Option<Duration>),
}

impl Reading {
    async fn resolved(self) -> Self {
        let Self::Unread(unread) = self else { return self };
        let (start, time) = resolve(unread).await.map(|it| (it.start_duration_since(*EPOCH), it.duration())).unzip();
        Self::Read(start, time)
    }
}

impl Seen {
    async fn arrive(&self) {
        let taken = std::mem::replace(&mut *locked(&self.reading), Reading::Read(None, None));
        let read = taken.resolved().await;
        *locked(&self.reading) = read;
    }

    /// It holds the lock while it waits, since recordings that overlap read the same launch.
    fn read(&self) -> (Option<Duration>, Option<Duration>) {
        let mut reading = locked(&self.reading);
        *reading = block_on(std::mem::replace(&mut *reading, Reading::Read(None, None)).resolved());
        if let Reading::Read(start, time) = *reading { (start, time) } else { (None, None) }
    }
}

/// The launches since the oldest recording that is still open began.
static SEEN: Mutex<Vec<Arc<Seen>>> = Mutex::new(Vec::new());
/// CubeCL has room for one observer, so recordings that overlap share it.
static OPEN: Mutex<(usize, Option<LaunchObservation>)> = Mutex::new((0, None));

struct Recording {
    first: usize,
}

impl Recording {
    fn start() -> Self {
        let (count, observation) = &mut *locked(&OPEN);
        *count += 1;
        observation.get_or_insert_with(|| LaunchObservation::new(Arc::new(Observer)));
        IS_PROFILING.store(true, Ordering::Relaxed);
        Self { first: locked(&SEEN).len() }
    }

    fn end(self) -> Vec<Arc<Seen>> {
        locked(&SEEN)[self.first..].to_vec()
    }
}

fn summarise(seen: &[Arc<Seen>]) -> Profile {
    let (mut origin, mut end) = (None, Duration::ZERO);
    let launch = |seen: &Arc<Seen>| {
        let (start, time) = seen.read();
        // Some devices give lengths alone, or starts on no common clock.
        let start = start.map_or(end, |it| it.saturating_sub(*origin.get_or_insert(it)).max(end));
        end = start + time.unwrap_or_default();
        let path = seen.kernel.split('<').next().unwrap_or_default();
        Launch {
            kernel: path.rsplit("::").nth(1).unwrap_or(path).into(),
            is_tile: path.starts_with("burn_tile::"),
            problem: seen.label.map(|(signature, _)| signature.to_string()),
            plan: seen.label.map(|(_, plan)| plan),
            start,
            time,
        }
    };
    Profile { launches: seen.iter().map(launch).collect() }
}

impl Drop for Recording {
    fn drop(&mut self) {
        let (count, observation) = &mut *locked(&OPEN);
        *count -= 1;
        if *count == 0 {
            *observation = None;
            IS_PROFILING.store(false, Ordering::Relaxed);
            locked(&SEEN).clear();
        }
    }
}

struct Observer;

impl Observer {
    fn attach(reading: Reading) {
        LATEST.take().inspect(|seen| *locked(&seen.reading) = reading);
    }
}

impl LaunchObserver for Observer {
    fn launched(&self, kernel: &'static str) {
        let reading = Mutex::new(Reading::Read(None, None));
        let seen = Arc::new(Seen { kernel, label: LABEL.get(), reading });
        locked(&SEEN).push(seen.clone());
        LATEST.set(Some(seen));
    }

    fn timing(&self) -> TimingRequest {
        TimingRequest::Deferred
    }

    fn profiled(&self, _: &'static str, reading: ProfileDuration) {
        Self::attach(Reading::Unread(reading));
    }

    /// With CubeCL's own profiling log on.
    fn timed(&self, _: &'static str, time: Duration, _: TimingMethod) {
        Self::attach(Reading::Read(None, Some(time)));
    }
}
