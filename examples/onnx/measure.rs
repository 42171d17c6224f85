//! Runs a model on the plugin and on stock Burn in turns, and says what came of it.

use std::fmt;

use anyhow::Result;
use burn::tensor::TensorData;
use burn_tile_examples::onnx::{Profiled, Request};
use serde::Serialize;

use crate::difference::Difference;
use crate::sample::Sample;
use crate::worker::Worker;

/// A round's first pass compiles and tunes. Burn's fusion settles in the next.
const UNTIMED_ROUNDS: usize = 1;

#[derive(Serialize)]
pub struct Measured {
    pub device: String,
    pub plugin: Side,
    pub stock: Option<Side>,
    /// The plugin's outputs against stock Burn's.
    pub from_stock: Vec<Difference>,
}

#[derive(Serialize)]
pub struct Side {
    /// The median of a pass.
    pub seconds: f64,
    pub profile: Profiled,
    pub from_expected: Vec<Difference>,
}

/// The first of the `workers` is the plugin's, and any second is stock Burn's.
pub fn measure(
    workers: &mut [Worker],
    model: usize,
    names: &[String],
    sample: &Sample,
    rounds: usize,
) -> Result<Measured> {
    let (load, mut device) = (Request::Load { model, inputs: sample.inputs.clone() }, String::new());
    for worker in workers.iter_mut() {
        device = worker.ask(&load)?;
    }
    let mut times = vec![Vec::new(); workers.len()];
    for _ in 0..UNTIMED_ROUNDS + rounds {
        for (worker, times) in workers.iter_mut().zip(&mut times) {
            times.push(worker.ask(&Request::Time)?);
        }
    }

    let mut sides = workers.iter_mut().zip(times).map(|(worker, mut times)| {
        let outputs: Vec<TensorData> = worker.ask(&Request::Outputs)?;
        let from_expected = differences(names, &outputs, sample.expected.iter().map(Option::as_ref))?;
        let seconds = median(&mut times[UNTIMED_ROUNDS..]);
        anyhow::Ok((Side { seconds, profile: worker.ask(&Request::Profile)?, from_expected }, outputs))
    });
    let (plugin, outputs) = sides.next().expect("the plugin has a worker")?;
    let (stock, references) = sides.next().transpose()?.unzip();
    let from_stock = differences(names, &outputs, references.iter().flatten().map(Some))?;
    Ok(Measured { device, plugin, stock, from_stock })
}

fn differences<'a>(
    names: &[String],
    outputs: &[TensorData],
    references: impl Iterator<Item = Option<&'a TensorData>>,
) -> Result<Vec<Difference>> {
    let pairs = names.iter().zip(outputs).zip(references);
    pairs.filter_map(|((name, output), reference)| Some(Difference::between(name, output, reference?))).collect()
}

fn median(times: &mut [f64]) -> f64 {
    times.sort_by(f64::total_cmp);
    times[(times.len() - 1) / 2].midpoint(times[times.len() / 2])
}

impl Measured {
    /// Each of the plugin's differences, with what it is a difference from.
    pub fn differences(&self) -> impl Iterator<Item = (&'static str, &Difference)> {
        let from_expected = self.plugin.from_expected.iter().map(|it| ("the expected values", it));
        from_expected.chain(self.from_stock.iter().map(|it| ("stock Burn", it)))
    }
}

impl fmt::Display for Measured {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Side { seconds, profile, .. } = &self.plugin;
        writeln!(f, "device: {}", self.device)?;
        for (reference, Difference { output, largest, magnitude }) in self.differences() {
            writeln!(f, "{output}: at most {largest:.1e} from {reference}, in values of up to {magnitude:.1e}")?;
        }
        if let Some(stock) = &self.stock {
            writeln!(f, "stock Burn: {:.2} ms, {} launches", stock.seconds * 1e3, stock.profile.launches)?;
        }
        write!(f, "plugin: {:.2} ms, {} launches", seconds * 1e3, profile.launches)?;
        if let Some(share) = profile.burn_share {
            write!(f, ", {:.1}% of the device's time on Burn's kernels", share * 100.0)?;
        }
        if let Some(stock) = &self.stock {
            write!(f, "\nspeed-up: {:.2}x", stock.seconds / seconds)?;
        }
        if profile.near_misses > 0 {
            write!(f, "\nattentions that stored their scores: {}. --report says why", profile.near_misses)?;
        }
        write!(f, "\n\n{}", profile.table)
    }
}
