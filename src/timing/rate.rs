//! A running estimate of how long a kernel takes, from samples that nobody waits for.

use std::sync::mpsc::{Sender, channel};
use std::sync::{Arc, LazyLock, Mutex};
use std::thread;

use cubecl::client::Client;
use cubecl::future::{DynFut, block_on, spawn_detached};
use cubecl::profile::{ProfileDuration, ProfileTicks};

use crate::lock::locked;

/// Device seconds for each unit of work.
#[derive(Debug)]
pub struct Rate {
    prior: f64,
    /// The last two, newest first.
    samples: Mutex<[Option<f64>; 2]>,
}

impl Rate {
    pub fn new(prior: f64) -> Arc<Self> {
        Arc::new(Self { prior, samples: Mutex::default() })
    }

    /// A sample may take in a compile or another stream's work, so it takes two, and the lesser counts.
    pub fn measured(&self) -> Option<f64> {
        let [newer, older] = *locked(&self.samples);
        Some(newer?.min(older?))
    }

    pub fn best_guess(&self) -> f64 {
        self.measured().unwrap_or(self.prior)
    }

    pub fn add(&self, seconds: f64, work: f64) {
        let mut samples = locked(&self.samples);
        *samples = [Some(seconds / work), samples[0]];
    }

    /// Runs `launches`, whose time arrives once the device has run them.
    pub fn sample<R, E>(
        self: &Arc<Self>,
        client: &Client,
        work: f64,
        launches: impl FnOnce() -> Result<R, E>,
    ) -> Result<R, E> {
        let Ok(window) = client.profile_start() else { return launches() };
        let outcome = launches();
        if outcome.is_err() {
            client.profile_abandon(window);
        } else if let Ok(reading) = client.profile_end(window) {
            let rate = self.clone();
            in_background(Box::pin(async move {
                seconds(reading).await.inspect(|seconds| rate.add(*seconds, work));
            }));
        }
        outcome
    }
}

/// CubeCL's own way would start a thread for each task, so that is only for a browser.
fn in_background(task: DynFut<()>) {
    static WORKER: LazyLock<Sender<DynFut<()>>> = LazyLock::new(|| {
        let (sender, tasks) = channel();
        let _ = thread::Builder::new().name("burn-tile timings".into()).spawn(|| tasks.into_iter().for_each(block_on));
        sender
    });
    // Without its thread, nothing is measured.
    if cfg!(target_family = "wasm") { spawn_detached(task) } else { drop(WORKER.send(task)) }
}

/// A reading that is empty or zero, as Metal's can be, measured nothing.
pub async fn seconds(reading: ProfileDuration) -> Option<f64> {
    resolve(reading).await.map(|ticks| ticks.duration().as_secs_f64()).filter(|seconds| *seconds > 0.0)
}

pub(super) async fn resolve(reading: ProfileDuration) -> Option<ProfileTicks> {
    let ticks = reading.resolve();
    #[cfg(all(target_family = "wasm", feature = "wgpu"))]
    let ticks = crate::browser::unless_ended(ticks);
    ticks.await
}
