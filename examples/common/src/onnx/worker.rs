//! Runs one imported model as its standard input asks.

use std::hint::black_box;
use std::io::stdin;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use burn::prelude::*;
use serde_json::json;

use super::{Profiled, Request};

/// A model that is faster than this is timed over several passes.
const LEAST_TIMED: Duration = Duration::from_millis(100);

/// A forward pass on inputs that are already on the device.
pub type Forward = Box<dyn Fn() -> Vec<TensorData>>;
pub type Load = fn(&[TensorData], &Device) -> Forward;

pub fn serve(models: &[Load]) -> Result<()> {
    burn_tile::cache_kernels();
    burn_tile::install()?;
    let (device, mut loaded) = (Device::default(), None);
    for line in stdin().lines() {
        let answer = match (serde_json::from_str(&line?)?, &loaded) {
            (Request::Load { model, inputs }, _) => {
                loaded = Some(models.get(model).context("this worker was built without that model")?(&inputs, &device));
                json!(device.identity().map_or_else(|| format!("{device:?}"), |it| it.name)).to_string()
            }
            (_, None) => bail!("no model is loaded"),
            (Request::Time, Some(forward)) => json!(seconds(forward)).to_string(),
            (Request::Outputs, Some(forward)) => serde_json::to_string(&forward())?,
            (Request::Profile, Some(forward)) => serde_json::to_string(&profile(forward, &device))?,
        };
        println!("{answer}");
    }
    Ok(())
}

/// The other side has just had its turn, so an untimed pass first fills the caches again.
fn seconds(forward: &Forward) -> f64 {
    // Stock Burn's `into_data` returns at once, and waits for the device only when the bytes are first read.
    let forward = || forward().iter().for_each(|it| _ = black_box(it.as_bytes()));
    forward();
    let (start, mut passes) = (Instant::now(), 0.0);
    while passes == 0.0 || start.elapsed() < LEAST_TIMED {
        forward();
        passes += 1.0;
    }
    start.elapsed().as_secs_f64() / passes
}

fn profile(forward: &Forward, device: &Device) -> Profiled {
    let near_misses = || burn_tile::report().near_misses().iter().map(|it| it.calls).sum::<u64>();
    let earlier_misses = near_misses();
    let (_, profile) = burn_tile::profile(device, forward);
    let (launches, time) = (profile.launches(), profile.device_time());
    let on_burn: Duration = launches.iter().filter(|it| !it.is_tile).filter_map(|it| it.time).sum();
    Profiled {
        launches: launches.len(),
        tile_launches: launches.iter().filter(|it| it.is_tile).count(),
        burn_share: (!time.is_zero()).then(|| on_burn.div_duration_f64(time)),
        near_misses: near_misses() - earlier_misses,
        table: profile.to_string(),
        trace: profile.trace(),
        report: burn_tile::report().to_string(),
    }
}
